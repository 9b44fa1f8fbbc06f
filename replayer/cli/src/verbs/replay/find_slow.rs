//! `replay --find-slow`: its options, and its exit code.

use std::sync::atomic::Ordering::Relaxed;

use commtrace_analysis::replay::find_slow::Verdict;
use commtrace_engine::Watcher;
use commtrace_engine::cluster::Cluster;
use commtrace_engine::find_slow::{self, Request};
use commtrace_model::Job;

use super::once::Stderr;
use super::{FIGURE_FEEDS, ONLY_WITH_VERSUS, catch_signals, simulation, soak};
use crate::Exit;
use crate::input::align;
use crate::output::progress::during;
use crate::output::{self, tell};

/// The options that shape a replay of the whole job, or say what becomes of it.
const NOT_IN_A_SEARCH: [&str; 21] = [
    "allow-skips",
    "compute-scale",
    "custom-op",
    "data-parallel",
    "force",
    "graphs",
    "init",
    "keep-shape",
    "keep-size",
    "max-gap",
    "missing-ranks",
    "output",
    "pace",
    "seed",
    "serialize-groups",
    "share-gpu",
    "strict",
    "time-every-op",
    "verify",
    "versus",
    "warmup",
];
/// Of three passes, the median leaves out one that was disturbed.
const PASSES: u32 = 3;
const MOST_PASSES: u32 = 1000;

#[derive(clap::Args)]
#[command(next_help_heading = "Finding a bad host or link")]
#[group(skip)]
pub struct Args {
    /// Under a launcher, run a sample of the job's ops on pairs of hosts, and name the hosts and links that are slow or
    /// hang, with exit code 3. --repeat is how often each pair times it, 3 by default
    #[arg(long)]
    pub find_slow: bool,
    /// How many times as long as a typical pair a slow one takes
    #[arg(long, value_name = "FACTOR", default_value = "1.5", value_parser = factor, requires = "find_slow")]
    slow_factor: f64,
    /// Try the link between every two hosts, in as many rounds as there are hosts [default: up to 8 hosts]
    #[arg(long, requires = "find_slow")]
    all_links: bool,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.trim().parse().ok().filter(|&factor: &f64| factor > 1.0 && factor.is_finite());
    factor.ok_or("needed a number above 1, such as 1.2")
}

pub fn run(args: &super::Args) -> anyhow::Result<Exit> {
    let given = &args.given;
    let flag = given.any_of(&NOT_IN_A_SEARCH).or(given.any_of(&FIGURE_FEEDS)).or(given.any_of(&ONLY_WITH_VERSUS));
    if let Some(flag) = flag.or(given.any_in::<soak::Args>()).or(given.any_in::<simulation::Args>()) {
        tell(format_args!("error: --find-slow runs a sample of the job's ops, to which --{flag} does not apply"));
        return Ok(Exit::Status(2));
    } else if args.repeat > MOST_PASSES {
        tell(format_args!("error: with --find-slow, --repeat may be up to {MOST_PASSES}"));
        return Ok(Exit::Status(2));
    }
    let size = args.size.request();
    let request = Request {
        hardware: args.hardware.request(),
        ranks: size.ranks,
        scale_sizes: size.scale_sizes,
        steps: args.timing.request().steps,
        repeat: if args.repeat > 1 { args.repeat } else { PASSES },
        hang_timeout: args.hang_timeout,
        slow_factor: args.search.slow_factor,
        all_links: args.search.all_links,
    };
    args.nodes.run(&request.hardware.tools, |cluster| search(args, &request, cluster))
}

fn search(args: &super::Args, request: &Request, cluster: &Cluster) -> anyhow::Result<Exit> {
    let trace = align(&args.input.open_stored()?);
    let job = during("reading", Some(&trace), || Job::of(&trace));
    let cancelled = catch_signals();
    let watcher = Watcher { cancelled: &cancelled, ..Watcher::default() };
    let report = find_slow::run(&job, request, cluster, &watcher, &Stderr)?;
    if cancelled.load(Relaxed) {
        tell("error: interrupted");
        return Ok(Exit::Status(130));
    }
    output::report(args.json, &report, || commtrace_report::replay::find_slow::text(&report))?;
    Ok(match report.verdict {
        Verdict::Named => Exit::JobAtFault,
        Verdict::Failed => Exit::Failed,
        Verdict::Alike | Verdict::Unsettled | Verdict::TooFew => Exit::Fine,
    })
}
