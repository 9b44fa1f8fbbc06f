//! Reads the state of the host's network interfaces and RDMA ports.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::fs;
use std::path::Path;

use commtrace_schemas::Nic;

/// Of an RDMA port's counters, those of faults in its link. Its discards also count congestion.
const PORT_ERRORS: [&str; 4] = ["symbol_error", "port_rcv_errors", "link_downed", "link_error_recovery"];

/// With the errors since the host was started.
pub(super) fn read() -> Vec<Nic> {
    let mut nics = interfaces();
    nics.extend(ports(Path::new("/sys/class/infiniband")));
    nics
}

fn number(file: &Path) -> Option<f64> {
    fs::read_to_string(file).ok()?.split([' ', ':', '\n']).next()?.parse().ok()
}

/// Those with an address by which another host could reach this one. Unlike sysfs, this follows the network namespace.
fn interfaces() -> Vec<Nic> {
    let (mut first, mut nics, mut reachable) = (std::ptr::null_mut(), BTreeMap::new(), BTreeSet::new());
    // SAFETY: the list is read only between these two calls. An entry's family says what its address and its data are:
    // for AF_PACKET, an `rtnl_link_stats`, whose fifth and sixth words count the errors in and out.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Vec::new();
        }
        for entry in std::iter::successors(first.as_ref(), |it| it.ifa_next.as_ref()) {
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            match entry.ifa_addr.as_ref().map(|it| i32::from(it.sa_family)) {
                _ if entry.ifa_flags & libc::IFF_LOOPBACK as u32 != 0 => {}
                Some(libc::AF_INET) => _ = reachable.insert(name),
                Some(libc::AF_INET6) if (*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_scope_id == 0 => {
                    reachable.insert(name);
                }
                Some(libc::AF_PACKET) => {
                    let counts = entry.ifa_data.cast::<[u32; 6]>().as_ref();
                    let errors = counts.map_or(0, |it| u64::from(it[4]) + u64::from(it[5]));
                    nics.insert(name, (entry.ifa_flags & libc::IFF_RUNNING as u32 == 0, errors));
                }
                _ => {}
            }
        }
        libc::freeifaddrs(first);
    }
    let describe = |(name, (is_down, errors)): (String, (bool, u64))| {
        let speed = number(&Path::new("/sys/class/net").join(&name).join("speed")).filter(|&it| it > 0.0);
        Nic { name, is_down, errors, mbit_per_s: speed.map(|it| it as u64) }
    };
    // An interface that is taken down loses its IPv6 addresses.
    nics.into_iter().filter(|(name, (is_down, _))| *is_down || reachable.contains(name)).map(describe).collect()
}

fn ports(devices: &Path) -> Vec<Nic> {
    const ACTIVE: f64 = 4.0;
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let of_device = |device: fs::DirEntry| {
        entries(&device.path().join("ports")).filter_map(move |port| {
            let read = |file: &str| number(&port.path().join(file));
            Some(Nic {
                name: format!("{}:{}", device.file_name().display(), port.file_name().display()),
                is_down: read("state")? != ACTIVE,
                errors: PORT_ERRORS.iter().filter_map(|name| read(&format!("counters/{name}"))).sum::<f64>() as u64,
                mbit_per_s: read("rate").map(|gbit| (gbit * 1e3) as u64),
            })
        })
    };
    let mut ports = Vec::from_iter(entries(devices).flat_map(of_device));
    ports.sort_by(|a, b| a.name.cmp(&b.name));
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_rdma_port_is_read_as_the_kernel_shows_it() {
        let devices = tempfile::tempdir().unwrap();
        for (device, state, rate) in
            [("mlx5_1", "1: DOWN\n", "2.5 Gb/sec (1X SDR)\n"), ("mlx5_0", "4: ACTIVE\n", "400 Gb/sec (4X NDR)\n")]
        {
            let port = devices.path().join(device).join("ports/1");
            fs::create_dir_all(port.join("counters")).unwrap();
            let files =
                [("state", state), ("rate", rate), ("counters/symbol_error", "7\n"), ("counters/link_downed", "1\n")];
            files.iter().for_each(|(file, text)| fs::write(port.join(file), text).unwrap());
        }
        let port = |name: &str, is_down, rate| Nic { name: name.into(), is_down, errors: 8, mbit_per_s: Some(rate) };
        assert_eq!(ports(devices.path()), [port("mlx5_0:1", false, 400_000), port("mlx5_1:1", true, 2_500)]);
    }
}
