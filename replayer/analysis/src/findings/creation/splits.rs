//! Splits of a communicator that some of its ranks never join.

use commtrace_model::{Absence, BlockReason, Blocked};
use commtrace_schemas::{Group, PgId, Rank};

use super::has_created;
use crate::findings::case::{Case, Spot};
use crate::findings::waits::{Waits, waiting};
use crate::findings::{Finding, Kind, words};

pub(super) const ADVICE: &str = "Make this call on every rank, members or not, in the same order. Under eager init, \
    use_local_synchronization=True does not let a rank leave it out.";

/// Whether the plan makes this group's communicator by a split, or tries to.
pub(super) fn is_child(case: Case<'_>, pg_id: PgId) -> bool {
    case.plan.splits.keys().any(|&id| case.plan.comm(id).pg_id == pg_id)
}

pub(super) struct Missed<'a> {
    pub blocked: &'a Blocked,
    /// The call of a rank that waits in it, and the group that this asks for.
    call: Spot,
    child: &'a Group,
    parent: PgId,
    /// The ranks that will never come.
    absent: Vec<&'a Absence>,
}

impl<'a> Missed<'a> {
    pub fn find(case: Case<'a>, waits: &Waits<'a>) -> Option<Self> {
        let knotted = &waits.knotted;
        waits.all_blocked.iter().find_map(|blocked| {
            let BlockReason::Connect(comm) = blocked.reason else { return None };
            let split = case.plan.splits.get(&comm)?;
            let parent = case.plan.comm(split.parent).pg_id;
            let call = *waiting(blocked).first()?;
            let child = case.call(call).new_group()?;
            let is_gone = |absence: &&Absence| {
                let is_deadlocked = absence.held_by.iter().any(|reason| knotted.contains(reason));
                let has_left = case.evidence.has_left(absence.rank, parent);
                (has_left || (is_deadlocked && knotted.contains(&blocked.reason)))
                    && split.callers.binary_search(&absence.rank).is_err()
            };
            let absent = Vec::from_iter(blocked.absent.iter().filter(is_gone));
            (!absent.is_empty()).then(|| Self { blocked, call, child: &case.job.groups[&child], parent, absent })
        })
    }

    /// A rank that waits and then those that are absent, if they disagree on which groups there are. They do not if the
    /// absent ones have only left out a group that they are not in.
    pub fn ranks_at_odds(&self, case: Case<'_>) -> Option<Vec<Rank>> {
        let pg_id = self.child.pg_id;
        let knows = |&rank: &Rank| case.job.position(pg_id, rank).is_some() || has_created(case, rank, pg_id);
        let absent = || self.absent.iter().map(|absence| absence.rank);
        let ranks = [self.call.0, absent().find(knows)?].into_iter().chain(absent());
        // Ranks that call split_group ask for different groups by design.
        (self.child.name.is_some() && !self.child.runs_on_host()).then(|| ranks.collect())
    }

    pub fn finding(&self, case: Case<'_>, waits: &Waits<'_>) -> Finding {
        let (callers, call) = (waiting(self.blocked), case.what_and_where(self.call));
        let absent = Vec::from_iter(self.absent.iter().map(|absence| absence.rank));
        let (present, parent) = (words::ranks_at(&callers), case.group_name(self.parent));
        let finding = if self.child.runs_on_host() && self.child.parent.is_some() {
            let message = format!(
                "{} called {call} for a gloo group, without being in it. Under eager init this torch then splits the \
                 communicator of {parent}, which the gloo group's members do not, so {} never joined.",
                words::capital(present),
                words::ranks(&absent),
            );
            let advice = "Pass use_local_synchronization=True for gloo groups, or no device_id to init_process_group.";
            Finding { advice, ..Finding::new(Kind::GroupMismatch, callers.iter().map(|spot| spot.0), message) }
        } else {
            let message = format!(
                "{} did not call {call}, which {present} called. Under eager init that splits the communicator of \
                 {parent}, and ranks outside the new group must join too.",
                words::capital(words::ranks(&absent)),
            );
            Finding { advice: ADVICE, ..Finding::new(Kind::GroupMismatch, absent, message) }
        };
        let elsewhere = waits.holding_any(self.blocked);
        let instead = |absence: &&Absence| {
            let mut calls = waits.holding(absence).flat_map(waiting);
            calls.find(|spot| spot.0 == absence.rank).unwrap_or_else(|| case.end_of(absence.rank))
        };
        let anchors = callers.iter().copied().chain(self.absent.iter().map(instead)).collect();
        case.about(self.call, Finding { details: waits.describe_all(&elsewhere), anchors, ..finding.proved_if(true) })
    }
}
