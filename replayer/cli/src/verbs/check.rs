//! `commtrace check`.

use std::path::Path;
use std::time::Duration;

use commtrace_analysis::findings::{CheckOptions, Diagnosis};
use commtrace_analysis::tails::{Checked, FIRST_TAIL, check_tails_first, check_whole};
use commtrace_report::findings::NO_VERDICT;
use commtrace_report::plain;
use commtrace_report::units::count;
use commtrace_schemas::Trace;
use commtrace_transform::tail::LeftOut;
use serde::Serialize;

use crate::input::{TraceArgs, late_start};
use crate::memory::leave;
use crate::output::next::Next;
use crate::output::progress::during;
use crate::{Exit, output};

const AFTER_HELP: &str =
    "Exits with 3 if it finds an error, with 1 if it finds none and evidence is missing, and else with 0.

Examples:
  commtrace check trace.msgpack
  commtrace check shards/ --hosts
  commtrace check flight_recorder_dumps/";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(flatten)]
    input: TraceArgs,
    #[command(flatten)]
    platform: PlatformArgs,
    /// Read all of a long trace, also if its last ops show what is wrong
    #[arg(long)]
    whole: bool,
    /// How long a wait in a live job must last to be a hang [default: as recorded, or 80% of its group's timeout]
    #[arg(long, value_name = "SECONDS", value_parser = crate::input::seconds)]
    hang_timeout: Option<Duration>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print just the hosts that may be at fault, one a line
    #[arg(long, conflicts_with = "json")]
    hosts: bool,
}

#[derive(clap::Args)]
pub struct PlatformArgs {
    /// Also warn of what this platform rejects; a trace from there gets that anyway
    #[arg(long, value_enum)]
    platform: Option<Platform>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Platform {
    Cuda,
    Rocm,
}

impl PlatformArgs {
    pub fn options(&self) -> CheckOptions {
        CheckOptions { rocm: self.platform == Some(Platform::Rocm), ..CheckOptions::default() }
    }
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    diagnosis: &'a Diagnosis,
    ops_before: u64,
    tails_only: bool,
}

/// Checks a trace as it is stored. A note says what was left out.
pub fn diagnose(stored: &Trace, options: &CheckOptions, whole: bool) -> Checked {
    let check = || if whole { check_whole(stored, options) } else { check_tails_first(stored, options, FIRST_TAIL) };
    let mut checked = during("checking", Some(stored), check);
    if let Some(left_out) = &checked.left_out {
        checked.diagnosis.notes.insert(0, if checked.is_tail { only_tails(left_out) } else { late_start(left_out) });
    }
    checked
}

fn only_tails(LeftOut { step, ops, .. }: &LeftOut) -> String {
    let (place, ops) = (step.map_or_else(String::new, |step| format!(", from step {step}")), *ops as usize);
    format!(
        "only the ranks' last ops were read{place}. The ranks' counts and digests agree on the {} before; \
         `check --whole` reads those too, and gives their warnings",
        count(ops, "op")
    )
}

/// Names what to do with a diagnosis. `then` gives a command on its trace.
pub fn after_check(diagnosis: &Diagnosis, then: impl Fn(&str) -> Next, trace: &Path) {
    if diagnosis.findings.iter().any(|finding| finding.is_error() && !finding.kind.is_about_data()) {
        then("commtrace minimize").output(trace, "small.msgpack").suggest("to cut it down to the fault");
    } else if diagnosis.has_error() || diagnosis.is_inconclusive() {
        then("commtrace show").suggest("to see what the trace does hold");
    } else {
        then("commtrace show").suggest("to see where the time goes");
    }
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let options = CheckOptions { hang_timeout: args.hang_timeout, data: true, ..args.platform.options() };
    let Checked { job, diagnosis, left_out, is_tail } = diagnose(&args.input.open_stored()?, &options, args.whole);
    if args.json || args.hosts {
        diagnosis.notes.iter().for_each(output::warn);
        if diagnosis.is_inconclusive() {
            output::tell(format_args!("error: {NO_VERDICT}"));
        }
    }
    if args.hosts && diagnosis.has_error() && diagnosis.hosts().is_empty() {
        output::warn("there is an error, and no host is known to be at fault; run `check` without --hosts");
    }
    let report = Report { diagnosis: &diagnosis, ops_before: left_out.map_or(0, |it| it.ops), tails_only: is_tail };
    output::report(args.json, &report, || match args.hosts {
        true => diagnosis.hosts().into_iter().map(|host| plain(host) + "\n").collect(),
        false => commtrace_report::findings::text(&job, &diagnosis),
    })?;
    if !args.json && !args.hosts {
        after_check(&diagnosis, |command| args.input.then(command), &args.input.trace);
    }
    leave(job);
    Ok(match diagnosis.has_error() {
        true => Exit::JobAtFault,
        false if diagnosis.is_inconclusive() => Exit::Failed,
        false => Exit::Fine,
    })
}
