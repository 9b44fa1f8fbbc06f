//! Deadlocks that the run was spared: by a transport that buffered a send, or by being on gloo and not on NCCL.

use commtrace_model::{Options, Plan, release};
use commtrace_schemas::Init;

use crate::findings::case::{Case, spot};
use crate::findings::waits::Waits;
use crate::findings::{Explained, Finding, Kind, creation, deadlock, imported, lazy_init};

/// The first torch whose NCCL groups are eager by default.
const EAGER_SINCE: [u32; 2] = [2, 15];

pub(super) fn find(case: Case<'_>) -> Vec<Finding> {
    if imported::is_imported(case) {
        return Vec::new();
    }
    let findings = deadlocks(case, "This passed here, but nothing guarantees that it does: a larger message can hang.");
    let has_messages = case.plan.matched_ops.sequences.iter().any(|it| it.message.is_some());
    if !findings.is_empty() || !super::is_trial(case) || !(has_messages || case.job.groups.len() > 1) {
        return findings;
    }
    let torch = case.job.ranks.iter().find_map(|history| release(&history.process, "torch"));
    let init = if torch.is_some_and(|version| version >= EAGER_SINCE) { Init::Eager } else { Init::Lazy };
    let plan = Plan::for_simulation_of(
        case.job,
        &Options { init: Some(init), ..Options::default() },
        case.plan.selection.clone(),
    );
    let case = Case { plan: &plan, memo: &Default::default(), ..case };
    let mut findings = deadlocks(case, &format!("This passed on gloo, and would hang on NCCL with {init} init."));
    findings.extend(crossed_tags(case));
    findings
}

fn deadlocks(case: Case<'_>, verdict: &str) -> Vec<Finding> {
    let (waits, mut explained) = (Waits::new(case, &case.unaided().all_blocked), Explained::default());
    let mut findings = Vec::from_iter(creation::in_splits(case, &waits, &mut explained));
    findings.extend(lazy_init::find(case, &waits, &mut explained));
    let cycles = deadlock::cycles(case, &waits, &explained).into_iter();
    findings.extend(cycles.filter(|finding| matches!(finding.kind, Kind::P2pCycle | Kind::GroupOrder)));
    findings.iter_mut().for_each(|finding| finding.message = format!("{verdict} {}", finding.message));
    findings
}

/// The first message that gloo matched by its tag, and that NCCL would hand to another receive.
fn crossed_tags(case: Case<'_>) -> Option<Finding> {
    let messages = case.plan.matched_ops.iter().filter(|matched| matched.message.is_some());
    let mut ends = messages.filter_map(|matched| matched.participant(0).zip(matched.participant(1)));
    let (send, recv) = ends.find(|&(send, recv)| case.shape(send).tag != case.shape(recv).tag)?;
    let message = format!(
        "This passed on gloo, which matches messages by tag. NCCL goes by their order alone, and would pair rank {}'s \
         {} with rank {}'s {}.",
        send.rank,
        case.what_and_where(spot(send)),
        recv.rank,
        case.what_and_where(spot(recv)),
    );
    let finding = case.about(spot(recv), Finding::new(Kind::P2pCycle, [send.rank, recv.rank], message));
    let advice = "Receive the messages in the order in which they are sent.";
    Some(Finding { advice, anchors: vec![spot(send), spot(recv)], ..finding })
}
