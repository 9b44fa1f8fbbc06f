//! Lets a job explain its own hang, with no shared folder and no process that waits for one.
//!
//! Each rank has a thread for each of its worlds, the `sentinel`. It needs neither the GIL nor torch's client of the
//! store, either of which the job may be holding: it has a connection of its own (`tcp_store`). While the job moves, that
//! connection carries nothing. It waits in the server for a key.
//!
//! A rank that has stood still for long enough (`schedule`) calls a *round*, by a compare-and-set of the world's one
//! state key, and whoever wins is its *judge*. That wakes all ranks, stuck or not, and each posts the tail of its shard.
//! The judge hands the tails to the `commtrace` executable (`round`), since the analysis is no part of this library. It
//! prints a hang only if it can then swap the state again, so no two ranks print one. A round costs each rank a few
//! requests, and only the judge polls.
//!
//! Without a TCPStore that answers, the same keys are files (`board`), and a round is among the ranks that see them.

mod board;
mod connection;
mod round;
mod schedule;
mod sentinel;
mod state;
mod tcp_store;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use commtrace_schemas::Rank;
use sentinel::Sentinel;

use crate::log::warn;
use crate::{Recorder, WorldId, lock};

/// How long a rank that leaves its world waits for the store to take its last ops.
const LEAVING_PATIENCE: Duration = Duration::from_secs(1);

/// The store in which a world's ranks met.
#[derive(Clone, Debug, PartialEq)]
pub enum JobStore {
    Tcp {
        host: String,
        port: u16,
    },
    File(PathBuf),
    /// One that only torch can talk to.
    Other,
}

/// A rank's place in a world, and what it does about that world's hangs.
pub struct HangOptions {
    pub world_id: String,
    pub rank: Rank,
    pub world_size: u32,
    /// Whether it is the world of `init_process_group`, to which a hang outside all ops belongs.
    pub is_default: bool,
    pub aborts: bool,
    pub executable: PathBuf,
    /// The process's environment, read while the job could not be changing it.
    pub variables: BTreeMap<OsString, OsString>,
}

impl HangOptions {
    fn variable(&self, name: &str) -> Option<&OsString> {
        self.variables.get(OsStr::new(name))
    }
}

/// What the rest of the process shares with its sentinels.
#[derive(Default)]
pub(crate) struct Sentinels {
    links: Mutex<Vec<Arc<Link>>>,
    /// Since when the process has been quiet, or 0.
    pub quiet_since_ns: AtomicU64,
    is_aborting: AtomicBool,
}

struct Link {
    world: WorldId,
    /// A store to which the sentinel has yet to turn.
    next_store: Mutex<Option<JobStore>>,
    is_connected: AtomicBool,
}

impl Recorder {
    /// Has this rank take part in explaining a world's hangs. A later call for that world only changes the store.
    pub fn explain_hangs(self: &Arc<Self>, world: WorldId, store: JobStore, options: HangOptions) {
        let mut links = lock(&self.sentinels.links);
        if let Some(link) = links.iter().find(|link| link.world == world) {
            *lock(&link.next_store) = Some(store);
            return;
        }
        let store = within_file_limit(store, &options);
        let link = Arc::new(Link { world, next_store: Mutex::new(Some(store)), is_connected: false.into() });
        links.push(link.clone());
        drop(links);
        self.spawn("commtrace-hang", move |recorder| {
            Sentinel::start(recorder, &link, &options).into_iter().for_each(Sentinel::run);
            link.is_connected.store(false, SeqCst);
        });
    }

    /// Gives the sentinels of the worlds that have been closed a moment to say so. One that is about to end the process
    /// has the last word on its status.
    pub(crate) fn await_sentinels(&self) {
        let (links, start) = (lock(&self.sentinels.links).clone(), Instant::now());
        let is_leaving =
            |link: &Arc<Link>| link.is_connected.load(SeqCst) && self.state().log.shard(link.world).is_none();
        let is_aborting = || self.sentinels.is_aborting.load(SeqCst);
        while is_aborting() || (links.iter().any(is_leaving) && start.elapsed() < LEAVING_PATIENCE) {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// The store's server must not run out of files for a second connection from each rank. Its limit is taken to be this
/// process's, and a third file a rank is left for the job's own use.
fn within_file_limit(store: JobStore, options: &HangOptions) -> JobStore {
    let (mut limit, needed) = (libc::rlimit { rlim_cur: 0, rlim_max: 0 }, 3 * u64::from(options.world_size) + 128);
    // SAFETY: the call only fills in the local.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    if limit.rlim_cur >= needed || !matches!(store, JobStore::Tcp { .. }) {
        return store;
    } else if options.rank == Rank(0) {
        let found = limit.rlim_cur;
        warn(&format!(
            "to explain a hang through the job's store needs {needed} open files, and `ulimit -n` is {found}; only \
             ranks that share COMMTRACE_DIR will take part"
        ));
    }
    JobStore::Other
}
