//! The records of one call.

use commtrace_schemas::rows::RowReader;
use commtrace_schemas::{
    self as records, Compute, DestroyGroup, Done, EventRecord, GraphId, HostSync, NewGroup, Op, OpKey, Record,
    StreamWait, Wait, Waited,
};

use super::Writer;
use crate::job::custom::recorded_kind;
use crate::{Action, Addresses, Call, Completion, Issue, Return, Seen};

impl<'a, R: RowReader> Writer<'a, R> {
    /// For a call outside a graph.
    pub(super) fn call(&mut self, call: Call<'a>) {
        let t_ns = call.t_ns().filter(|_| call.id.index() >= self.kept.timed_from);
        if !call.action().is_instant() {
            // Calls that are inside one another return together.
            let with = |other: &mut Call<'_>| {
                (other.thread(), other.returned()) == (call.thread(), call.returned())
                    && t_ns.is_some()
                    && call.returned_ns().is_some_and(|t_ns| other.returned_ns() == Some(t_ns))
            };
            self.returning.take_if(with);
        }
        self.come_back();
        self.enter(call.thread(), call.lane(), call.stack());
        let (id, key) = (call.template_id(), call.key());
        let seq = key.map_or(0, |key| key.seq);
        match call.action() {
            Action::Issue(issue) => {
                self.ops(call, issue, t_ns, seq);
                call.done().into_iter().for_each(|done| self.done(key, None, call.algorithm(), done));
                self.op_values(call, None);
            }
            action => {
                let number =
                    call.event().map(|it| it.0).or(call.group().map(|it| it.0)).map(u64::from).or(call.compute_ns());
                let (kept, member) = (self.kept, self.waited_member(call).map_or(0, |member| u64::from(member) + 1));
                self.row(("call", id, member), || record_of(call, kept, None), t_ns, &[number.unwrap_or(seq)]);
                match (action, call.seen()) {
                    (Action::Wait(_), Seen::Reaching(reached_ns)) if key.is_some() => {
                        let done_ns = call.target().and_then(|op| op.done()?.done_ns);
                        let make = || Waited { key, stalled_ns: 0, reached_ns: Some(0) }.into();
                        self.row(
                            ("waited", id, 0),
                            make,
                            None,
                            &[seq, done_ns.map_or(0, |it| it.saturating_sub(reached_ns)), reached_ns],
                        );
                    }
                    (Action::Wait(_), Seen::Never) if self.is_waited_again(call) => {
                        self.put(None, Waited { key, ..Waited::default() })
                    }
                    (_, seen) => self.reached(t_ns, seen),
                }
            }
        }
        self.returning = Some(call).filter(|call| !call.action().is_instant() && call.returned() != Return::Open);
    }

    /// Whether a later wait for the same op has a time, which must not be taken for this one's.
    fn is_waited_again(&self, wait: Call<'_>) -> bool {
        const NEAR: usize = 64;
        let mut later = self.history.calls.range(wait.id.index() + 1..wait.id.index() + NEAR);
        wait.target_id().is_some()
            && self.history.calls.has_stream_times()
            && later.any(|it| it.target_id() == wait.target_id() && it.seen() != Seen::Never)
    }

    fn waited_member(&self, call: Call<'_>) -> Option<u32> {
        let member = call.wait()?.member?;
        call.target_id().map_or(Some(member), |op| self.kept.member(op, member))
    }

    pub(super) fn come_back(&mut self) {
        if let Some(call) = self.returning.take() {
            let (thread, failed) = (call.thread(), call.returned() == Return::Failed);
            let t_ns = call.returned_ns().filter(|_| call.id.index() >= self.kept.timed_from);
            self.row(
                ("return", thread.index(), failed.into()),
                || records::Return { thread, failed }.into(),
                t_ns,
                &[],
            );
        }
    }

    fn ops(&mut self, call: Call<'_>, issue: &Issue, t_ns: Option<u64>, seq: u64) {
        for (place, &id) in issue.ops.iter().enumerate() {
            let (ops, Addresses { input, output }) = (&self.history.ops, call.addresses(place));
            self.name_stack(ops.shape(id).stack);
            if ops.has_splits(id) || ops.is_amended(id) || self.kept.dropped.contains_key(&call.id) {
                op_of(self.history, call, place, self.kept).into_iter().for_each(|op| self.put(t_ns, op));
            } else {
                let make = || Op { kind: recorded_kind(ops.shape(id)), ..ops.shape(id).clone() }.into();
                self.row(("op", id.index(), 0), make, t_ns, &[seq, input.unwrap_or(0), output.unwrap_or(0)]);
            }
        }
    }

    pub(super) fn done(
        &mut self,
        key: Option<OpKey>,
        launch: Option<u64>,
        algorithm: Option<usize>,
        Completion { done_ns, duration_ns, queued_ns }: Completion,
    ) {
        let values = [key.map(|key| key.seq), done_ns, duration_ns, queued_ns, launch];
        let shape = values
            .iter()
            .fold(u64::from(key.is_some_and(|key| key.is_p2p)), |bits, it| bits << 1 | u64::from(it.is_some()));
        let shape = shape | algorithm.map_or(0, |place| place as u64 + 1) << 8;
        let known = algorithm.map(|place| &self.history.calls.algorithms[place]);
        let make = || {
            let (algorithm, protocol) = known.map(|it| (it.name.clone(), it.protocol.clone())).unwrap_or_default();
            Done { key, done_ns, duration_ns, queued_ns, launch, algorithm, protocol, member: None }.into()
        };
        self.row(
            ("done", key.map_or(0, |key| key.pg_id.index()), shape),
            make,
            None,
            &values.map(|it| it.unwrap_or(0)),
        );
    }
}

/// The record of a member of a call, if that is kept.
pub(super) fn op_of(history: &crate::History, call: Call<'_>, place: usize, kept: &crate::Kept) -> Option<Op> {
    let (issue, new_place, Addresses { input, output }) =
        (call.issue()?, kept.member(call.id, place as u32)?, call.addresses(place));
    let op = history.ops.recorded(issue.ops[place]).into_owned();
    let member = op.member.map(|member| member.saturating_sub(place as u32 - new_place));
    Some(Op { key: call.key()?, kind: recorded_kind(&op), in_addr: input, out_addr: output, member, ..op })
}

/// That of a call which is no issue.
pub(super) fn record_of(call: Call<'_>, kept: &crate::Kept, graph: Option<GraphId>) -> Record {
    let (thread, stack, event, pg_id) =
        (call.thread(), call.stack(), call.event().unwrap_or_default(), call.group().unwrap_or_default());
    match *call.action() {
        Action::Wait(ref wait) => {
            let member =
                wait.member.and_then(|member| call.target_id().map_or(Some(member), |op| kept.member(op, member)));
            let (blocks, stream, by_future) = (wait.blocks, wait.stream, wait.by_future);
            Wait { key: call.key(), blocks, stack, stream, thread, member, graph, by_future }.into()
        }
        Action::NewGroup => NewGroup { pg_id, stack, thread }.into(),
        Action::DestroyGroup => DestroyGroup { pg_id, stack, thread }.into(),
        Action::EventRecord { stream } => EventRecord { event, stream, thread, graph }.into(),
        Action::StreamWait { stream } => StreamWait { event, stream, thread, graph }.into(),
        Action::Compute { stream } => Compute { duration_ns: call.compute_ns().unwrap_or(0), stream, thread }.into(),
        Action::HostSync { stream, .. } => HostSync { stack, stream, thread, event: call.event() }.into(),
        Action::Issue(_) => unreachable!("an issue has a record for each member"),
    }
}
