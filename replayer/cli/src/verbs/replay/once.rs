//! One run of a trace, from reading it to the report.

use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail};
use commtrace_analysis::replay::Status;
use commtrace_engine::cluster::Cluster;
use commtrace_engine::replay::{Log, Prepared, Request};
use commtrace_engine::{Backend, Ending, Error};
use commtrace_report::plain;
use commtrace_report::units::seconds;
use commtrace_schemas::Trace;

use super::soak::{self, Evidence};
use super::watch::watch;
use super::{Args, FIGURE_FEEDS};
use crate::Exit;
use crate::input::align;
use crate::output::next::Next;
use crate::output::progress::during;
use crate::output::{self, Destination, tell, warn};

/// A replay that stands still for longer than this says why.
const LONG_GAP: Duration = Duration::from_secs(30);

pub struct Stderr;

impl Log for Stderr {
    fn note(&self, text: &str) {
        tell(format_args!("note: {text}"));
    }

    fn warn(&self, text: &str) {
        warn(text);
    }
}

pub fn run(args: &Args, request: &Request, cluster: &Cluster) -> anyhow::Result<Exit> {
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
    let trace = align(&args.input.open_stored()?);
    let request = &args.simulation.complete(request, &trace, &args.size.request())?;
    let replay = prepare(args, trace, request, cluster)?;
    let unnamed = request.soak.filter(|_| destination.is_none());
    let evidence = unnamed.map(|soak| Evidence::new(soak.seed, args.force)).transpose()?;
    let mut outcome = watch(replay)?;

    let mut summary = outcome.report.soak.take();
    let fault = summary.as_mut().and_then(|soak| Some((soak.seed, soak.fault.as_mut()?)));
    // A soak's fault ends with a command of its own.
    let has_said = fault.is_some();
    if let Some((seed, fault)) = fault {
        let unnamed = || evidence.map(|evidence| evidence.destination(fault.round));
        fault.trace = destination.take().map(Ok).or_else(unnamed).and_then(|to| soak::keep(outcome.trace(), to));
        fault.command = soak::command(seed, fault.round);
    }
    outcome.report.soak = summary;
    let report = &outcome.report;
    let findings = outcome.diagnosis.iter().map(|diagnosis| commtrace_report::findings::text(&outcome.run, diagnosis));
    let parts = findings.chain(report.soak.iter().map(commtrace_report::soak::text));
    let text = parts.fold(commtrace_report::replay::text(report), |text, part| format!("{text}\n{part}"));
    if trace_to_stdout || feed_to_stdout {
        tell(text);
    } else {
        output::report(json, report, || text)?;
    }
    if let Some(destination) = &destination {
        destination.offer(|out| outcome.trace().write(out))?;
    }
    // The times of a run that went wrong would spoil a series.
    if let Some(feeds) = feeds.filter(|_| report.status == Status::Completed) {
        feeds.write(&[outcome.profile()], None)?;
    }
    if !(json || trace_to_stdout || feed_to_stdout || arm.is_some() || has_said) {
        suggest(args, outcome.ending(), destination.as_ref().and_then(Destination::file));
    }
    Ok(match report.status {
        Status::Completed => Exit::Fine,
        Status::Hung | Status::WrongData => Exit::JobAtFault,
        Status::Failed if *outcome.ending() == Ending::Cancelled => Exit::Status(130),
        Status::Failed => Exit::Failed,
    })
}

fn prepare<'a>(args: &Args, trace: Trace, request: &'a Request, cluster: &'a Cluster) -> anyhow::Result<Prepared<'a>> {
    let read = |trace: &_| during("reading", Some(trace), || commtrace_model::Job::of(trace));
    let (job, assumptions) = args.size.request().apply(trace, read, &Stderr)?;
    assumptions.iter().for_each(|assumption| tell(format_args!("assumed: {}", plain(assumption))));

    commtrace_analysis::summary::caveats(&job).iter().for_each(crate::output::warn);

    let replay = Prepared::new(request, job, assumptions, cluster, &Stderr).map_err(|error| match error {
        Error::Empty => anyhow!("{} is empty: {error}", args.input.trace.display()),
        _ => error.into(),
    })?;
    let longest = replay.longest_gap();
    if longest > LONG_GAP && !matches!(replay.backend, Backend::Sim(_)) {
        tell(format_args!("note: the longest gap is {}; --max-gap cuts it down", seconds(longest.as_secs_f64())));
    }
    request.soak.inspect(|soak| soak::announce(soak, request.rounds));
    Ok(replay)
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
