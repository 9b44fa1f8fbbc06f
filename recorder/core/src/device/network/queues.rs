//! Asks the kernel whether packets wait to leave this host. A socket's buffer hides that from NCCL.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;

/// The sizes of `nlmsghdr` and `tcmsg`, and the place of `backlog` in `tc_stats`.
const HEADER: usize = 16;
const QDISC: usize = 20;
const BACKLOG: usize = 32;

pub(super) struct Queues(File);

impl Queues {
    pub fn open() -> Option<Self> {
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: it takes no pointer.
        let socket = unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_ROUTE) };
        // SAFETY: the descriptor is new, and has no other owner.
        (socket >= 0).then(|| Self(unsafe { File::from_raw_fd(socket) }))
    }

    /// Whether any queueing discipline holds a packet.
    pub fn have_backlog(&mut self) -> Option<bool> {
        let mut request = [0; HEADER + QDISC];
        request[..4].copy_from_slice(&((HEADER + QDISC) as u32).to_ne_bytes());
        request[4..6].copy_from_slice(&libc::RTM_GETQDISC.to_ne_bytes());
        request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
        self.0.write_all(&request).ok()?;
        let (mut bytes, mut found) = (vec![0; 32 << 10], false);
        loop {
            let length = self.0.read(&mut bytes).ok()?;
            for message in parts(&bytes[..length], |it| Some(u32::from_ne_bytes(*it.first_chunk()?) as usize)) {
                if short(message.get(4..)?)? != libc::RTM_NEWQDISC {
                    return (i32::from(short(&message[4..])?) == libc::NLMSG_DONE).then_some(found);
                }
                let attributes = parts(message.get(HEADER + QDISC..)?, |it| short(it).map(usize::from));
                let mut counts = attributes.filter(|it| short(&it[2..]) == Some(libc::TCA_STATS));
                found |= counts.any(|it| it.get(4 + BACKLOG..4 + BACKLOG + 4).is_some_and(|backlog| backlog != [0; 4]));
            }
        }
    }
}

fn short(bytes: &[u8]) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.first_chunk()?))
}

/// Netlink's messages and attributes both begin with their length, and are padded to four bytes.
fn parts(mut bytes: &[u8], length: impl Fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let part = bytes.get(..length(bytes).filter(|&length| length >= 4)?)?;
        bytes = bytes.get(part.len().next_multiple_of(4)..).unwrap_or_default();
        Some(part)
    })
}
