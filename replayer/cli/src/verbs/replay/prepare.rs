//! What comes before a run: the job, how it is planned, and what the user should know of that.

use anyhow::bail;
use commtrace_analysis::replay::skip_reasons;
use commtrace_engine::{Backend, Settings};
use commtrace_plan::{Job, Options, Plan, simulate};
use commtrace_report::plain;
use commtrace_report::units::count;
use commtrace_schemas::Init;

use super::trim::trim;
use super::{Args, InitChoice, hardware};
use crate::input::read_job;
use crate::output::{tell, warn};

/// The job to replay, and what was assumed in giving it its size.
pub fn load(args: &Args) -> anyhow::Result<(Job, Vec<String>)> {
    let (trace, assumptions) = args.size.apply(args.input.open()?)?;
    assumptions.iter().for_each(|assumption| tell(format_args!("assumed: {}", plain(assumption))));
    let job = read_job(&trace);
    if job.ranks.iter().all(|history| history.calls.is_empty()) {
        bail!("{} is empty: it holds no ops, so there is nothing to replay", args.input.trace.display());
    }
    Ok((job, assumptions))
}

/// Settles how the job is planned and run, and fits its end and the backend to that.
pub fn prepare(
    args: &Args,
    job: &mut Job,
    backend: &mut Backend<'_>,
    is_resized: bool,
) -> anyhow::Result<(Options, Settings)> {
    let init = args.init.map(|init| if matches!(init, InitChoice::Lazy) { Init::Lazy } else { Init::Eager });
    let options = Options {
        init,
        serialize_groups: args.serialize_groups,
        refuses: Some(backend.refuses()),
        ..Options::default()
    };
    trim(job, &options, args.timing.steps());
    let options = Options { steps: args.timing.steps(), ..options };
    let (is_soak, verifies) = (args.soak.is_asked(), args.verify || args.soak.is_asked());
    if is_soak && !job.finished() {
        bail!(
            "a soak repeats a job that finished, and this one did not; choose whole steps before its end with --steps, \
             or replay it once without a soak"
        );
    }
    let may_hang = !job.finished() || !simulate(&Plan::for_simulation(job, &options)).completed;
    // A graph's kernels are fixed at capture, and those of --verify differ from launch to launch.
    let graphs = args.graphs.as_deref() != Some("off") && !verifies && !args.serialize_groups;
    let case = hardware::Case {
        may_hang,
        changes_init: init.is_some(),
        is_resized,
        has_graphs: graphs && job.ranks.iter().any(|history| !history.graph_runs.is_empty()),
        asks_for_graphs: args.graphs.is_some(),
    };
    args.hardware.choose_sharing(backend, job, case)?;
    let options = Options { pace: args.timing.pace(job)?, graphs: graphs && backend.has_graphs(), ..options };
    // A rank that stops short never gets to a second round.
    let rounds = if job.finished() { args.repeat } else { 1 };
    if rounds < args.repeat {
        warn("the job did not finish, so it is replayed once");
    }
    args.timing.check_steps(job, rounds)?;
    // Where a hang is to be expected, it matters which op was the last to complete.
    let time_every_op = args.time_every_op || may_hang;
    let rounds = if is_soak { args.soak.rounds() } else { rounds };
    let verify = verifies.then_some(args.seed.unwrap_or(0));
    Ok((options, Settings { rounds, verify, time_every_op, hang_timeout: args.hang_timeout }))
}

/// Warns of what will not run as recorded, and returns how many ops a round has.
pub fn announce(job: &Job, plan: &Plan) -> anyhow::Result<u64> {
    skip_reasons(job, plan).iter().for_each(warn);
    let launches = plan.programs.iter().flat_map(|program| &program.launches);
    let ops: usize = launches.map(|launch| launch.parts.len()).sum();
    if ops == 0 && job.finished() {
        bail!("the trace holds no ops that can be replayed");
    }
    let disputed = plan.meetings.iter().filter(|meeting| meeting.difference.is_some()).count();
    if disputed > 0 {
        warn(format_args!("the ranks disagree on {}, which each will run as it did in the job", count(disputed, "op")));
    }
    Ok(ops as u64)
}
