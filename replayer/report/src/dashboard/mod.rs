//! One HTML file for any number of runs, which needs nothing else.
//!
//! Rust works out all that is judged or measured, and `page/` only draws it. `run` makes what the page shows of one
//! run, `history` the list of all, and `pairs` their comparisons. Each keeps to its share of the page's size.

mod history;
mod html;
mod pack;
mod pairs;
mod run;

use commtrace_analysis::compare::{Options, Profile};
use commtrace_analysis::findings::Diagnosis;
use commtrace_analysis::time::Measures;
use commtrace_analysis::why;
use commtrace_model::{Job, StepRange};

/// What all runs' details may take together, and what their list and comparisons may.
const DETAIL_BYTES: usize = 7_500_000;
const INDEX_BYTES: usize = 1_500_000;

#[derive(Clone, Copy)]
pub struct Settings {
    /// How a change in step time is judged.
    pub compare: Options,
    /// By how much a group's bus bandwidth may fall, as a share, before its chart marks that.
    pub bandwidth_threshold: f64,
    /// The steps to measure, with which each timeline begins.
    pub steps: Option<StepRange>,
}

/// All that is kept of a trace, so that only one at a time has to be in memory.
pub struct Run {
    path: String,
    profile: Profile,
    /// The kind of its first error.
    error: Option<&'static str>,
    warnings: usize,
    detail: String,
}

impl Run {
    /// `name` is what the page calls it, and `among` how many runs the page has.
    pub fn of(job: &Job, diagnosis: &Diagnosis, [path, name]: [&str; 2], among: usize, settings: &Settings) -> Self {
        let measures = Measures::new(job);
        let why = why::briefly(&measures, settings.steps);
        let profile = Profile::of_checked(&measures, diagnosis, why.as_ref(), name, settings.steps);
        let error = diagnosis.findings.iter().find(|finding| finding.is_error()).map(|finding| finding.kind.name());
        Self {
            path: path.to_owned(),
            error: error.or(profile.health.fault.as_ref().map(|_| "failed")),
            warnings: diagnosis.findings.iter().filter(|finding| !finding.is_error()).count(),
            detail: run::detail(
                &measures,
                diagnosis,
                &profile,
                why.as_ref(),
                settings.steps.unwrap_or_default(),
                DETAIL_BYTES / among,
            ),
            profile,
        }
    }
}

/// Runs stand in the order in which they started, or in the given one unless all say when that was.
pub fn page(mut runs: Vec<Run>, settings: &Settings) -> String {
    if runs.iter().all(|run| run.profile.started_ns.is_some()) {
        runs.sort_by_key(|run| run.profile.started_ns);
    }
    html::document(&history::index(&runs, settings, INDEX_BYTES), runs.iter().map(|run| run.detail.as_str()))
}
