//! Which of a host's addresses the other hosts can reach. Debian and Ubuntu resolve a host's own name to 127.0.1.1,
//! while everybody else resolves it to the host's real address.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

/// Listens where other hosts find `HOST:PORT`. If this host knows the name only as loopback, that is on all interfaces.
pub(super) fn listen_for_other_hosts(address: &str) -> io::Result<TcpListener> {
    let (loopback, real): (Vec<_>, Vec<_>) = address.to_socket_addrs()?.partition(|it| it.ip().is_loopback());
    TcpListener::bind(&real[..]).or_else(|error| {
        let own = loopback.iter().find(|it| it.is_ipv4()).or(loopback.first()).ok_or(error)?;
        TcpListener::bind((any(own), own.port()))
    })
}

/// Whether `HOST:PORT` is loopback on every host.
pub(super) fn names_loopback(address: &str) -> bool {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']).to_ascii_lowercase();
    let is_localhost = || host.split('.').any(|label| matches!(label, "localhost" | "localhost6" | "ip6-localhost"));
    host.parse().map_or_else(|_| is_localhost(), |ip: IpAddr| ip.is_loopback())
}

/// The interface by which this host reaches `other`, if its own name does not lead to one.
pub(crate) fn interface_unless_named(other: &str) -> Option<String> {
    let resolve = |host: &str| (host, 1).to_socket_addrs().ok()?.next();
    if resolve(&crate::cluster::host_name()).is_some_and(|own| !own.ip().is_loopback()) {
        return None;
    }
    let other = resolve(other).filter(|it| !it.ip().is_loopback())?;
    // Connecting a datagram socket only looks up the route.
    let socket = UdpSocket::bind((any(&other), 0)).ok()?;
    interface_with(socket.connect(other).and_then(|()| socket.local_addr()).ok()?.ip())
}

fn any(like: &SocketAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn interface_with(ip: IpAddr) -> Option<String> {
    let mut first = std::ptr::null_mut();
    // SAFETY: getifaddrs gives a list whose names and addresses are valid until it is freed, and an address's family
    // tells its type.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return None;
        }
        let has_ip = |entry: &&libc::ifaddrs| match (entry.ifa_addr.as_ref().map(|it| it.sa_family.into()), ip) {
            (Some(libc::AF_INET), IpAddr::V4(ip)) => {
                entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr.to_ne_bytes() == ip.octets()
            }
            (Some(libc::AF_INET6), IpAddr::V6(ip)) => {
                entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr == ip.octets()
            }
            _ => false,
        };
        let found = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()).find(has_ip);
        let name = found.map(|entry| CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned());
        libc::freeifaddrs(first);
        name
    }
}
