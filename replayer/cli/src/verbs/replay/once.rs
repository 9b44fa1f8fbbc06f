//! One run of a trace, from reading it to the report.

use std::path::Path;

use anyhow::bail;
use commtrace_analysis::compare::{Profile, unfit};
use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_analysis::replay::{Report, Setup, Status};
use commtrace_engine::cluster::Cluster;
use commtrace_engine::{Backend, Ending};
use commtrace_plan::{Job, Plan};
use commtrace_schemas::Run;

use super::prepare::{announce, load, prepare};
use super::soak::{self, Evidence};
use super::watch::watch;
use super::{Args, FIGURE_FEEDS, timing};
use crate::Exit;
use crate::output::next::Next;
use crate::output::{self, Destination, tell};

pub fn run(args: &Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    // For an arm of --versus, the JSON and the feeds are those of the comparison.
    let arm = args.versus.arm.as_ref();
    let json = args.json && arm.is_none();
    let has_feeds = arm.is_none() && args.given.any_of(&FIGURE_FEEDS).is_some();
    let feeds = has_feeds.then(|| args.gate.open(json, args.force)).transpose()?.map(|gate| gate.feeds);
    let saved_as = arm.or(args.output.as_ref());
    let mut destination = saved_as.map(|path| Destination::new(path, args.force)?.for_binary()).transpose()?;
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
    args.hardware.check_custom_ops(&job, &plan)?;
    if args.soak.is_asked() {
        soak::refuse_if_doomed(args, &job, &plan, &options, &backend)?;
    }
    if options.pace.is_some() {
        timing::announce(&job, &plan);
    }
    let soak = args.soak.settle(args.seed);
    let unnamed = soak.filter(|_| destination.is_none());
    let evidence = unnamed.map(|soak| Evidence::new(soak.seed, args.force)).transpose()?;
    let (mut replay, meter) = watch(backend.name(), ops, settings.rounds, soak, |watcher, soaking| {
        backend.replay(&job, &plan, &options, settings, watcher, soaking)
    })?;

    let (rounds, warm_up) = (replay.soaked.as_ref().map_or(settings.rounds, |it| it.rounds), args.timing.warmup);
    let mut run = Job::of(&replay.trace);
    let setup = Setup { job: &job, plan: &plan, options: &options, rounds, warm_up };
    let mut report = Report { assumptions, ..Report::new(&setup, &run, replay.ops_completed) };
    report.name_functions(&args.hardware.tools().custom_ops);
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
    run.run.replay_options.extend(soak.iter().flat_map(soak::bearing_on_time));
    commtrace_schemas::credentials::strip_run(&mut run.run);
    replay.trace.run = run.run.clone();
    let profile = (args.strict || has_feeds).then(|| Profile::of(&run, "the replay", None));
    let (status, exit, problem) = judge(args, &replay.ending, &run.run, profile.as_ref());
    let diagnosis = (status == Status::Hung).then(|| check(&run, &CheckOptions::default()));
    report.conclude(status, problem, settings.verify.is_some(), diagnosis.as_ref());
    if let (Some(soak), Some(soaked), Some(meter)) = (&soak, &replay.soaked, &meter) {
        let mut summary = soak::summarize(soak, soaked, &replay.ending, meter, &report, cluster.nodes());
        if let Some(fault) = &mut summary.fault {
            let unnamed = || evidence.map(|evidence| evidence.destination(fault.round));
            fault.trace = destination.take().map(Ok).or_else(unnamed).and_then(|to| soak::keep(&replay.trace, to));
        }
        report.add_soak(summary, u64::from(rounds - 1), &job, &plan, options.steps);
    }
    let findings = diagnosis.map(|diagnosis| format!("\n{}", commtrace_report::findings::text(&run, &diagnosis)));
    let soak = report.soak.as_ref().map(|soak| format!("\n{}", commtrace_report::soak::text(soak)));
    let text = commtrace_report::replay::text(&report) + &findings.unwrap_or_default() + &soak.unwrap_or_default();
    if trace_to_stdout || feed_to_stdout {
        tell(text);
    } else {
        output::report(json, &report, || text)?;
    }
    if let Some(destination) = &destination {
        destination.offer(|out| replay.trace.write(out))?;
    }
    // The times of a run that went wrong would spoil a series.
    if let Some(feeds) = feeds.filter(|_| status == Status::Completed) {
        feeds.write(profile.as_slice(), None)?;
    }
    // A soak's fault ends with a command of its own.
    let has_said = report.soak.as_ref().is_some_and(|soak| soak.fault.is_some());
    if !(json || trace_to_stdout || feed_to_stdout || arm.is_some() || has_said) {
        suggest(args, &replay.ending, destination.as_ref().and_then(Destination::file));
    }
    Ok(exit)
}

fn suggest(args: &Args, ending: &Ending, saved: Option<&Path>) {
    match (ending, saved) {
        (Ending::Failed(_), _) => Next::new("commtrace doctor").suggest("to see what this machine has"),
        (Ending::Hung, Some(saved)) => {
            let next = Next::new("commtrace minimize").input(saved).output(saved, "small.msgpack");
            next.suggest("to cut it to the fewest ops that hang");
        }
        (Ending::Hung | Ending::WrongData(_), _) => {
            args.input.then("commtrace check").suggest("to see whether the job itself was at fault");
        }
        (_, Some(saved)) => Next::new("commtrace show").input(saved).suggest("to see where this run's time went"),
        (_, None) if args.input.is_foreign() => args.input.then("commtrace show").suggest("to see the job"),
        (_, None) => args.input.then("commtrace dashboard").output(&args.input.trace, "html").suggest("to see the job"),
    }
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
