//! The state of all ranks' queues, marks and matched ops.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use commtrace_schemas::Rank;

use super::connections::Connections;
use crate::{CommId, LaunchId, MarkId, MatchedOpId, Plan, QueueId};

pub struct SimState<'a> {
    plan: &'a Plan,
    ranks: Vec<RankState>,
    /// For each communicator, the ranks that have come to create it.
    pub(super) connecting: Vec<Vec<Rank>>,
    pub(super) connections: Connections,
    /// For each matched op, the launches that are ready in it.
    ready: Vec<Vec<(Rank, LaunchId)>>,
    notices: VecDeque<Notice>,
    /// The queues of one rank that [`Self::advance`] has yet to try.
    movable: Vec<QueueId>,
}

/// What a host can be stopped by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Until {
    /// All ranks have come to create the communicator.
    Connected(CommId),
    /// The launch is connected to the partners in each of its first uses.
    PartnersArrived(LaunchId),
    /// The point that the mark holds has been passed.
    Passed(MarkId),
    /// All the rank's queues are empty.
    Drained,
}

/// Something that the driver has to act on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    /// The matched op can run. The driver calls [`SimState::complete`] when it has.
    Runnable(MatchedOpId),
    /// A rank's launch has become ready.
    Ready(Rank, LaunchId),
    /// A rank's launch is complete.
    Done(Rank, LaunchId),
    /// A rank's queue has begun this many ns of compute. The driver calls [`SimState::end_compute`] when they are over.
    Computing(Rank, QueueId, u64),
    /// What a rank's host waits for may have happened.
    Wake(Rank),
}

struct RankState {
    queues: Box<[QueueState]>,
    /// For each mark, a queue and how many items it had been given.
    marks: Box<[(QueueId, u64)]>,
    /// For each launch, how many of its parts are not complete.
    parts_left: Box<[u32]>,
    /// For each launch, whether it has entered its queue.
    launched: Box<[bool]>,
}

#[derive(Clone, Default)]
struct QueueState {
    items: VecDeque<Item>,
    passed: u64,
    head_is_ready: bool,
    /// The queues whose heads wait until so many of its items have passed.
    sleepers: BinaryHeap<Reverse<(u64, QueueId)>>,
}

#[derive(Clone, Copy)]
enum Item {
    Launch(LaunchId),
    Await(QueueId, u64),
    /// The time that it has yet to take.
    Compute(u64),
}

impl<'a> SimState<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let ranks = plan.programs.iter().map(|program| RankState {
            queues: vec![QueueState::default(); program.queues].into(),
            marks: vec![(QueueId(0), 0); program.marks].into(),
            parts_left: vec![0; program.launches.len()].into(),
            launched: vec![false; program.launches.len()].into(),
        });
        Self {
            plan,
            ranks: ranks.collect(),
            connecting: vec![Vec::new(); plan.comms.len()],
            connections: Connections::default(),
            ready: vec![Vec::new(); plan.matched_ops.len()],
            notices: VecDeque::new(),
            movable: Vec::new(),
        }
    }

    pub fn connect(&mut self, rank: Rank, comm: CommId) -> Until {
        self.connecting[comm.index()].push(rank);
        if self.holds(rank, Until::Connected(comm)) {
            self.notices.extend(self.plan.comm(comm).ranks.iter().copied().map(Notice::Wake));
        }
        Until::Connected(comm)
    }

    pub fn launch(&mut self, rank: Rank, id: LaunchId) -> Until {
        if self.plan.program(rank).launch(id).parts.iter().any(|part| part.first_use) {
            let connected = self.connections.begin(self.plan, (rank, id));
            self.resume(connected);
        } else {
            self.enqueue(rank, id);
        }
        Until::PartnersArrived(id)
    }

    /// Lets a launch enter its queue without waiting for its partners.
    pub(super) fn waive(&mut self, rank: Rank, id: LaunchId) {
        let connected = self.connections.waive(self.plan, (rank, id));
        self.resume(connected);
    }

    fn resume(&mut self, connected: Vec<(Rank, LaunchId)>) {
        for (rank, id) in connected {
            self.enqueue(rank, id);
            self.notices.push_back(Notice::Wake(rank));
        }
    }

    pub(super) fn enqueue(&mut self, rank: Rank, id: LaunchId) {
        let launch = self.plan.program(rank).launch(id);
        self.ranks[rank.index()].parts_left[id.index()] = launch.parts.len() as u32;
        self.ranks[rank.index()].launched[id.index()] = true;
        self.push(rank, launch.queue, Item::Launch(id));
    }

    pub fn mark(&mut self, rank: Rank, mark: MarkId, queue: QueueId) {
        let RankState { queues, marks, .. } = &mut self.ranks[rank.index()];
        marks[mark.index()] = (queue, queues[queue.index()].passed + queues[queue.index()].items.len() as u64);
    }

    /// Makes a queue wait for the point that a mark holds.
    pub fn hold(&mut self, rank: Rank, mark: MarkId, queue: QueueId) {
        let (other, point) = self.ranks[rank.index()].marks[mark.index()];
        self.push(rank, queue, Item::Await(other, point));
    }

    pub fn compute(&mut self, rank: Rank, queue: QueueId, ns: u64) {
        self.push(rank, queue, Item::Compute(ns));
    }

    pub fn end_compute(&mut self, rank: Rank, queue: QueueId) {
        self.ranks[rank.index()].queues[queue.index()].items[0] = Item::Compute(0);
        self.advance(rank, queue);
        self.notices.push_back(Notice::Wake(rank));
    }

    pub fn holds(&self, rank: Rank, until: Until) -> bool {
        let state = &self.ranks[rank.index()];
        match until {
            Until::Connected(comm) => self.connecting[comm.index()].len() == self.plan.comm(comm).ranks.len(),
            Until::PartnersArrived(launch) => state.launched[launch.index()],
            Until::Passed(mark) => {
                let (queue, point) = state.marks[mark.index()];
                state.queues[queue.index()].passed >= point
            }
            Until::Drained => state.queues.iter().all(|queue| queue.items.is_empty()),
        }
    }

    pub fn complete(&mut self, matched: MatchedOpId) {
        for (rank, launch) in std::mem::take(&mut self.ready[matched.index()]) {
            let left = &mut self.ranks[rank.index()].parts_left[launch.index()];
            if *left > 1 {
                *left -= 1;
            } else {
                self.release(rank, launch);
            }
        }
    }

    /// Completes a ready launch on one rank. It still counts as ready for partners that come later.
    pub(super) fn release(&mut self, rank: Rank, launch: LaunchId) {
        if std::mem::take(&mut self.ranks[rank.index()].parts_left[launch.index()]) > 0 {
            self.notices.push_back(Notice::Done(rank, launch));
            self.advance(rank, self.plan.program(rank).launch(launch).queue);
            self.notices.push_back(Notice::Wake(rank));
        }
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// The launches that are ready in a matched op that has not completed.
    pub fn ready_in(&self, matched: MatchedOpId) -> &[(Rank, LaunchId)] {
        &self.ready[matched.index()]
    }

    pub(super) fn has_launched(&self, rank: Rank, launch: LaunchId) -> bool {
        self.ranks[rank.index()].launched[launch.index()]
    }

    pub(super) fn is_pending(&self, rank: Rank, launch: LaunchId) -> bool {
        self.ranks[rank.index()].parts_left[launch.index()] > 0
    }

    pub(super) fn queue_of(&self, rank: Rank, mark: MarkId) -> QueueId {
        self.ranks[rank.index()].marks[mark.index()].0
    }

    /// The ready launch that a queue stands behind, in itself or in a queue that it waits for.
    pub(super) fn holdup(&self, rank: Rank, mut queue: QueueId) -> Option<LaunchId> {
        let (queues, program) = (&self.ranks[rank.index()].queues, self.plan.program(rank));
        for _ in 0..queues.len() {
            queue = match *queues[queue.index()].items.front()? {
                Item::Await(other, _) => other,
                Item::Compute(_) => return None,
                Item::Launch(id) if queues[queue.index()].head_is_ready => return Some(id),
                Item::Launch(id) => program.launch(program.launch(id).previous?).queue,
            };
        }
        None
    }

    fn push(&mut self, rank: Rank, queue: QueueId, item: Item) {
        let items = &mut self.ranks[rank.index()].queues[queue.index()].items;
        items.push_back(item);
        if items.len() == 1 {
            self.advance(rank, queue);
        }
    }

    /// Runs a queue that waits for no other as far as it goes, and then those that waited for it.
    fn advance(&mut self, rank: Rank, queue: QueueId) {
        let mut next = Some(queue);
        while let Some(queue) = next {
            while self.pass_head(rank, queue) {}
            let QueueState { passed, sleepers, .. } = &mut self.ranks[rank.index()].queues[queue.index()];
            while sleepers.peek().is_some_and(|Reverse((point, _))| point <= passed) {
                self.movable.extend(sleepers.pop().map(|Reverse((_, sleeper))| sleeper));
            }
            next = self.movable.pop();
        }
    }

    /// Takes the head off a queue if it is over. Else starts it, or leaves it with the queue that it waits for.
    fn pass_head(&mut self, rank: Rank, queue: QueueId) -> bool {
        let (RankState { queues, parts_left, .. }, program) = (&mut self.ranks[rank.index()], self.plan.program(rank));
        let (other, point) = match queues[queue.index()].items.front() {
            None => return false,
            Some(&Item::Await(other, point)) => (other, point),
            Some(Item::Compute(0)) => (queue, 0),
            Some(&Item::Compute(ns)) => {
                if !std::mem::replace(&mut queues[queue.index()].head_is_ready, true) {
                    self.notices.push_back(Notice::Computing(rank, queue, ns));
                }
                return false;
            }
            Some(&Item::Launch(id)) if queues[queue.index()].head_is_ready => match parts_left[id.index()] {
                0 => (queue, 0),
                _ => return false,
            },
            Some(&Item::Launch(id)) => match program.launch(id).previous.filter(|it| parts_left[it.index()] > 0) {
                Some(previous) => {
                    let other = program.launch(previous).queue;
                    (other, queues[other.index()].passed + 1)
                }
                None => {
                    queues[queue.index()].head_is_ready = true;
                    self.make_ready(rank, id);
                    return false;
                }
            },
        };
        if queues[other.index()].passed < point {
            queues[other.index()].sleepers.push(Reverse((point, queue)));
            return false;
        }
        let queue = &mut queues[queue.index()];
        queue.items.pop_front();
        (queue.passed, queue.head_is_ready) = (queue.passed + 1, false);
        true
    }

    fn make_ready(&mut self, rank: Rank, id: LaunchId) {
        self.notices.push_back(Notice::Ready(rank, id));
        for part in &self.plan.program(rank).launch(id).parts {
            let (matched, ready) = (self.plan.matched(part.matched), &mut self.ready[part.matched.index()]);
            ready.reserve_exact(matched.size().saturating_sub(ready.len()));
            ready.push((rank, id));
            if ready.len() == matched.size() && matched.difference.is_none() {
                self.notices.push_back(Notice::Runnable(part.matched));
            }
        }
    }
}
