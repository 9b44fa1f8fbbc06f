//! The two executables. This crate alone prints errors and picks exit codes.

mod input;
mod output;
mod verbs;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Record a PyTorch job's collectives, find out why it hung, and replay it without the model.
#[derive(Parser)]
#[command(name = "commtrace", version, after_help = EXIT_CODES)]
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

const EXIT_CODES: &str =
    "Exit codes: 0 fine, 1 the command could not do its work, 2 usage, 3 the traced job is at fault, 4 a regression.";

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
    let closed_pipe = |error: &anyhow::Error| {
        error
            .chain()
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
    };
    ExitCode::from(match run() {
        Ok(exit) => exit.code(),
        Err(error) if closed_pipe(&error) => 0,
        Err(error) => {
            output::tell(format_args!("error: {error:#}"));
            1
        }
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_options_are_consistent() {
        super::Commtrace::command().debug_assert();
        super::Replay::command().debug_assert();
    }
}
