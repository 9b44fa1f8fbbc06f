//! Works out, once for each template of records, all that its rows have in common.

use commtrace_schemas::{GraphId, GraphLaunch, Op, Record, StackId, Step, ThreadId};
use smallvec::smallvec;

use super::Reader;
use super::keys::Counter;
use super::tables::OpTable;
use super::threads::ThreadIndex;
use crate::job::call::Algorithm;
use crate::job::ops::is_incomplete;
use crate::job::template::State;
use crate::{Action, Issue, OpId, WaitCall};

#[derive(Clone, Copy)]
pub(in crate::job) struct Prepared {
    /// In [`Reader::kinds`].
    pub(super) place: u32,
    /// Whether it says what became of an earlier call. Two short matches are quicker than a long one.
    pub(super) is_outcome: bool,
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Kind {
    Op {
        caller: Caller,
        op: OpId,
        counter: Counter,
        has_addresses: [bool; 2],
    },
    /// `shape` is in [`Reader::split_shapes`], and the caller has no template yet.
    OpWithSplits {
        caller: Caller,
        shape: u32,
        in_len: u32,
        counter: Counter,
        has_addresses: [bool; 2],
        has_counts: [bool; 2],
    },
    /// `flags` are those that it gives its op.
    Wait {
        caller: Caller,
        counter: Option<Counter>,
        flags: u8,
    },
    EventRecord(Caller),
    EventWait {
        caller: Caller,
        is_instant: bool,
    },
    NewGroup(Caller),
    DestroyGroup(Caller),
    Compute(Caller),
    Sync(Caller),
    /// In [`Reader::launches`] and [`Reader::steps`].
    Launch(u32),
    Step(u32),
    Return {
        thread: ThreadIndex,
        flag: u8,
    },
    Done {
        counter: Option<Counter>,
        has_times: [bool; 3],
        has_launch: bool,
        /// In [`Reader::algorithms`].
        algorithm: Option<u32>,
    },
    Waited {
        counter: Counter,
        has_time: bool,
    },
    Reached {
        passed: bool,
    },
    Ignored,
}

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub template: u32,
    pub thread: ThreadIndex,
    pub graph: Option<GraphId>,
}

impl Reader<'_> {
    pub(super) fn prepare(&mut self, record: &Record) -> Kind {
        match record {
            Record::Op(op) => self.prepare_op(op),
            Record::Wait(it) => {
                let (pg_id, is_p2p) = (it.key.map(|key| key.pg_id), it.key.is_some_and(|key| key.is_p2p));
                let (member, stream, blocks, by_future) = (it.member, it.stream, it.blocks, it.by_future);
                let wait = WaitCall { pg_id, is_p2p, member, stream, blocks, by_future };
                let (counter, flags) = (it.key.map(|key| self.keys.counter(key)), State::of_wait(&wait));
                Kind::Wait { caller: self.caller(Action::Wait(wait), it.stack, it.thread, it.graph), counter, flags }
            }
            Record::EventRecord(it) => {
                Kind::EventRecord(self.caller(Action::EventRecord { stream: it.stream }, None, it.thread, it.graph))
            }
            Record::StreamWait(it) => {
                let caller = self.caller(Action::StreamWait { stream: it.stream }, None, it.thread, it.graph);
                Kind::EventWait { caller, is_instant: true }
            }
            Record::HostSync(it) => {
                let action = Action::HostSync { stream: it.stream, has_event: it.event.is_some() };
                let caller = self.caller(action, it.stack, it.thread, None);
                if it.event.is_some() { Kind::EventWait { caller, is_instant: false } } else { Kind::Sync(caller) }
            }
            Record::NewGroup(it) => Kind::NewGroup(self.caller(Action::NewGroup, it.stack, it.thread, None)),
            Record::DestroyGroup(it) => {
                Kind::DestroyGroup(self.caller(Action::DestroyGroup, it.stack, it.thread, None))
            }
            Record::Compute(it) => {
                Kind::Compute(self.caller(Action::Compute { stream: it.stream }, None, it.thread, None))
            }
            Record::GraphLaunch(it @ GraphLaunch { thread, .. }) => {
                self.launches.push((it.clone(), self.threads.index(*thread)));
                Kind::Launch(self.launches.len() as u32 - 1)
            }
            Record::Step(it @ Step { thread, .. }) => {
                self.steps.push((it.clone(), self.threads.index(*thread)));
                Kind::Step(self.steps.len() as u32 - 1)
            }
            Record::Return(it) => Kind::Return {
                thread: self.threads.index(it.thread),
                flag: if it.failed { State::FAILED } else { State::RETURNED },
            },
            Record::Done(it) => Kind::Done {
                counter: it.key.map(|key| self.keys.counter(key)),
                has_times: [it.done_ns, it.duration_ns, it.queued_ns].map(|time| time.is_some()),
                has_launch: it.launch.is_some(),
                algorithm: (it.algorithm.is_some() || it.protocol.is_some()).then(|| {
                    let algorithm = Algorithm { name: it.algorithm.clone(), protocol: it.protocol.clone() };
                    self.algorithms.insert_full(algorithm).0 as u32
                }),
            },
            Record::Waited(it) => it.key.map_or(Kind::Ignored, |key| Kind::Waited {
                counter: self.keys.counter(key),
                has_time: it.reached_ns.is_some(),
            }),
            Record::Reached(it) => Kind::Reached { passed: it.passed },
            _ => Kind::Ignored,
        }
    }

    fn prepare_op(&mut self, op: &Op) -> Kind {
        let (shape, counter) = (OpTable::shape(self.shared, op), self.keys.counter(op.key));
        let has_addresses = [op.in_addr.is_some(), op.out_addr.is_some()];
        let caller = Caller { template: 0, thread: self.threads.index(op.thread), graph: op.graph };
        self.has_incomplete_ops |= is_incomplete(&shape) && (op.out_count.is_none() || shape.kind.is_p2p());
        if op.in_splits.is_empty() && op.out_splits.is_empty() {
            let op = self.ops.intern(shape);
            return Kind::Op {
                caller: Caller { template: self.issue_template(op), ..caller },
                op,
                counter,
                has_addresses,
            };
        }
        self.split_shapes.push(shape);
        let (shape, in_len) = (self.split_shapes.len() as u32 - 1, op.in_splits.len() as u32);
        let has_counts = [op.in_count.is_some(), op.out_count.is_some()];
        Kind::OpWithSplits { caller, shape, in_len, counter, has_addresses, has_counts }
    }

    /// That of a call which issues this op alone.
    pub(super) fn issue_template(&mut self, id: OpId) -> u32 {
        let &Op { key, stream, is_async, stack, thread, .. } = self.ops.ops.shape(id);
        let issue = Issue { pg_id: key.pg_id, is_p2p: key.is_p2p, ops: smallvec![id], stream, is_async };
        self.templates.base(Action::Issue(issue), stack, thread)
    }

    fn caller(&mut self, action: Action, stack: Option<StackId>, thread: ThreadId, graph: Option<GraphId>) -> Caller {
        Caller { template: self.templates.base(action, stack, thread), thread: self.threads.index(thread), graph }
    }
}
