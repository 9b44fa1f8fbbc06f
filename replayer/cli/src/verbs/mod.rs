//! One module a verb.

mod check;
mod compare;
mod completions;
mod dashboard;
mod doctor;
mod export;
mod import;
mod merge;
mod minimize;
mod record;
pub mod replay;
mod show;
mod watch;
mod why;

use crate::Exit;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Run a command, and record the collectives of every PyTorch process that it starts
    Record(record::Args),
    /// Run a trace's collectives again, on GPUs or on the CPU
    Replay(Box<replay::Args>),
    /// Summarize a trace: its groups, ranks, steps and ops
    Show(show::Args),
    /// Name the ranks and the line behind a hang, a crash or a disagreement
    Check(check::Args),
    /// Follow a running job, and report a hang or a slowdown as it happens
    Watch(watch::Args),
    /// Say why a job is slow, and what each fix would win
    Why(why::Args),
    /// Cut a faulty trace down to the fewest ops that give the same finding
    Minimize(minimize::Args),
    /// Say whether runs got slower, whether that is noise, and why
    Compare(compare::Args),
    /// Write runs as one HTML page that works offline
    Dashboard(dashboard::Args),
    /// Join a folder of shards into one trace file
    Merge(merge::Args),
    /// Make a trace file from Flight Recorder dumps, Execution Traces, profiler traces or JSON Lines
    Import(import::Args),
    /// Write a trace in another format
    Export(export::Args),
    /// Say which Python, torch, hook, driver, GPUs and NCCL are here, and what is missing
    Doctor(doctor::Args),
    /// Print a script with which a shell completes these commands
    Completions(completions::Args),
    /// Diagnose the tails that a rank of a hung job has gathered
    #[command(hide = true)]
    Judge(record::judge::Args),
}

impl Verb {
    pub fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Record(args) => record::run(args),
            Self::Replay(args) => replay::run(*args),
            Self::Show(args) => show::run(args),
            Self::Check(args) => check::run(args),
            Self::Watch(args) => watch::run(args),
            Self::Why(args) => why::run(args),
            Self::Minimize(args) => minimize::run(args),
            Self::Compare(args) => compare::run(args),
            Self::Dashboard(args) => dashboard::run(args),
            Self::Merge(args) => merge::run(args),
            Self::Import(args) => import::run(args),
            Self::Export(args) => export::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Completions(args) => completions::run(args),
            Self::Judge(args) => record::judge::run(args),
        }
    }
}
