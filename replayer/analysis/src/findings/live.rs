//! What to make of the ranks of a live job that do not answer.

use std::collections::BTreeMap;
use std::time::Duration;

use commtrace_model::Job;
use commtrace_schemas::Rank;

use super::{CheckOptions, Diagnosis, Finding, Kind, Placement, check, words};

/// Blames those of the `silent` ranks that others wait for. They were asked for their last ops, and sent none. Each comes
/// with its host, if it has ever been heard from.
pub fn blame_silent(job: &Job, diagnosis: &mut Diagnosis, silent: &BTreeMap<Rank, Option<String>>) {
    if silent.is_empty() {
        return;
    }
    // Without a timeout, all who are waited for are in one finding.
    let endless = CheckOptions { hang_timeout: Some(Duration::MAX), ..CheckOptions::default() };
    let Some(waiting) = check(job, &endless).findings.into_iter().find(|it| it.kind == Kind::Waiting) else { return };
    let culprits = Vec::from_iter(waiting.culprits.iter().copied().filter(|rank| silent.contains_key(rank)));
    if culprits.is_empty() {
        return;
    }
    let (guess, advice) = match culprits.iter().any(|rank| silent[rank].is_some()) {
        true => (
            "A rank answers wherever its code is, so the process is dead or frozen, or its host is cut off.",
            "Look at that host and its network, and for an out-of-memory kill or a SIGSTOP.",
        ),
        false => (
            "Such a rank has not come to init_process_group, or has left, or cannot reach the others.",
            "Read the log of these ranks, and run `commtrace check` on their hosts' folders.",
        ),
    };
    let message = format!("The job waits for {}, which did not answer. {guess}", words::ranks(&culprits));
    let placement =
        |&rank: &Rank| Placement { rank, host: silent[&rank].clone(), pid: None, gpu: None, gpu_uuid: None };
    let processes = culprits.iter().map(placement).collect();
    let details = waiting.details.into_iter().filter(|line| !line.starts_with("stack")).collect();
    let finding = Finding::new(Kind::UnexplainedHang, culprits, message).proved_if(false);
    // It takes the place of what could only guess at these ranks.
    diagnosis.findings.retain(|it| match it.kind {
        Kind::UnexplainedHang => !it.culprits.iter().all(|rank| silent.contains_key(rank)),
        kind => kind != Kind::Waiting,
    });
    diagnosis.findings.insert(0, Finding { key: waiting.key, details, advice, processes, ..finding });
}
