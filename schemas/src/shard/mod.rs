//! The file to which one rank appends while its job runs.
//!
//! The rank behind a hang is usually the one that never gets to dump anything, so a shard must be whole at every
//! instant. Records are copied into a shared mapping of the file, where the kernel keeps them whatever becomes of the
//! process, and appending one makes no system call.
//!
//! A shard is a header page followed by segments. A segment's disk space is allocated before it is mapped: a full disk
//! is then an error that the writer returns, where a sparse mapping would raise SIGBUS in the job. After copying a
//! record, the writer stores the segment's new length and checksum in one atomic word. A record counts from that store
//! on, so a kill at any point leaves no half record, and another process can read while the rank writes.
//!
//! A shard with a [`Bound`] is a ring: its oldest segments make way for new ones. So that reading can start at any
//! segment, each begins with the rank's counts, and whatever later records lean on is written a second time, to
//! segments that are never dropped. Links from the header lead through both kinds, newest first.
//!
//! The header holds the [`Status`]: the few words that are overwritten rather than appended. They can be set from a
//! signal handler, and when the disk is full. It is kept three times over, so that damage to one copy changes nothing.

mod copy;
mod layout;
mod liveness;
mod name;
mod prefetch;
mod reader;
mod segment;
mod size;
mod space;
pub mod spool;
mod status;
mod store;
mod votes;
mod writer;

pub use copy::{ShardCopy, pack_tail, unpack_tail};
pub(crate) use layout::MAGIC;
pub use liveness::descendants;
pub use name::{OWNER_VARIABLE, file_name, owner_of, seat_of};
pub use prefetch::prefetch_after;
pub use reader::{Header, Shard, seal_if_gone};
pub use size::{DEFAULT_MAX_SIZE, max_size};
pub use space::Bound;
pub use status::{Status, StatusView};
pub use store::Store;
pub use writer::{Repeatable, ShardWriter, errno_of};

/// The extension by which shards are found in a folder.
pub const EXTENSION: &str = "shard";

/// The time in ns since the Unix epoch, on a clock that never steps: the one that records and statuses use.
#[inline]
pub fn now_ns() -> u64 {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use rustix::time::{ClockId, clock_gettime};

    // An atomic rather than a lock, because signal handlers and forked children call this.
    static EPOCH_OFFSET: AtomicU64 = AtomicU64::new(0);
    let read = |clock| {
        let time = clock_gettime(clock);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    };
    if EPOCH_OFFSET.load(Relaxed) == 0 {
        let offset = read(ClockId::Realtime).wrapping_sub(read(ClockId::Monotonic));
        let _ = EPOCH_OFFSET.compare_exchange(0, offset, Relaxed, Relaxed);
    }
    read(ClockId::Monotonic).wrapping_add(EPOCH_OFFSET.load(Relaxed))
}
