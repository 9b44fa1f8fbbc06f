//! Where the replay of an unfinished job ends.

use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_plan::{Job, Options, StepRange};
use commtrace_report::units::count;
use commtrace_schemas::{End, EndState};

use crate::output::warn;

/// Drops the ragged end of a job that did not finish, unless that end is a hang to reproduce.
pub fn trim(job: &mut Job, options: &Options, steps: StepRange) {
    let finish = |job: &mut Job| job.ranks.iter_mut().for_each(|history| history.end = End::new(EndState::Finished));
    if job.finished() && !job.ranks.iter().any(|history| history.end.is_end_of_range()) {
        return;
    } else if steps.end.is_some_and(|end| job.ranks.iter().all(|it| it.numbered_steps() >= end)) {
        return finish(job);
    }
    let (why, dropped) = if check(job, &CheckOptions::default()).is_interrupted() {
        ("the job was cut short", job.cut_to_last_whole_point())
    } else if let Some(dropped) = job.cut_past_mended_hang(options) {
        ("with these options the job gets past the point at which its trace ends", dropped)
    } else {
        return;
    };
    warn(format_args!("{why}, so it is replayed up to its last whole point, without {}", count(dropped, "op")));
    finish(job);
}
