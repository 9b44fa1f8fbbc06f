//! Messages that move before their receiver is there.
//!
//! A sender that is done before its data has arrived has left it in a buffer. Over sockets the data then moves at
//! once, behind the message before, and a late receiver shows only what was left of it. Other transports may wait for
//! the receiver. The messages whose receiver came first give the usual time, and the others tell which of the two
//! fits. One that moved unseen is taken to have had the usual time.

use commtrace_schemas::Rank;
use rustc_hash::FxHashMap;

use super::launch_times::LaunchTime;
use super::needs::Needs;
use super::transfers::{Member, Structure};
use crate::{LaunchId, MatchedOp, MatchedOpId, Plan};

/// A matched op from one device to another, with both ends' times known.
struct Part {
    id: MatchedOpId,
    from: Member,
    to: Member,
    sent_ns: i64,
}

impl Part {
    fn launches(&self) -> [(Rank, LaunchId); 2] {
        [self.from, self.to].map(|end| (end.rank, end.launch))
    }
}

/// The parts that go from one launch to another, on rank 0's clock.
#[derive(Clone, Copy, Debug)]
struct Message {
    /// At least 1.
    bytes: u64,
    sent_ns: i64,
    /// When both ranks were ready.
    arrival_ns: i64,
    /// From then until the receiver had it.
    seen_ns: u64,
    /// Whether its sender needed nothing of its receiver.
    is_buffered: bool,
}

/// When a message's data moved.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Moved {
    FromArrival,
    Eagerly {
        start_ns: i64,
        wire_ns: u64,
    },
    /// Its receiver was late for all its like, so it may have moved unseen.
    Unknown,
}

impl Message {
    /// Sizes within a factor of four.
    fn class(&self) -> u32 {
        self.bytes.ilog2() / 2
    }

    fn done_ns(&self) -> i64 {
        self.arrival_ns.saturating_add_unsigned(self.seen_ns)
    }

    fn is_seen_whole(&self) -> bool {
        self.arrival_ns.abs_diff(self.sent_ns) <= self.seen_ns / 8
    }
}

impl Structure {
    /// Gives eager messages the time for which they moved before their receivers came.
    pub fn settle_eager(&mut self, plan: &Plan, times: &[Vec<LaunchTime>], wire_ns: &mut [u64]) {
        for sequence in &plan.matched_ops.sequences {
            let parts = Vec::from_iter(plan.matched_ops.of(sequence).filter_map(|it| self.part(it, times)));
            let batches = || parts.chunk_by(|a, b| a.launches() == b.launches());
            let messages = Vec::from_iter(batches().map(|batch| self.message(batch)));
            for ((batch, message), moved) in batches().zip(&messages).zip(moves(&messages)) {
                batch.iter().for_each(|part| self.ops[part.id.index()].may_be_hidden &= moved == Moved::Unknown);
                let Moved::Eagerly { mut start_ns, wire_ns: all_ns } = moved else { continue };
                let had_ns = start_ns.saturating_add_unsigned(all_ns).max(message.arrival_ns);
                let tail_ns = message.done_ns().saturating_sub(had_ns);
                for part in batch {
                    let op = &mut self.ops[part.id.index()];
                    let ns = (all_ns as f64 * op.bytes.max(1) as f64 / message.bytes as f64) as u64;
                    (op.eager_sender, op.start_ns) = (Some(part.from.position), start_ns);
                    (op.total_ns, wire_ns[part.id.index()]) = (Some(ns.saturating_add_signed(tail_ns)), ns);
                    start_ns = start_ns.saturating_add_unsigned(ns);
                }
            }
        }
    }

    fn part(&self, matched: MatchedOp<'_>, times: &[Vec<LaunchTime>]) -> Option<Part> {
        let [from, to] = self.ends(matched.id, times).filter(|[_, to]| to.needs == Needs::Data)?;
        let sent_ns = from.time(times).ready_ns.filter(|_| to.time(times).done_ns.is_some())?;
        matched.difference.is_none().then_some(Part { id: matched.id, from, to, sent_ns })
    }

    fn message(&self, batch: &[Part]) -> Message {
        let op = |part: &Part| self.ops[part.id.index()];
        Message {
            bytes: batch.iter().map(|part| op(part).bytes.max(1)).fold(0, u64::saturating_add),
            sent_ns: batch[0].sent_ns,
            arrival_ns: op(&batch[0]).arrival_ns,
            seen_ns: op(&batch[0]).total_ns.unwrap_or(0),
            is_buffered: batch.iter().all(|part| part.from.needs == Needs::Nothing),
        }
    }
}

/// Takes one sequence's messages, in order.
fn moves(messages: &[Message]) -> Vec<Moved> {
    let mut costs = FxHashMap::<u32, Vec<f64>>::default();
    for message in messages.iter().filter(|message| message.is_seen_whole()) {
        costs.entry(message.class()).or_default().push(message.seen_ns as f64 / message.bytes as f64);
    }
    costs.values_mut().for_each(|costs| costs.sort_by(f64::total_cmp));
    let usual_ns = |it: &Message| costs.get(&it.class()).map(|costs| costs[costs.len() / 2] * it.bytes as f64);
    // By class, how much better it explains the receivers' times that the data waited for them.
    let mut waited = FxHashMap::<u32, f64>::default();
    for (message, moved) in messages.iter().zip(in_order(messages, usual_ns)) {
        let (Moved::Eagerly { start_ns, .. }, Some(usual_ns)) = (moved, usual_ns(message)) else { continue };
        let left_ns = (usual_ns - message.arrival_ns.saturating_sub(start_ns) as f64).max(0.0);
        // A receiver that was nearly in time fits both.
        if left_ns < usual_ns / 2.0 {
            let [eager, waiting] = [left_ns, usual_ns].map(|ns| (ns - message.seen_ns as f64).abs());
            *waited.entry(message.class()).or_default() += eager - waiting;
        }
    }
    let is_eager = |it: &Message| waited.get(&it.class()).is_none_or(|&ns| ns <= 0.0);
    let moves = in_order(messages, |it| usual_ns(it).filter(|_| is_eager(it)));
    let or_unknown =
        |(it, moved): (&Message, _)| if it.is_buffered && usual_ns(it).is_none() { Moved::Unknown } else { moved };
    messages.iter().zip(moves).map(or_unknown).collect()
}

/// As if each buffered message that has a usual time were eager.
fn in_order(messages: &[Message], usual_ns: impl Fn(&Message) -> Option<f64>) -> impl Iterator<Item = Moved> {
    messages.iter().scan(i64::MIN, move |free_ns, message| {
        let Some(usual_ns) = usual_ns(message).filter(|_| message.is_buffered) else { return Some(Moved::FromArrival) };
        let start_ns = message.sent_ns.max(*free_ns);
        let most_ns = message.done_ns().saturating_sub(start_ns).max(0);
        // A receiver that waited for half of it or more has shown its end.
        let wire_ns = (most_ns as u64).min(message.seen_ns.saturating_mul(2).max(usual_ns as u64));
        *free_ns = start_ns.saturating_add_unsigned(wire_ns);
        Some(Moved::Eagerly { start_ns, wire_ns })
    })
}
