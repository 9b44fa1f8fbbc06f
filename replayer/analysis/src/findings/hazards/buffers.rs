//! `unordered_groups`: an op touches memory that an op on another group still owns.
//!
//! Ops of one group run in order. Across groups only a wait orders them.

use std::ops::Range;

use commtrace_model::{Action, Addresses, Call, CallId, History, Issue};
use commtrace_schemas::{OpKind, PgId, Rank, StackId};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::findings::case::{Case, Spot};
use crate::findings::{Finding, Kind};

/// How many of the latest ops in flight each op is compared with.
const WINDOW: usize = 256;

struct Access {
    bytes: Range<u64>,
    writes: bool,
}

struct InFlight {
    call: CallId,
    is_waited_for: bool,
    pg_id: PgId,
    /// Read once another group's op comes.
    accesses: Option<SmallVec<[Access; 2]>>,
}

pub(super) fn find(case: Case<'_>, history: &History) -> Vec<Finding> {
    let mut scan = Scan { case, history, in_flight: Vec::new(), reported: FxHashSet::default(), findings: Vec::new() };
    let mut groups = history.ops.shapes().map(|op| op.key.pg_id);
    if groups.next().is_none_or(|first| groups.all(|other| other == first)) {
        return scan.findings;
    }
    // A segment that begins and ends with nothing in flight shows nothing new the next time: with any addresses if it
    // looked at none, and else with the same ones.
    let (mut is_harmless, mut seen) = (vec![false; history.calls.blocks().count()], FxHashSet::default());
    for segment in history.calls.segments() {
        let (is_idle, block) = (scan.in_flight.is_empty(), segment.block_id());
        if is_idle && is_harmless[block] {
            continue;
        }
        let looks = is_idle.then(|| (block, segment.hash_addresses()));
        if looks.is_none_or(|looks| !seen.contains(&looks)) {
            let has_compared = segment.calls().fold(false, |has_compared, call| scan.add(call) | has_compared);
            if scan.in_flight.is_empty() {
                is_harmless[block] |= is_idle && !has_compared;
                seen.extend(looks);
            }
        }
    }
    scan.findings
}

/// Whether another op that nothing orders with this one used its memory. gloo does not even order those of one group.
pub(in crate::findings) fn shares_buffer(case: Case<'_>, (rank, id): Spot) -> bool {
    let history = case.job.rank(rank);
    let (own, near) = (history.call(id), id.index().saturating_sub(WINDOW)..id.index() + WINDOW);
    let overlaps = |earlier: Call<'_>, later: Call<'_>| {
        let mut between = history.calls.range(earlier.id.index()..later.id.index());
        earlier.issue().is_some_and(|it| it.is_async)
            && !earlier.has_future()
            && !between.any(|call| call.wait().is_some() && call.target_id() == Some(earlier.id))
    };
    let ours = accesses(history, own);
    history.calls.range(near).any(|other| {
        let is_ordered = other.pg_id() == own.pg_id() && !case.job.is_on_host(own);
        other.id != id
            && !is_ordered
            && clash(&accesses(history, other), &ours)
            && if other.id < id { overlaps(other, own) } else { overlaps(own, other) }
    })
}

struct Scan<'a> {
    case: Case<'a>,
    history: &'a History,
    in_flight: Vec<InFlight>,
    reported: FxHashSet<Option<StackId>>,
    findings: Vec<Finding>,
}

impl<'a> Scan<'a> {
    /// Returns whether the call's addresses had to be looked at.
    #[inline]
    fn add(&mut self, call: Call<'a>) -> bool {
        match call.action() {
            Action::Wait(_) => self.in_flight.retain(|op| Some(op.call) != call.target_id()),
            Action::HostSync { stream: None, has_event: false } => {
                self.in_flight.retain(|op| self.case.job.runs_on_host(op.pg_id))
            }
            Action::Issue(issue) => {
                let has_rivals = self.in_flight.iter().any(|op| op.pg_id != issue.pg_id);
                let accesses = has_rivals.then(|| self.compare(call, issue));
                // Without a wait to come, torch may free the buffers at any time and give the addresses to other tensors.
                self.in_flight.pop_if(|op| !op.is_waited_for);
                // The callbacks of a future run once its op is complete, so an op with a future may be followed in
                // safety.
                if issue.is_async && !call.has_future() {
                    self.in_flight.drain(..(self.in_flight.len() + 1).saturating_sub(WINDOW));
                    self.in_flight.push(InFlight {
                        call: call.id,
                        is_waited_for: call.is_waited_for(),
                        pg_id: issue.pg_id,
                        accesses,
                    });
                }
                return has_rivals;
            }
            _ => {}
        }
        false
    }

    /// Returns the call's accesses.
    fn compare(&mut self, call: Call<'a>, issue: &Issue) -> SmallVec<[Access; 2]> {
        let (history, ours) = (self.history, accesses(self.history, call));
        let mut rivals = self.in_flight.iter_mut().filter(|op| op.pg_id != issue.pg_id);
        let owner = rivals.find_map(|op| {
            clash(op.accesses.get_or_insert_with(|| accesses(history, history.call(op.call))), &ours).then_some(op.call)
        });
        if let Some(owner) = owner.filter(|_| self.reported.insert(call.stack())) {
            self.findings.push(finding(self.case, history.rank, owner, call.id));
        }
        ours
    }
}

fn accesses(history: &History, call: Call<'_>) -> SmallVec<[Access; 2]> {
    let mut accesses = SmallVec::new();
    for (member, &id) in call.issue().into_iter().flat_map(|issue| issue.ops.iter().enumerate()) {
        let (op, Addresses { input, output }, [in_bytes, out_bytes]) =
            (history.shape(id), call.addresses(member), history.ops.bytes(id));
        let only_reads = op.kind == OpKind::Barrier || (op.kind == OpKind::Broadcast && op.root == Some(history.rank));
        for (address, bytes, writes) in [(input, in_bytes, false), (output.or(input), out_bytes, !only_reads)] {
            // Of a list of tensors only the first one's address is known, and not its length.
            let length = if op.scattered { bytes.min(1) } else { bytes };
            if let Some(start) = address.filter(|&address| address != 0) {
                accesses.push(Access { bytes: start..start.saturating_add(length), writes });
            }
        }
    }
    accesses
}

fn clash(ours: &[Access], theirs: &[Access]) -> bool {
    let overlap = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start) < a.end.min(b.end);
    ours.iter().any(|a| theirs.iter().any(|b| (a.writes || b.writes) && overlap(&a.bytes, &b.bytes)))
}

fn finding(case: Case<'_>, rank: Rank, owner: CallId, intruder: CallId) -> Finding {
    let message = format!(
        "On rank {rank}, {} uses a buffer that {} still owns: nothing has waited for that op, and the two can run in \
         either order.",
        case.what_and_where((rank, intruder)),
        case.what_and_where((rank, owner)),
    );
    case.about((rank, intruder), Finding::new(Kind::UnorderedGroups, [rank], message))
}
