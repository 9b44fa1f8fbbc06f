//! `commtrace doctor`.
//!
//! Whatever it looks at can crash or hang, so child processes do the looking, and this one only judges what they say.

mod check;
mod machine;
mod probe;
mod python;

use std::path::PathBuf;
use std::time::Duration;

use check::{Check, Status};
use serde::Serialize;

use crate::output::next::Next;
use crate::output::progress::during;
use crate::{Exit, input, output};

const AFTER_HELP: &str = "Run it where the job runs, in the job's environment. It exits with 0 whatever it finds.

Examples:
  commtrace doctor
  commtrace doctor --python /opt/venv --json";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The job's Python, or its environment's folder [default: the first with torch, beside this executable or on the PATH]
    #[arg(long, value_name = "PATH", env = "COMMTRACE_PYTHON")]
    python: Option<PathBuf>,
    /// The libnccl.so.2 that a replay would be given, or its folder [default: pip's, and else the system's]
    #[arg(long, value_name = "PATH", env = "COMMTRACE_NCCL")]
    nccl: Option<PathBuf>,
    /// Give up on Python, the driver or NCCL after this long
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = input::seconds)]
    timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Be the child that looks at this
    #[arg(long, value_enum, hide = true)]
    probe: Option<machine::Subject>,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    can_record: bool,
    can_replay_on_gpu: bool,
    checks: Vec<Check>,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    if let Some(subject) = args.probe {
        return machine::look_at(subject, args.nccl.as_deref()).map(|()| Exit::Fine);
    }
    let checks = during("looking", None, || examine(&args));
    let has = |names: &[&str]| checks.iter().all(|it| !names.contains(&it.name) || it.status != Status::Missing);
    let can_record = has(&["python", "torch", "package", "activation"]);
    let can_replay_on_gpu = has(&["driver", "gpus", "nccl"]);
    let report = Report { version: env!("CARGO_PKG_VERSION"), can_record, can_replay_on_gpu, checks };
    output::report(args.json, &report, || text(&report))?;
    match can_record {
        _ if args.json => {}
        true => Next::new("commtrace record -- torchrun --nproc-per-node 2 train.py").suggest("with your own job"),
        false => Next::new("commtrace doctor --python PATH").suggest("with the job's Python, or once that is mended"),
    }
    Ok(Exit::Fine)
}

fn examine(args: &Args) -> Vec<Check> {
    // They run side by side, so one time limit holds for all.
    let (gpus, nccl) = machine::start(args.nccl.as_deref());
    let python = python::ask(args.python.as_deref(), args.timeout);
    let (gpus, nccl) = (gpus.finish(args.timeout), nccl.finish(args.timeout));

    let mut checks = python::checks(&python, !gpus.said.gpus.is_empty());
    let of_job = python.said.nccl_version.as_ref().or(nccl.said.nccl_version.as_ref());
    checks.extend([machine::driver(&gpus), machine::gpus(&gpus), machine::nccl(&nccl)]);
    checks.push(machine::nccl_direct(of_job, python.said.plugin.clone()));
    checks
}

fn text(report: &Report) -> String {
    let recording = if report.can_record { "can be recorded" } else { "cannot be recorded" };
    let replays = if report.can_replay_on_gpu { "can use NCCL" } else { "cannot use NCCL" };
    let checks: String = report.checks.iter().map(Check::text).collect();
    format!("commtrace {}\n{checks}\nPyTorch jobs {recording} here, and replays {replays}.\n", report.version)
}
