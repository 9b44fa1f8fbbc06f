//! What a reader knows of each of a rank's threads.

use commtrace_schemas::ThreadId;
use rustc_hash::FxHashMap;

use crate::LaneId;

#[derive(Default)]
pub(super) struct Thread {
    /// The calls that it has entered since it last returned.
    pub open: Vec<usize>,
    /// Its last call, if more members of a batch may join it.
    pub batch: Option<usize>,
    caller: Option<ThreadId>,
    lane: Option<LaneId>,
}

#[derive(Default)]
pub(super) struct Threads {
    /// Most records are this one's, so it is not looked up.
    main: Thread,
    others: FxHashMap<ThreadId, Thread>,
    /// By the thread at its head, each lane but the main one.
    lanes: FxHashMap<ThreadId, LaneId>,
}

impl Threads {
    pub fn get(&mut self, id: ThreadId) -> &mut Thread {
        if id == ThreadId(0) { &mut self.main } else { self.others.entry(id).or_default() }
    }

    pub fn set_caller(&mut self, id: ThreadId, caller: Option<ThreadId>) {
        let thread = self.get(id);
        (thread.caller, thread.lane) = (caller, None);
    }

    pub fn lane(&mut self, id: ThreadId) -> LaneId {
        self.get(id).lane.unwrap_or_else(|| {
            let (head, next) = (self.get(id).caller.unwrap_or(id), LaneId::new(self.lanes.len() + 1));
            let lane = if head == ThreadId(0) { LaneId(0) } else { *self.lanes.entry(head).or_insert(next) };
            *self.get(id).lane.insert(lane)
        })
    }
}
