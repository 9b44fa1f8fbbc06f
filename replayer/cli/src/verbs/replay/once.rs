//! One run of a trace, from reading it to the report.

use anyhow::bail;
use commtrace_analysis::compare::{Profile, unfit};
use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_analysis::replay::{Report, Setup, Status, skip_reasons};
use commtrace_engine::cluster::Cluster;
use commtrace_engine::{Backend, Ending, Replay, Settings, Watcher};
use commtrace_plan::{Job, Options, Plan, simulate};
use commtrace_report::plain;
use commtrace_report::units::count;
use commtrace_schemas::{Init, Run};
use indicatif::{ProgressBar, ProgressStyle};

use super::trim::trim;
use super::{Args, FIGURE_FEEDS, InitChoice, catch_signals, hardware, timing};
use crate::Exit;
use crate::input::read_job;
use crate::output::{self, Destination, tell, warn};

pub fn run(args: &Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    // For an arm of --versus, the JSON and the feeds are those of the comparison.
    let arm = args.versus.arm.as_ref();
    let json = args.json && arm.is_none();
    let has_feeds = arm.is_none() && args.given.any_of(&FIGURE_FEEDS).is_some();
    let feeds = has_feeds.then(|| args.gate.open(json, args.force)).transpose()?.map(|gate| gate.feeds);
    let destination = arm.or(args.output.as_ref()).map(|path| Destination::new(path, args.force)).transpose()?;
    let trace_to_stdout = destination.as_ref().is_some_and(Destination::is_stdout);
    let feed_to_stdout = feeds.as_ref().is_some_and(|feeds| feeds.take_stdout());
    if trace_to_stdout && (json || feed_to_stdout) {
        bail!("{} and `-o -` both need standard output; give -o a file", if json { "--json" } else { "a feed" });
    }
    let (mut job, assumptions) = load(args)?;
    let mut backend = args.hardware.backend(cluster)?;
    let fell_back = matches!(backend, Backend::Cpu) && args.given.get("backend").is_none();
    if fell_back && args.strict {
        bail!("--strict does not let a replay fall back to the CPU; check the GPUs, or pass --backend cpu");
    }
    let (options, settings) = prepare(args, &mut job, &mut backend, !assumptions.is_empty())?;
    let plan = Plan::new(&job, &options);
    let ops = announce(&job, &plan)?;
    if options.pace.is_some() {
        timing::announce(&job, &plan);
    }
    let (rounds, warm_up) = (settings.rounds, args.timing.warmup);
    let mut replay = watch(backend.name(), ops * u64::from(rounds), |watcher| {
        backend.replay(&job, &plan, &options, settings, watcher)
    })?;

    let mut run = Job::of(&replay.trace);
    let setup = Setup { job: &job, plan: &plan, options: &options, rounds, warm_up };
    let mut report = Report { assumptions, ..Report::new(&setup, &run, replay.ops_completed) };
    // A profiler's window has waits for ops from before it.
    let waits_skipped = if job.run.imported_from.is_some() { 0 } else { report.waits_unmatched };
    run.run = Run {
        ops_skipped: report.ops_skipped + waits_skipped,
        fell_back,
        failure: failure(&replay.ending),
        warm_up_steps: warm_up.try_into().unwrap_or(u32::MAX),
        replay_options: args.given.bearing_on_time(),
        ..replay.trace.run
    };
    replay.trace.run = run.run.clone();
    let profile = (args.strict || has_feeds).then(|| Profile::of(&run, "the replay", None));
    let (status, exit, problem) = judge(args, &replay.ending, &run.run, profile.as_ref());
    let diagnosis = (status == Status::Hung).then(|| check(&run, &CheckOptions::default()));
    report.conclude(status, problem, args.verify, diagnosis.as_ref());
    let findings = diagnosis.map(|diagnosis| format!("\n{}", commtrace_report::findings::text(&run, &diagnosis)));
    let text = commtrace_report::replay::text(&report) + &findings.unwrap_or_default();
    if trace_to_stdout || feed_to_stdout {
        tell(text);
    } else {
        output::report(json, &report, || text)?;
    }
    if let Some(destination) = destination {
        destination.write(|out| replay.trace.write(out))?;
    }
    // The times of a run that went wrong would spoil a series.
    if let Some(feeds) = feeds.filter(|_| status == Status::Completed) {
        feeds.write(profile.as_slice(), None)?;
    }
    Ok(exit)
}

/// The job to replay, and what was assumed in giving it its size.
fn load(args: &Args) -> anyhow::Result<(Job, Vec<String>)> {
    let (trace, assumptions) = args.size.apply(args.input.open()?)?;
    assumptions.iter().for_each(|assumption| tell(format_args!("assumed: {}", plain(assumption))));
    let job = read_job(&trace);
    if job.ranks.iter().all(|history| history.calls.is_empty()) {
        bail!("{} is empty: it holds no ops, so there is nothing to replay", args.input.trace.display());
    }
    Ok((job, assumptions))
}

/// Settles how the job is planned and run, and fits its end and the backend to that.
fn prepare(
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
    let may_hang = !job.finished() || !simulate(&Plan::for_simulation(job, &options)).completed;
    // A graph's kernels are fixed at capture, and those of --verify differ from launch to launch.
    let graphs = args.graphs.as_deref() != Some("off") && !args.verify && !args.serialize_groups;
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
    let settings =
        Settings { rounds, verify: args.verify.then_some(args.seed), time_every_op, hang_timeout: args.hang_timeout };
    Ok((options, settings))
}

/// Runs a replay of `ops` ops under a progress bar.
fn watch(
    backend: &'static str,
    ops: u64,
    replay: impl FnOnce(&Watcher<'_>) -> Result<Replay, commtrace_engine::Error>,
) -> anyhow::Result<Replay> {
    let cancelled = catch_signals();
    let bar = ProgressBar::new(ops).with_message(backend);
    bar.set_style(ProgressStyle::with_template(
        "replaying on {msg} {wide_bar} {human_pos}/{human_len} ops, {elapsed}",
    )?);
    bar.tick();
    let replay = replay(&Watcher {
        on_progress: &|done| bar.set_position(done),
        on_warning: &|text| bar.suspend(|| warn(text)),
        cancelled: &cancelled,
    });
    bar.finish_and_clear();
    Ok(replay?)
}

/// What went wrong that the ranks' own records do not show.
fn failure(ending: &Ending) -> Option<String> {
    match ending {
        Ending::WrongData(wrong) => Some(wrong.to_string()),
        Ending::Failed(error) => Some(error.clone()),
        Ending::Completed | Ending::Hung | Ending::Cancelled => None,
    }
}

fn judge(args: &Args, ending: &Ending, run: &Run, profile: Option<&Profile>) -> (Status, Exit, Option<String>) {
    let flaws = profile.filter(|_| args.strict).map(unfit).unwrap_or_default();
    let failed = |problem: String| (Status::Failed, Exit::Failed, Some(problem));
    match ending {
        Ending::Completed if !flaws.is_empty() => {
            failed(format!("--strict fails a replay that {}", flaws.join(", and ")))
        }
        Ending::Completed if run.ops_skipped > 0 && !args.allow_skips => {
            failed("part of the trace was not replayed; pass --allow-skips if that is acceptable".to_owned())
        }
        Ending::Completed => (Status::Completed, Exit::Fine, None),
        Ending::Hung => (Status::Hung, Exit::JobAtFault, None),
        Ending::WrongData(_) => (Status::WrongData, Exit::JobAtFault, failure(ending)),
        Ending::Failed(_) => (Status::Failed, Exit::Failed, failure(ending)),
        Ending::Cancelled => (Status::Failed, Exit::Status(130), Some("interrupted".to_owned())),
    }
}

/// Warns of what will not run as recorded, and returns how many ops a round has.
fn announce(job: &Job, plan: &Plan) -> anyhow::Result<u64> {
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
