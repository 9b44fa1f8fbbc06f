//! The two executables. This crate alone prints errors and picks exit codes.

mod input;
mod memory;
mod output;
mod verbs;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Record a PyTorch job's collectives, find out why it hung, and replay it without the model.
#[derive(Parser)]
#[command(name = "commtrace", version, after_help = AFTER_HELP)]
struct Commtrace {
    #[command(subcommand)]
    verb: verbs::Verb,
}

/// Run a trace's collectives again, on GPUs or on the CPU. The same as `commtrace replay`.
#[derive(Parser)]
#[command(name = "replay", version)]
struct Replay {
    #[command(flatten)]
    args: verbs::replay::Args,
}

const AFTER_HELP: &str = "Examples:
  commtrace record -o trace.msgpack -- torchrun --nproc-per-node 8 train.py
  commtrace check trace.msgpack
  replay trace.msgpack --ranks 8
  commtrace doctor

Exit codes: 0 fine, 1 the command could not do its work, 2 usage, 3 the traced job is at fault, 4 a regression.
A command ends by naming the likely next one, unless COMMTRACE_HINTS=off.";

/// How a command that ran to its end came out. One that did not returns an error, which is exit code 1.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Exit {
    Fine,
    /// The command has already said why it could not do its work.
    Failed,
    /// A hang, an error finding or wrong data.
    JobAtFault,
    Regression,
    /// The status of the recorded command, or of a signal.
    Status(u8),
}

impl Exit {
    fn code(self) -> u8 {
        match self {
            Self::Fine => 0,
            Self::Failed => 1,
            Self::JobAtFault => 3,
            Self::Regression => 4,
            Self::Status(status) => status,
        }
    }
}

/// The command lines that `commtrace` and `replay` take.
pub fn commands() -> [clap::Command; 2] {
    [Commtrace::command(), Replay::command()]
}

pub fn commtrace() -> ExitCode {
    main(|| Commtrace::parse().verb.run())
}

pub fn replay() -> ExitCode {
    main(|| verbs::replay::run(Replay::parse().args))
}

fn main(run: impl FnOnce() -> anyhow::Result<Exit>) -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|flag| flag == commtrace_engine::WORKER_FLAG) {
        commtrace_engine::run_worker();
    }
    memory::prepare();
    ExitCode::from(match run() {
        Ok(exit) => exit.code(),
        Err(error) if output::is_closed_pipe(&error) => 0,
        Err(error) => {
            output::tell(format_args!("error: {error:#}"));
            1
        }
    })
}
