//! What a reader knows of each of a rank's threads.

use commtrace_schemas::ThreadId;
use rustc_hash::FxHashMap;

use super::keys::Key;
use crate::LaneId;

/// A place in [`Threads`].
#[derive(Clone, Copy)]
pub(super) struct ThreadIndex(u32);

#[derive(Default)]
pub(super) struct Thread {
    /// The rows of the calls that it has entered since it last returned.
    pub open: Vec<u32>,
    /// The key and the row of its last call, if more members of a batch may join that.
    pub batch: Option<(Key, u32)>,
    /// The thread for which it works, or itself.
    head: ThreadId,
    lane: Option<LaneId>,
}

#[derive(Default)]
pub(super) struct Threads {
    all: Vec<Thread>,
    indexes: FxHashMap<ThreadId, ThreadIndex>,
    /// By the thread at its head, each lane but the main one.
    lanes: FxHashMap<ThreadId, LaneId>,
}

impl Threads {
    pub fn index(&mut self, id: ThreadId) -> ThreadIndex {
        *self.indexes.entry(id).or_insert_with(|| {
            self.all.push(Thread { head: id, ..Thread::default() });
            ThreadIndex(self.all.len() as u32 - 1)
        })
    }

    #[inline]
    pub fn get(&mut self, index: ThreadIndex) -> &mut Thread {
        &mut self.all[index.0 as usize]
    }

    pub fn end_batches(&mut self) {
        self.all.iter_mut().for_each(|thread| thread.batch = None);
    }

    pub fn set_caller(&mut self, id: ThreadId, caller: Option<ThreadId>) {
        let index = self.index(id);
        (self.get(index).head, self.get(index).lane) = (caller.unwrap_or(id), None);
    }

    #[inline]
    pub fn lane(&mut self, index: ThreadIndex) -> LaneId {
        self.get(index).lane.unwrap_or_else(|| self.find_lane(index))
    }

    /// By lane, the thread at its head.
    pub fn heads(&self) -> Vec<ThreadId> {
        let mut heads = vec![ThreadId(0); if self.lanes.is_empty() { 0 } else { self.lanes.len() + 1 }];
        self.lanes.iter().for_each(|(&head, lane)| heads[lane.index()] = head);
        heads
    }

    #[cold]
    fn find_lane(&mut self, index: ThreadIndex) -> LaneId {
        let (head, next) = (self.get(index).head, LaneId::new(self.lanes.len() + 1));
        let lane = if head == ThreadId(0) { LaneId(0) } else { *self.lanes.entry(head).or_insert(next) };
        *self.get(index).lane.insert(lane)
    }
}
