//! What the verbs do with a trace, short of printing, and of moving data.

use std::io;

use commtrace_analysis::compare::{self, Profile};
use commtrace_analysis::findings::CheckOptions;
use commtrace_analysis::minimize::minimize;
use commtrace_analysis::summary::{caveats, summarize};
use commtrace_analysis::tails::{Checked, check_whole, excerpt};
use commtrace_formats::{execution_trace, perfetto, pytorch};
use commtrace_model::{Options, Pace, Plan, StepRange, simulate};
use commtrace_report::{self as report, dashboard};
use commtrace_schemas::{Trace, jsonl, limits};

/// A larger world has no other code, and takes long.
const MOST_RANKS: u32 = 16;

/// Returns whether the trace was small enough.
pub fn run(stored: &Trace) -> bool {
    if stored.run.world_size > MOST_RANKS {
        return false;
    }
    store_again(stored);
    if limits::take_census(stored).is_err() {
        return false;
    }
    let options = CheckOptions::default();
    let Checked { job, diagnosis, .. } = check_whole(stored, &options);
    report::findings::text(&job, &diagnosis);
    minimize(&job, &options);
    drop(excerpt(stored, 2, 1));

    caveats(&job);
    let summary = summarize(&job, 1, StepRange::default(), true);
    report::summary::text(&summary);
    report::time::by_step(&summary);
    let (profile, thresholds) = ([Profile::of(&job, "run", None)], compare::Options::default());
    report::compare::text(&compare::compare(&profile, &profile, &thresholds));
    let settings = dashboard::Settings { compare: thresholds, bandwidth_threshold: 0.1, steps: None };
    dashboard::Run::of(&job, &diagnosis, ["run"; 2], 1, &settings);
    perfetto::write(&job, &mut io::sink()).unwrap();

    let mut job = job;
    let pace = Some(Pace { scales: vec![1.0; job.ranks.len()], max_gap_ns: None, without_timing_cost: true });
    Plan::new(&job, &Options { pace, graphs: true, ..Options::default() });
    let export = execution_trace::Export::new(&job);
    job.ranks.iter().for_each(|history| _ = export.write_rank(history, &mut io::sink()).unwrap());
    job.cut_to_last_whole_point();
    simulate(&Plan::for_simulation(&job, &Options::default()));
    pytorch::write(&job, io::sink()).unwrap();
    true
}

/// Whatever was read is written and read again as the same records.
fn store_again(trace: &Trace) {
    let mut bytes = Vec::new();
    trace.write(&mut bytes).unwrap();
    let again = Trace::from_bytes(bytes).unwrap();
    assert_eq!((&again.run, &again.groups), (&trace.run, &trace.groups));
    trace.ranks().for_each(|rank| assert_eq!(again.read_rank(rank), trace.read_rank(rank)));
    jsonl::write(trace, io::sink()).unwrap();
}
