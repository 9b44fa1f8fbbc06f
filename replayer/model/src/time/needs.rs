//! What each rank of an op waits for. A sender or a root may be done before the others come, as the trace shows.

use commtrace_schemas::OpKind;
use rustc_hash::FxHashMap;

use super::launch_times::LaunchTime;
use super::transfers::{Member, Recorded, Structure};
use crate::{MatchedOpId, Plan};

/// An all-to-all may be over on a rank that has nothing to do with the last. Within this, that is the clocks' error.
const CLOCK_ERROR_NS: i64 = 200_000;
/// A host that is preempted within a call can seem this late.
const MOST_CLOCK_ERROR_NS: i64 = 3_000_000;

/// What a launch needs of one of its matched ops before its tail begins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Needs {
    Nothing,
    /// That the root is ready.
    Root,
    /// That all ranks are.
    Arrival,
    /// That the data has moved.
    Data,
}

/// What the rank at a position needs, if it can be done before the last rank comes.
pub(super) fn least_need(op: &Recorded, position: u32) -> Option<Needs> {
    match (op.kind, op.root == Some(position)) {
        (OpKind::Send, _) => (position == 0).then_some(Needs::Nothing),
        (OpKind::Broadcast | OpKind::Scatter, true) | (OpKind::Reduce | OpKind::Gather, false) => Some(Needs::Nothing),
        (OpKind::Broadcast | OpKind::Scatter, false) => op.root.map(|_| Needs::Root),
        _ => None,
    }
}

impl Structure {
    /// The sender and the receiver, if data goes from one device to one other.
    pub fn ends(&self, id: MatchedOpId, times: &[Vec<LaunchTime>]) -> Option<[Member; 2]> {
        let (op, &[a, b]) = (&self.ops[id.index()], &self.members[self.range(id)]) else { return None };
        let sends = |it: Member| least_need(op, it.position) == Some(Needs::Nothing) && !it.time(times).is_on_host;
        [[a, b], [b, a]].into_iter().find(|&[from, _]| sends(from) && !op.is_in_graph)
    }

    /// Whether its sender was done long before its receiver had the data.
    fn was_left_in_buffer(&self, plan: &Plan, id: MatchedOpId, times: &[Vec<LaunchTime>]) -> bool {
        let took = |it: Member| {
            let done_ns = it.time(times).done_ns.filter(|_| !it.is_in_batch(plan))?;
            Some(done_ns.saturating_sub(self.ops[id.index()].arrival_ns))
        };
        let ends = self.ends(id, times).map(|ends| ends.map(took));
        matches!(ends, Some([Some(sent), Some(received)]) if received / 2 > sent.max(CLOCK_ERROR_NS))
    }

    /// A rank that was last shows little of whether it would have waited, and nor does a send in a batch. It does as
    /// it did in larger ops.
    pub fn settle_needs(&mut self, plan: &Plan, times: &[Vec<LaunchTime>]) {
        for sequence in &plan.matched_ops.sequences {
            let mut early_bytes = FxHashMap::<(OpKind, u32), u64>::default();
            for is_first_pass in [true, false] {
                let mut last_arrival_ns = i64::MIN;
                for matched in plan.matched_ops.of(sequence) {
                    let (op, range) = (self.ops[matched.id.index()], self.range(matched.id));
                    let meets = matched.is_full() && matched.difference.is_none();
                    let is_left = self.was_left_in_buffer(plan, matched.id, times);
                    for member in &mut self.members[range] {
                        let LaunchTime { ready_ns, done_ns, has_ended, is_on_host, .. } = member.time(times);
                        let lead_ns = done_ns.map_or(0, |done_ns| op.arrival_ns.saturating_sub(done_ns));
                        // One that stood for long and ended just before the last came was waiting for it, by another
                        // clock.
                        let own_ns = done_ns.zip(ready_ns).map_or(0, |(done, ready)| done.saturating_sub(ready));
                        let is_early = lead_ns > (own_ns / 4).clamp(0, MOST_CLOCK_ERROR_NS);
                        // Once the message before is being received, the buffer has room for this one.
                        let has_room = || !is_on_host && member.is_in_batch(plan) && ready_ns >= Some(last_arrival_ns);
                        match least_need(&op, member.position).filter(|_| !op.is_in_graph) {
                            _ if !meets => member.needs = if has_ended { Needs::Nothing } else { Needs::Data },
                            Some(needs) if is_early || is_left && needs == Needs::Nothing => {
                                self.ops[matched.id.index()].is_buffered |= is_early;
                                let most = early_bytes.entry((op.kind, member.position)).or_default();
                                (member.needs, *most) = (needs, op.bytes.max(*most));
                            }
                            Some(needs) if !is_first_pass && (ready_ns == Some(op.arrival_ns) || has_room()) => {
                                let is_small = early_bytes.get(&(op.kind, member.position)) >= Some(&op.bytes);
                                member.needs = if is_small { needs } else { Needs::Data };
                            }
                            None if op.kind == OpKind::AllToAll && is_early && lead_ns > CLOCK_ERROR_NS => {
                                member.needs = Needs::Nothing
                            }
                            _ => {}
                        }
                    }
                    last_arrival_ns = op.arrival_ns;
                }
                if early_bytes.is_empty() {
                    break;
                }
            }
        }
    }
}
