//! A world of captures as a trace. A rank's records are made one at a time, since they are much the larger.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use commtrace_analysis::findings::telling::NO_FILE;
use commtrace_schemas::{
    self as schemas, Done, End, Entry, Init, Note, Op, OpKey, OpKind, Origin, PgId, Rank, Record, ReduceOp, Run, Stack,
    StackId, Step, StepSource, Trace, Wait,
};
use rustc_hash::FxHashMap;

use super::world::{Group, World};
use crate::capture::{Batch, Call, Capture, Event, Form, Mark, Maybe, State, Timing};

pub fn trace(world: World, ends: BTreeMap<u32, End>) -> Trace {
    let run = Run {
        world_size: world.size,
        origin: Origin::Imported,
        tool_version: env!("CARGO_PKG_VERSION").to_owned(),
        imported_from: Some(world.format.name().to_owned()),
        ..Run::default()
    };
    let ids = ids(&world);
    let groups = ids.iter().map(|(&index, &pg_id)| define(&world.groups[index as usize], pg_id)).collect();
    Trace::streamed(run, groups, move |Rank(rank), visit| match world.ranks.get(&rank) {
        Some(capture) => {
            Writer { world: &world, ids: &ids, rank, capture, visit }.write();
            visit(Entry::untimed(ends[&rank].clone()));
        }
        None => visit(Entry::untimed(End::unknown(NO_FILE))),
    })
}

/// The ids of the groups that are in use: torch's own names where those are distinct numbers, as its logs have them.
fn ids(world: &World) -> BTreeMap<u32, PgId> {
    let calls = world.ranks.values().flat_map(|capture| &capture.calls).filter(|call| !call.is_dropped);
    let mut used = BTreeSet::new();
    used.extend(calls.map(|call| call.group));
    let number = |index: u32| world.groups[index as usize].name.as_ref()?.parse::<u32>().ok();
    let mut used = Vec::from_iter(used.into_iter().map(|index| (number(index), index)));
    used.sort_unstable();
    let are_distinct = used.iter().all(|it| it.0.is_some()) && used.windows(2).all(|pair| pair[0].0 != pair[1].0);
    (0..)
        .zip(used)
        .map(|(place, (number, index))| (index, PgId(number.filter(|_| are_distinct).unwrap_or(place))))
        .collect()
}

fn define(group: &Group, pg_id: PgId) -> schemas::Group {
    schemas::Group {
        pg_id,
        ranks: group.members.iter().map(Rank).collect(),
        name: group.name.clone(),
        backend: group.backend.clone(),
        init: if group.is_eager { Init::Eager } else { Init::Unknown },
        description: group.description.clone(),
        guessed: group.is_guessed,
        ..schemas::Group::default()
    }
}

struct Writer<'a> {
    world: &'a World,
    ids: &'a BTreeMap<u32, PgId>,
    rank: u32,
    capture: &'a Capture,
    visit: &'a mut dyn FnMut(Entry),
}

impl Writer<'_> {
    fn write(mut self) {
        let capture = self.capture;
        self.put(None, capture.process.clone());
        capture.device.iter().for_each(|device| self.put(None, device.clone()));
        capture.notes.iter().for_each(|text| self.put(None, Note { text: text.clone() }));
        (0..)
            .zip(&capture.stacks)
            .for_each(|(id, frames)| self.put(None, Stack { id: StackId(id), frames: frames.to_vec() }));

        // By call, its key's number, or 0 if it has been dropped.
        let (mut numbers, mut counters) = (Vec::with_capacity(capture.calls.len()), FxHashMap::<_, u64>::default());
        let mut marks = capture.marks.iter().peekable();
        // Messages that only may be a batch are none if one of them is over and the next is not.
        let are_apart = |last: &Call, next: &Call| {
            (last.state == State::Pending) != (next.state == State::Pending) && last.seq != next.seq
        };
        for batch in capture.calls.chunk_by(|last, next| next.batch == Batch::Next && !are_apart(last, next)) {
            while let Some(mark) = marks.next_if(|mark| mark.calls <= numbers.len()) {
                self.put_mark(mark, &numbers);
            }
            let first = &batch[0];
            let mut seq = 0;
            if batch.iter().any(|call| !call.is_dropped) {
                // torch's own number is kept where it can be, so that an op can be found in torch's logs.
                let counter = counters.entry((first.group, capture.form(first).kind.is_p2p())).or_default();
                seq = counter.saturating_add(1).max(first.seq.map_or(0, NonZeroU64::get));
                *counter = seq;
                self.put_batch(batch, capture.timing(numbers.len()), seq);
            }
            numbers.extend(batch.iter().map(|_| seq));
        }
        marks.for_each(|mark| self.put_mark(mark, &numbers));
    }

    fn put(&mut self, t_ns: Maybe, record: impl Into<Record>) {
        let mut record = record.into();
        schemas::credentials::strip(&mut record);
        (self.visit)(Entry { t_ns: t_ns.map(NonZeroU64::get), record });
    }

    fn key(&self, call: &Call, seq: u64) -> Option<OpKey> {
        Some(OpKey { seq, is_p2p: self.capture.form(call).kind.is_p2p(), pg_id: *self.ids.get(&call.group)? })
    }

    fn put_batch(&mut self, batch: &[Call], timing: Timing, seq: u64) {
        let first = &batch[0];
        let Some(key) = self.key(first, seq) else { return };
        for (member, call) in (0..).zip(batch.iter().filter(|call| !call.is_dropped)) {
            let op = op(self.capture.form(call), &self.world.groups[first.group as usize], self.rank);
            let (member, stack) =
                ((call.batch != Batch::Alone).then_some(member), call.stack.map(|place| StackId(place.get() - 1)));
            self.put(call.t_ns, Op { key, member, stack, is_async: first.is_async, ..op });
        }
        if matches!(first.state, State::Done | State::Retired) {
            let [done_ns, duration_ns] = [timing.done_ns, timing.duration_ns].map(|time| time.map(NonZeroU64::get));
            let queued_ns = timing.began_at_once.then_some(0);
            self.put(None, Done { key: Some(key), done_ns, duration_ns, queued_ns, ..Done::default() });
        }
    }

    fn put_mark(&mut self, mark: &Mark, numbers: &[u64]) {
        match mark.event {
            Event::Step { by_optimizer } => {
                let source = if by_optimizer { StepSource::Optimizer } else { StepSource::Framework };
                self.put(mark.t_ns, Step { source, ..Step::default() });
            }
            Event::Wait { target, member, blocks } => {
                let target = target.map(|index| index as usize).filter(|&index| numbers.get(index) > Some(&0));
                let key = target.and_then(|index| self.key(&self.capture.calls[index], numbers[index]));
                self.put(mark.t_ns, Wait { key, member, blocks, ..Wait::default() });
            }
        }
    }
}

fn op(form: &Form, group: &Group, rank: u32) -> Op {
    let other = form.other.and_then(|position| group.members.get(position)).map(Rank);
    let whole = |share: Option<u64>| share.map(|share| share.saturating_mul(group.members.size().into()));
    let at_root = |share| other.and_then(|root| if root == Rank(rank) { whole(share) } else { Some(0) });
    let (in_count, out_count) = match form.kind {
        OpKind::Gather => (form.in_count, at_root(form.in_count)),
        OpKind::Scatter => (at_root(form.out_count), form.out_count),
        OpKind::AllGather => (form.in_count, form.out_count.or(whole(form.in_count))),
        OpKind::ReduceScatter => (form.in_count.or(whole(form.out_count)), form.out_count),
        _ => (form.in_count, form.out_count),
    };
    let [in_splits, out_splits] = form.splits.as_deref().cloned().unwrap_or_default();
    Op {
        kind: form.kind,
        dtype: form.dtype,
        in_count,
        out_count,
        in_splits,
        out_splits,
        reduce_op: Some(form.reduce_op).filter(|&it| form.kind.reduces() && it != ReduceOp::Sum),
        peer: other.filter(|_| form.kind.is_p2p()),
        root: other.filter(|_| form.kind.has_root()),
        tag: form.tag,
        ..Op::default()
    }
}
