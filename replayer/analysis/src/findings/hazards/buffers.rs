//! `unordered_groups`: an op touches memory that an op on another group still owns.
//!
//! Ops of one group run in order. Across groups only a wait orders them.

use std::collections::VecDeque;
use std::ops::Range;

use commtrace_plan::{Action, CallId, History, Issue, OpId};
use commtrace_schemas::{OpKind, PgId, Rank};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::findings::case::Case;
use crate::findings::{Finding, Kind};

/// How many of the latest ops in flight each op is compared with.
const WINDOW: usize = 256;

struct Access {
    bytes: Range<u64>,
    writes: bool,
}

struct InFlight {
    call: CallId,
    pg_id: PgId,
    accesses: SmallVec<[Access; 2]>,
    /// Without a wait to come, torch may free the buffers at any time and give the addresses to other tensors.
    will_be_waited: bool,
}

pub(super) fn find(case: Case<'_>, history: &History) -> Vec<Finding> {
    // The callbacks of a future run once its op is complete, so an op with a future may be followed in safety.
    let mut by_future = vec![None; history.calls.len()];
    for wait in history.waits() {
        wait.target.into_iter().for_each(|target| by_future[target.index()] = Some(wait.by_future));
    }
    let (mut in_flight, mut reported, mut findings) = (VecDeque::<InFlight>::new(), FxHashSet::default(), Vec::new());
    for (index, call) in history.calls.iter().enumerate() {
        let id = CallId::new(index);
        match &call.action {
            Action::Wait(wait) => in_flight.retain(|op| Some(op.call) != wait.target),
            Action::HostSync { stream: None, event: None } => in_flight.retain(|op| case.job.runs_on_host(op.pg_id)),
            Action::Issue(issue) => {
                let stays = history.form(issue.ops[0]).is_async && by_future[index] != Some(true);
                if !stays && in_flight.is_empty() {
                    continue;
                }
                let (pg_id, accesses) = (issue.key.pg_id, accesses(history, issue));
                let owner = in_flight.iter().find(|op| op.pg_id != pg_id && clash(&op.accesses, &accesses));
                if let Some(owner) = owner.filter(|_| reported.insert(call.stack)) {
                    findings.push(finding(case, history.rank, owner.call, id));
                }
                in_flight.retain(|op| op.will_be_waited);
                if stays {
                    in_flight.push_back(InFlight {
                        call: id,
                        pg_id,
                        accesses,
                        will_be_waited: by_future[index].is_some(),
                    });
                    in_flight.drain(..in_flight.len().saturating_sub(WINDOW));
                }
            }
            _ => {}
        }
    }
    findings
}

fn accesses(history: &History, issue: &Issue) -> SmallVec<[Access; 2]> {
    let of_op = |id: OpId| {
        let (op, (in_addr, out_addr)) = (history.form(id), history.ops.addresses(id));
        let only_reads = op.kind == OpKind::Barrier || (op.kind == OpKind::Broadcast && op.root == Some(history.rank));
        let access = |address: Option<u64>, bytes: u64, writes| {
            // Of a list of tensors only the first one's address is known, and not its length.
            let (start, length) = (address.filter(|&a| a != 0)?, if op.scattered { bytes.min(1) } else { bytes });
            Some(Access { bytes: start..start.saturating_add(length), writes })
        };
        [access(in_addr, op.in_bytes(), false), access(out_addr.or(in_addr), op.out_bytes(), !only_reads)]
    };
    let mut accesses = SmallVec::new();
    issue.ops.iter().for_each(|&id| of_op(id).into_iter().flatten().for_each(|access| accesses.push(access)));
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
