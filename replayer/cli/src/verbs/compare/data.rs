//! `commtrace compare --data`.

use anyhow::ensure;
use commtrace_analysis::compare::data::compare_data;
use commtrace_model::{Job, StepRange};

use crate::input::{TraceArgs, read_job};
use crate::output::progress::during;
use crate::{Exit, output};

pub fn run(runs: [TraceArgs; 2], steps: StepRange, json: bool) -> anyhow::Result<Exit> {
    let [base, new] = [read(&runs[0])?, read(&runs[1])?];
    let [ranks, new_ranks] = [&base, &new].map(|job| job.ranks.len());
    ensure!(ranks == new_ranks, "the runs have {ranks} and {new_ranks} ranks, and values are compared rank by rank");
    let comparison = during("comparing", None, || compare_data(&base, &new, steps));
    ensure!(
        comparison.compared_ops > 0 || comparison.first_difference.is_some(),
        "no op has values in both runs; record the same steps of the same job"
    );
    output::report(json, &comparison, || commtrace_report::compare::data_text(&comparison))?;
    Ok(if comparison.first_difference.is_some() { Exit::JobAtFault } else { Exit::Fine })
}

fn read(run: &TraceArgs) -> anyhow::Result<Job> {
    let job = read_job(&run.open_stored()?);
    ensure!(job.has_values(), "{} has no values; record it with `commtrace record --data`", run.trace.display());
    Ok(job)
}
