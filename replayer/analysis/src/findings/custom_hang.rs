//! Who is to blame when all ranks came to a custom op and it did not complete.
//!
//! Of NCCL's ops the trace shows only who never got out. A custom op runs in the job's own code, and may move only
//! while its ranks attend to it, so what each rank did about it says more.

use commtrace_model::{Call, Participant, Return, Witness, custom};
use commtrace_schemas::{Frame, Site};
use rustc_hash::FxHashMap;

use super::case::{Case, Spot, spot};
use super::stalls::saved_frames;
use super::{Finding, Kind, Severity, words};

const ADVICE: &str = "The op is a library's own, so look in its code: for a signal that is never set, a buffer that \
                      is reused too early, or a share of no elements. Compare the ranks' stacks.";

/// `stuck` has the calls that never completed one op. There is no finding unless that is a custom op.
pub(super) fn explain(case: Case<'_>, stuck: &[Spot]) -> Option<Finding> {
    case.first_op(stuck[0]).filter(|op| custom::is_custom(op))?;
    let matched = case.matched_ops(stuck[0]).next()?;
    let participants = matched.participants();
    let unfinished =
        Vec::from_iter(participants.filter(|participant| !case.evidence.completed(participant.rank, participant.call)));
    let is_everyone = unfinished.len() == matched.size();
    let blame = |kind, culprits: &[Spot], fact: &str| {
        let (who, what) = (words::capital(words::ranks_at(culprits)), case.what_and_where(culprits[0]));
        let message = format!("{who} never finished custom op {what}, to which all ranks came. {fact}");
        let finding =
            Finding { severity: Severity::Error, ..Finding::new(kind, culprits.iter().map(|it| it.0), message) };
        let advice = if kind == Kind::NeverWaited { finding.advice } else { ADVICE };
        let mut finding = case.about(culprits[0], Finding { advice, ..finding });
        let others = unfinished
            .iter()
            .map(|&participant| spot(participant))
            .find(|it| stuck.contains(it) && !culprits.contains(it));
        for spot in [culprits[0]].into_iter().chain(others).filter(|spot| stuck.contains(spot)) {
            let (title, frames) = (format!("rank {}'s stack", spot.0), standing(case, spot));
            finding.details.extend(words::stack(&title, &frames));
        }
        finding
    };
    // Where all that are left did the same, it sets none of them apart.
    let some = |test: fn(Case<'_>, Participant) -> bool| {
        let found = Vec::from_iter(
            unfinished.iter().filter(|&&participant| test(case, participant)).map(|&participant| spot(participant)),
        );
        (1..unfinished.len()).contains(&found.len()).then_some(found)
    };
    Some(if let Some(failed) = some(went_on_after_failing) {
        blame(
            Kind::UnexplainedHang,
            &failed,
            "There it raised an exception, which the job caught, and the others wait.",
        )
    } else if let Some(absent) = some(left_unwaited) {
        blame(Kind::NeverWaited, &absent, "There it was launched and never waited for, and the others wait in it.")
    } else if let Some(strays) = strays(case, stuck).filter(|_| is_everyone) {
        let places = strays.iter().filter_map(|&spot| Site::of(standing(case, spot))).next()?;
        blame(Kind::UnexplainedHang, &strays, &format!("Most wait together at one line, and not at {places}."))
    } else if is_everyone {
        blame(Kind::UnexplainedHang, stuck, "The trace does not set any of them apart.")
    } else {
        blame(Kind::UnexplainedHang, stuck, "That is where the job stuck first.")
    })
}

/// Whether the op or a wait for it failed on a rank that lived on. One that died of it has a finding of its own.
fn went_on_after_failing(case: Case<'_>, participant: Participant) -> bool {
    let history = case.job.rank(participant.rank);
    let is_about_op = |call: Call<'_>| {
        call.id == participant.call || (call.wait().is_some() && call.target_id() == Some(participant.call))
    };
    let mut calls = history.calls.range(participant.call.index()..usize::MAX);
    history.end.exception.is_none() && calls.any(|call| call.returned() == Return::Failed && is_about_op(call))
}

fn left_unwaited(case: Case<'_>, participant: Participant) -> bool {
    let call = case.call(spot(participant));
    case.shape(participant).is_async && call.returned() == Return::Returned && !call.is_waited_for()
}

/// Where the thread that issued an op stood still.
fn standing<'a>(case: Case<'a>, spot: Spot) -> Vec<&'a Frame> {
    case.first_op(spot).map_or_else(Vec::new, |op| saved_frames(case.job.rank(spot.0), op.thread))
}

/// The ranks that stand at another line than most do, if the op runs on the host: a GPU's host is far ahead of it.
fn strays(case: Case<'_>, stuck: &[Spot]) -> Option<Vec<Spot>> {
    case.key(stuck[0]).filter(|key| case.job.runs_on_host(key.pg_id))?;
    let mut all_agreeing = FxHashMap::<_, Vec<Spot>>::default();
    for &spot in stuck {
        all_agreeing.entry(Site::of(standing(case, spot))?).or_default().push(spot);
    }
    let most =
        all_agreeing.into_values().find(|agreeing| 2 * agreeing.len() > stuck.len() && agreeing.len() < stuck.len())?;
    Some(stuck.iter().copied().filter(|spot| most.binary_search(spot).is_err()).collect())
}
