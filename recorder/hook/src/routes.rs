//! Where the ops on each `ProcessGroup` are recorded.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use commtrace_recorder::BriefLock;
use commtrace_schemas::PgId;
use rustc_hash::FxHashMap;

/// Counts the changes to the routes of all sessions, so that a thread knows when the one that it remembers is stale.
static CHANGES: AtomicU64 = AtomicU64::new(0);

/// The groups to which a `ProcessGroup` sends ops on the host and on a device. An op with none is not recorded.
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub host: Option<PgId>,
    pub device: Option<PgId>,
}

/// Differs after each change to any route, and from one session to the next.
#[inline]
pub fn version() -> u64 {
    CHANGES.load(Acquire)
}

/// By the address of a C++ `ProcessGroup`.
pub struct Routes(BriefLock<FxHashMap<usize, Route>>);

impl Routes {
    pub fn new() -> Self {
        CHANGES.fetch_add(1, Release);
        Self(BriefLock::default())
    }

    #[inline]
    pub fn get(&self, group: usize) -> Option<Route> {
        thread_local!(static LAST: Cell<Option<((u64, usize), Route)>> = const { Cell::new(None) });
        let asked = (version(), group);
        LAST.get().filter(|(last, _)| *last == asked).map(|(_, route)| route).or_else(|| {
            let route = self.0.lock().get(&group).copied()?;
            LAST.set(Some((asked, route)));
            Some(route)
        })
    }

    pub fn set(&self, group: usize, route: Option<Route>) {
        match route {
            Some(route) => self.0.lock().insert(group, route),
            None => self.0.lock().remove(&group),
        };
        CHANGES.fetch_add(1, Release);
    }
}
