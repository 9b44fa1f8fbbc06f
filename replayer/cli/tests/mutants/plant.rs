//! The faults. Each is of one op or batch, which is drawn from all that a random rank issues in a random step.

use commtrace_schemas::{Entry, Frame, Op, OpKey, OpKind, Rank, Record, Site, Stack, StackId};

use crate::records::{Call, RankRecords, Records, key_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Skipped,
    /// One of the step's ops, once more, from a line of its own.
    Added,
    /// With the next op.
    Swapped,
    Resized,
    Stalled,
}

pub const FAULTS: [Fault; 5] = [Fault::Skipped, Fault::Added, Fault::Swapped, Fault::Resized, Fault::Stalled];
pub const PLANTED_LINE: &str = "planted.py:7";

#[derive(Debug)]
pub struct Planted {
    pub rank: Rank,
    pub step: usize,
    /// Any of these is right.
    pub lines: Vec<String>,
    pub stalls: bool,
    /// Whether ops meet that should not, even if the job runs on.
    pub mixes_data: bool,
}

/// `below` gives a random number below another.
pub fn plant(healthy: &Records, fault: Fault, below: &mut dyn FnMut(usize) -> usize) -> Option<(Records, Planted)> {
    let rank = below(healthy.ranks.len());
    let calls = &healthy.ranks[rank].calls;
    let ops = Vec::from_iter((0..calls.len()).filter(|&at| calls[at].ops().next().is_some()));
    let step = below(calls[*ops.last()?].step + 1);
    let in_step = Vec::from_iter(ops.iter().copied().filter(|&at| calls[at].step == step));
    let mut draw = || in_step.get(below(in_step.len().max(1))).copied();
    let (at, mut records) = (draw()?, healthy.clone());
    let (own, first) = (&mut records.ranks[rank], calls[at].ops().next()?);
    let mut lines = vec![line_of(own, first)?];
    let mut mixes_data = true;
    match fault {
        Fault::Skipped => drop(take(own, at, usize::MAX)),
        Fault::Added => {
            let (mut copy, stack) = (take(&mut own.clone(), draw()?, usize::MAX), StackId(1 << 20));
            own.context.push(Entry::untimed(Stack { id: stack, frames: vec![Frame::from_site(PLANTED_LINE)] }));
            copy.iter_mut().flat_map(Call::ops_mut).for_each(|op| op.stack = Some(stack));
            for entry in copy.iter_mut().flat_map(|call| &mut call.entries) {
                entry.t_ns = entry.t_ns.and(calls[at].entries[0].t_ns);
                key_of(&mut entry.record).into_iter().for_each(|key| key.seq = u64::MAX);
            }
            own.calls.splice(at..at, copy);
            lines = vec![PLANTED_LINE.to_owned()];
        }
        Fault::Swapped => {
            let next = *ops.iter().find(|&&next| next > at)?;
            let second = calls[next].ops().next()?;
            calls[at].ops().map(what).ne(calls[next].ops().map(what)).then_some(())?;
            let end = next + 1 + calls[next + 1..].iter().take_while(|call| call.waits_for(second.key)).count();
            let moved = take(own, at, end);
            own.calls.splice(end - moved.len()..end - moved.len(), moved);
            lines.push(line_of(own, second)?);
            let channel = |op: &Op| (op.key.pg_id, op.peer.map(|peer| (peer, op.kind)));
            mixes_data = calls[at].ops().any(|a| calls[next].ops().any(|b| channel(a) == channel(b)));
        }
        Fault::Resized => {
            let op = own.calls[at].ops_mut().next().filter(|op| op.kind != OpKind::Barrier)?;
            let counts = op.in_count.iter_mut().chain(&mut op.out_count);
            counts.chain(&mut op.in_splits).chain(&mut op.out_splits).for_each(|count| *count *= 2);
            op.dims.clear();
        }
        Fault::Stalled => {
            own.calls.truncate(at);
            lines = vec![PLANTED_LINE.to_owned()];
        }
    }
    own.renumber();
    Some((records, Planted { rank: Rank(rank as u32), step, lines, stalls: fault == Fault::Stalled, mixes_data }))
}

/// Ops that are equal in this are the same call.
fn what(op: &Op) -> impl PartialEq {
    let counts = (op.kind != OpKind::AllToAll).then_some((op.in_count, op.out_count));
    (OpKey { seq: 0, ..op.key }, op.kind, op.stack, op.peer, op.dtype, counts)
}

fn line_of(rank: &RankRecords, op: &Op) -> Option<String> {
    rank.context.iter().find_map(|entry| match &entry.record {
        Record::Stack(stack) if Some(stack.id) == op.stack => Some(Site::of(&stack.frames)?.line),
        _ => None,
    })
}

/// Takes out an op, and those of its waits that come before `end`. Step marks stay.
fn take(rank: &mut RankRecords, at: usize, end: usize) -> Vec<Call> {
    let (key, mut taken) = (rank.calls[at].ops().next().expect("it is an op").key, Vec::new());
    for place in (at..end.min(rank.calls.len())).rev() {
        if place == at || rank.calls[place].waits_for(key) {
            let mut call = rank.calls.remove(place);
            rank.calls[place - 1].entries.extend(call.take_context());
            taken.insert(0, call);
        }
    }
    taken
}
