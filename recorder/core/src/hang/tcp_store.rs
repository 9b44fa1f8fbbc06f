//! A client of torch's TCPStore, for the few requests that a [`Board`] needs.
//!
//! A request is one byte for its type and then its arguments. A string has its length before it, and numbers are in the
//! host's byte order. torch's headers list the types, and only ever add to them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::board::{Board, TICK};

const MAGIC: u32 = 0x3c85_f7ce;
/// The server drops a client that sends a value of more than 8 MiB.
pub(super) const MOST_VALUE_BYTES: usize = 8 << 20;
/// A connection that carries nothing for hours may be forgotten by a firewall, so the kernel probes it this often.
const KEEPALIVE_S: libc::c_int = 120;

#[derive(Clone, Copy)]
enum Request {
    Validate = 0,
    Set = 1,
    CompareSet = 2,
    Add = 4,
    Wait = 6,
    Delete = 8,
    CancelWait = 12,
    Ping = 13,
}

/// The server's two answers about a wait.
const KEY_IS_SET: u8 = 0;
const WAIT_IS_CANCELED: u8 = 1;

pub(super) struct TcpStore {
    stream: TcpStream,
    prefix: String,
    /// The key for which the server has been asked to wait.
    awaited: Option<String>,
}

impl TcpStore {
    /// Each request fails if the server takes longer than `patience`.
    pub fn connect(host: &str, port: u16, prefix: &str, patience: Duration) -> io::Result<Self> {
        let mut stream = Err(ErrorKind::AddrNotAvailable.into());
        for address in (host.trim_matches(['[', ']']), port).to_socket_addrs()? {
            stream = stream.or_else(|_: io::Error| TcpStream::connect_timeout(&address, patience));
        }
        let stream = stream?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        keep_alive(&stream);
        // torch's own client puts a slash before each key.
        let mut store = Self { stream, prefix: format!("/{prefix}"), awaited: None };
        let nonce = std::process::id().to_ne_bytes();
        store.send(Request::Validate, &MAGIC.to_ne_bytes())?;
        store.send(Request::Ping, &nonce)?;
        if store.receive()? == nonce { Ok(store) } else { Err(ErrorKind::InvalidData.into()) }
    }

    /// Adds one to a counter, and returns the sum.
    pub fn count(&mut self, key: &str) -> io::Result<u64> {
        self.send(Request::Add, &[self.arguments(key, &[]), 1i64.to_ne_bytes().into()].concat())?;
        self.receive().map(u64::from_ne_bytes)
    }

    fn arguments(&self, key: &str, values: &[&[u8]]) -> Vec<u8> {
        let (key, mut bytes) = (format!("{}{key}", self.prefix), Vec::new());
        for string in [key.as_bytes()].iter().chain(values) {
            bytes.extend((string.len() as u64).to_ne_bytes());
            bytes.extend_from_slice(string);
        }
        bytes
    }

    fn send(&mut self, request: Request, arguments: &[u8]) -> io::Result<()> {
        if self.awaited.take().is_some() {
            self.send(Request::CancelWait, &[])?;
            while self.receive()? != [WAIT_IS_CANCELED] {}
        }
        self.stream.write_all(&[&[request as u8], arguments].concat())
    }

    fn receive<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Returns what the key holds afterwards, or `old` if it is not there.
    fn compare_set(&mut self, key: &str, old: &[u8], new: &[u8]) -> io::Result<Vec<u8>> {
        self.send(Request::CompareSet, &self.arguments(key, &[old, new]))?;
        let length = usize::try_from(u64::from_ne_bytes(self.receive()?)).ok();
        let mut value = vec![0; length.filter(|&it| it <= MOST_VALUE_BYTES).ok_or(ErrorKind::InvalidData)?];
        self.stream.read_exact(&mut value).map(|()| value)
    }
}

impl Board for TcpStore {
    /// The request that is meant for this is only safe on a key that is there, and another rank may have just deleted it.
    fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        const ABSENT: &[u8] = b"\0";
        self.compare_set(key, ABSENT, ABSENT).map(|value| if value == ABSENT { Vec::new() } else { value })
    }

    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.send(Request::Set, &self.arguments(key, &[value]))
    }

    fn delete(&mut self, key: &str) -> io::Result<()> {
        self.send(Request::Delete, &self.arguments(key, &[]))?;
        self.receive::<8>().map(drop)
    }

    fn swap(&mut self, key: &str, old: &[u8], new: &[u8]) -> io::Result<bool> {
        self.compare_set(key, old, new).map(|value| value == new)
    }

    fn listen(&mut self, key: &str) -> io::Result<bool> {
        if self.awaited.as_deref() != Some(key) {
            self.send(Request::Wait, &[1u64.to_ne_bytes().into(), self.arguments(key, &[])].concat())?;
            self.awaited = Some(key.to_owned());
        }
        let mut socket = libc::pollfd { fd: self.stream.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: it is one local, as the call is told.
        if unsafe { libc::poll(&mut socket, 1, TICK.as_millis() as libc::c_int) } <= 0 {
            return Ok(false);
        }
        self.awaited = None;
        if self.receive()? == [KEY_IS_SET] { Ok(true) } else { Err(ErrorKind::InvalidData.into()) }
    }
}

fn keep_alive(stream: &TcpStream) {
    let options = [(libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1), (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, KEEPALIVE_S)];
    for (level, name, value) in options {
        let size = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the value is a local of the size that the call is told.
        unsafe { libc::setsockopt(stream.as_raw_fd(), level, name, (&raw const value).cast(), size) };
    }
}
