//! Counts what NCCL's proxy thread moves, for each peer, direction and channel. An event costs a few atomic additions.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Flow, Links};
use rustc_hash::FxBuildHasher;

use crate::lock;

/// Counters are reused and never freed: the proxy thread of an aborted communicator may still hold their address.
static SPARE: Mutex<Vec<&'static Counters>> = Mutex::new(Vec::new());

/// Those of one communicator.
pub struct Connections {
    comm_id: String,
    seat: u32,
    all: Mutex<BTreeMap<Connection, &'static Counters>>,
}

/// Its ends are ranks within the communicator.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub from: u32,
    pub to: u32,
    pub is_send: bool,
    pub channel: u32,
}

/// One thread writes them. They have a cache line to themselves.
#[derive(Default)]
#[repr(align(64))]
pub struct Counters {
    posted: AtomicU64,
    done: AtomicU64,
    held: AtomicU64,
    bytes: AtomicU64,
    busy_ns: AtomicU64,
    busy_since_ns: AtomicU64,
    is_send: AtomicU64,
}

impl Counters {
    /// The GPU has filled a chunk. NCCL says so again each time that the network declines it.
    pub fn ready(&self) {
        self.held.store(1, Relaxed);
    }

    pub fn sending(&self, bytes: u64) {
        self.held.store(0, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
        self.post();
    }

    pub fn post(&self) {
        if self.posted.load(Relaxed) <= self.done.load(Relaxed) {
            self.busy_since_ns.store(now_ns(), Relaxed);
        }
        self.posted.fetch_add(1, Relaxed);
    }

    pub fn received(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
        self.held.fetch_add(1, Relaxed);
        self.complete();
    }

    /// A chunk's buffer is free again: the network has sent it, or the receiver's GPU has read it.
    pub fn freed(&self) {
        match self.is_send.load(Relaxed) {
            0 => self.held.store(self.held.load(Relaxed).saturating_sub(1), Relaxed),
            _ => self.complete(),
        }
    }

    fn complete(&self) {
        if self.done.fetch_add(1, Relaxed) + 1 == self.posted.load(Relaxed) {
            self.busy_ns.fetch_add(now_ns().saturating_sub(self.busy_since_ns.load(Relaxed)), Relaxed);
        }
    }

    fn for_connection(connection: Connection) -> &'static Self {
        let this = lock(&SPARE).pop().unwrap_or_else(|| Box::leak(Box::default()));
        [&this.posted, &this.done, &this.held, &this.bytes, &this.busy_ns].iter().for_each(|it| it.store(0, Relaxed));
        this.is_send.store(connection.is_send.into(), Relaxed);
        this
    }

    fn read(&self, Connection { from, to, is_send, channel }: Connection, now: u64) -> Flow {
        let [done, posted, held, bytes, busy_ns, since_ns] =
            [&self.done, &self.posted, &self.held, &self.bytes, &self.busy_ns, &self.busy_since_ns]
                .map(|it| it.load(Relaxed));
        let busy_ns = busy_ns + if posted > done { now.saturating_sub(since_ns) } else { 0 };
        Flow { from, to, is_send, bytes, busy_ns, posted, done, held, channel: Some(channel) }
    }
}

impl Connections {
    pub fn new(comm_id: String, seat: u32) -> Self {
        Self { comm_id, seat, all: Mutex::default() }
    }

    pub fn counters(&self, connection: Connection) -> &'static Counters {
        lock(&self.all).entry(connection).or_insert_with(|| Counters::for_connection(connection))
    }

    /// A number that changes whenever a chunk moves, and how many connections there are.
    pub(super) fn progress(&self) -> (u64, usize) {
        let all = lock(&self.all);
        let counts = Vec::from_iter(all.values().map(|it| [&it.posted, &it.done, &it.held].map(|it| it.load(Relaxed))));
        (FxBuildHasher.hash_one(counts), all.len())
    }

    pub(super) fn record(&self, is_still: bool) -> Links {
        let now = now_ns();
        let mut flows = Vec::from_iter(lock(&self.all).iter().map(|(&connection, it)| it.read(connection, now)));
        if !is_still {
            flows = Flow::over_channels(&flows);
        }
        Links { comm_id: self.comm_id.clone(), seat: self.seat, flows, is_still }
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        lock(&SPARE).extend(lock(&self.all).values());
    }
}
