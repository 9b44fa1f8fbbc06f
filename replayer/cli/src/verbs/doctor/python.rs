//! The job's Python, with its torch and its commtrace package.

use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use commtrace_engine::torch::pythons;
use serde::Deserialize;

use super::check::Check;
use super::probe::{Answer, Probe};

const SCRIPT: &str = include_str!("probe.py");
const VERSION: &str = env!("CARGO_PKG_VERSION");
const NO_RECORDING: &str = "no PyTorch job can be recorded, and `replay --backend torch` does not run";
const INSTALL: &str = "install commtrace into this Python with pip, and not with -e";

/// What the script prints.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Found {
    python: Option<Module>,
    is_too_old: bool,
    package: Option<Module>,
    package_error: Option<String>,
    pub plugin: Option<String>,
    is_activated: bool,
    pth: Option<String>,
    torch: Option<Module>,
    torch_error: Option<String>,
    /// Whether torch can use a GPU, once it has said.
    sees_gpu: Option<bool>,
    /// Of the NCCL that torch has loaded.
    pub nccl_version: Option<String>,
    verdict: Option<Verdict>,
}

#[derive(Deserialize)]
struct Module {
    version: String,
    path: String,
}

/// The self-test's.
#[derive(Deserialize)]
struct Verdict {
    ops: bool,
    gpu: bool,
    reason: String,
}

/// What the first Python that has torch says, or else the first of all.
pub fn ask(chosen: Option<&Path>, limit: Duration) -> Answer<Found> {
    let mut answers = pythons(chosen).into_iter().map(|python| {
        let mut command = Command::new(python);
        // The variable has the package start as in a job. No process group is made, so nothing is written.
        command.args(["-c", SCRIPT]).env("COMMTRACE_DIR", "/dev/null");
        Probe::<Found>::start(Ok(command)).finish(limit)
    });
    let none = || io::Error::other("found no python3 or python beside this executable or on the PATH");
    let first = answers.next().unwrap_or_else(|| Probe::start(Err(none())).finish(limit));
    let lacks_torch = first.failure.is_none() && first.said.torch.is_none();
    lacks_torch.then(|| answers.find(|it| it.said.torch.is_some())).flatten().unwrap_or(first)
}

pub fn checks(answer: &Answer<Found>, has_gpu: bool) -> Vec<Check> {
    let fix = "activate the job's environment, or name its Python with --python; commtrace needs 3.10 or later";
    let missing = match &answer.said.python {
        None => Check::missing("python", format_args!("Python {}", answer.silence()), NO_RECORDING, fix),
        Some(Module { version, path }) if answer.said.is_too_old => {
            Check::missing("python", format_args!("only {version}, at {path}"), NO_RECORDING, fix)
        }
        Some(Module { version, path }) => {
            let python = Check::installed("python", version, path);
            return vec![python, torch(answer, has_gpu), package(answer), activation(&answer.said), hook(answer)];
        }
    };
    let rest = ["torch", "package", "activation", "hook"].map(|name| Check::unchecked(name, "Python"));
    std::iter::once(missing).chain(rest).collect()
}

/// Why a module is not there.
fn lack(error: &Option<String>, answer: &Answer<Found>) -> String {
    error.clone().unwrap_or_else(|| format!("Python {}", answer.silence()))
}

fn torch(answer: &Answer<Found>, has_gpu: bool) -> Check {
    let Some(Module { version, path }) = &answer.said.torch else {
        let fix = "pip install torch, or name the job's Python with --python";
        return Check::missing("torch", lack(&answer.said.torch_error, answer), NO_RECORDING, fix);
    };
    let check = Check::installed("torch", version, path);
    match has_gpu && answer.said.sees_gpu == Some(false) {
        true => check.limited(
            "it cannot use the GPUs",
            "jobs and `replay --backend torch` run on the CPU",
            "install a torch that is built for a CUDA which the driver supports",
        ),
        false => check,
    }
}

fn package(answer: &Answer<Found>) -> Check {
    let Some(Module { version, path }) = &answer.said.package else {
        let cost = "jobs in this Python run unrecorded, and `commtrace record` writes an empty trace";
        return Check::missing("package", lack(&answer.said.package_error, answer), cost, INSTALL);
    };
    let check = Check::installed("package", version, path);
    match version == VERSION {
        true => check,
        false => check.limited(
            format_args!("this executable is {VERSION}"),
            "`replay --backend torch` refuses to run",
            "use the executables of that package, or install one release for both",
        ),
    }
}

fn activation(found: &Found) -> Check {
    let cost = "`commtrace record` and COMMTRACE_DIR record nothing; only `with commtrace.record()` does";
    match (found.is_activated, &found.pth) {
        _ if found.package.is_none() => Check::unchecked("activation", "the package"),
        (true, Some(file)) => Check::ok("activation", format_args!("COMMTRACE_DIR starts it, by {file}")).path(file),
        (true, None) => Check::ok("activation", "COMMTRACE_DIR starts it"),
        (false, Some(file)) => {
            Check::missing("activation", format_args!("{file} has no effect"), cost, INSTALL).path(file)
        }
        (false, None) => Check::missing("activation", "no commtrace-activate.pth in site-packages", cost, INSTALL),
    }
}

fn hook(answer: &Answer<Found>) -> Check {
    let fix = "run `python -m commtrace._torch.self_test` to see why, or use a torch that the manual lists";
    let portable = "recording takes the portable hook, which costs more and sees less";
    match &answer.said.verdict {
        _ if answer.said.torch.is_none() || answer.said.package.is_none() => {
            Check::unchecked("hook", "torch and the package")
        }
        Some(Verdict { ops: true, gpu: true, .. }) => Check::ok("hook", "native; this torch passed the self-test"),
        Some(Verdict { ops: true, reason, .. }) => {
            Check::ok("hook", "native").limited(reason, "traces lack GPU events, stream waits and host syncs", fix)
        }
        Some(Verdict { reason, .. }) => Check::ok("hook", "portable").limited(reason, portable, fix),
        None => {
            let found = format!("no verdict, since Python {}", answer.silence());
            Check::missing("hook", found, "a recorded job may wait as long, or take the portable hook", fix)
        }
    }
}
