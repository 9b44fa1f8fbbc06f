//! Where the replay of an unfinished job ends.

use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_model::{Job, Options, StepRange};
use commtrace_schemas::{End, EndState};

/// What was cut off a job's end.
#[derive(Debug, PartialEq)]
pub struct Trimmed {
    pub reason: &'static str,
    pub ops: usize,
}

/// Drops the ragged end of a job that did not finish, unless that end is a hang to reproduce. `changes` are the options
/// under which it will run, if it does not run as recorded.
pub fn trim(job: &mut Job, steps: StepRange, changes: Option<&Options>) -> Option<Trimmed> {
    if job.finished() && !job.ranks.iter().any(|history| history.end.is_end_of_range()) {
        return None;
    }
    let trimmed = if steps.end.is_some_and(|end| job.ranks.iter().all(|it| it.numbered_steps() >= end)) {
        None
    } else if check(job, &CheckOptions::default()).is_interrupted() {
        Some(Trimmed { reason: "the job was cut short", ops: job.cut_to_last_whole_point() })
    } else {
        let reason = "with these options the job gets past the point at which its trace ends";
        Some(Trimmed { reason, ops: job.cut_past_mended_hang(changes?)? })
    };
    job.ranks.iter_mut().for_each(|history| history.data_mut().end = End::new(EndState::Finished));
    trimmed
}
