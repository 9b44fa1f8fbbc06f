//! Writes the trace of a large job that never ran, for benchmarks.
//!
//!     cargo run --release -p commtrace-generator -- big.msgpack --ranks 1024 --ops 2000 --hang skip
//!
//! `large_traces.py` also builds it against the `schemas` of release 0.2.0, to get the same records in that release's
//! format. So it may use only what both have.

mod clock;
mod jobs;
mod layout;
mod mesh;
mod writer;

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::PathBuf;

use clap::{Parser, value_parser};
use commtrace_schemas::shard::ShardWriter;
use commtrace_schemas::{Entry, Origin, Rank, Run, Trace};
use rayon::prelude::*;

use crate::layout::Layout;
use crate::writer::{Sink, Writer};

/// Writes the trace of a job on a mesh of ranks, with waits, stacks, steps and device times.
#[derive(Parser)]
struct Args {
    /// The trace file to write, or with --shards the folder
    output: PathBuf,
    /// Leave a folder of shards, as a job does
    #[arg(long)]
    shards: bool,
    #[arg(long, value_enum, default_value_t = Job::Mesh)]
    job: Job,
    /// Draw jitter for all times and addresses from this seed. Without one, they are regular
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long, default_value_t = 1024)]
    ranks: u32,
    /// Ops on each rank, rounded up to whole steps
    #[arg(long, default_value_t = 2000)]
    ops: u64,
    /// Ranks in a tensor-parallel group
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(2..))]
    tp: u32,
    /// Ranks in a pipeline
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    pp: u32,
    /// Add groups of four ranks until there are this many groups. The job `groups` uses each in every step, and `mesh` once
    #[arg(long, default_value_t = 0)]
    groups: usize,
    /// Only members call new_group. Otherwise every rank does, for every group
    #[arg(long)]
    members_only: bool,
    /// The ops in a step of the job `sites`, each from a line of its own
    #[arg(long, default_value_t = 40, value_parser = value_parser!(u32).range(1..))]
    sites: u32,
    /// Serve instead of training: each step of `mesh` launches a graph of this many all-reduces
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    graph_ops: Option<u64>,
    /// What the culprit does at the last step's last gradient all-reduce. With graphs it stalls before the last launch
    #[arg(long, value_enum)]
    hang: Option<Hang>,
    /// In this step of `mesh`, from 1, the culprit reduces another type of the same size, and the job goes on
    #[arg(long, conflicts_with = "graph_ops")]
    wrong_dtype: Option<u64>,
    /// The rank that causes the fault
    #[arg(long, default_value_t = 5)]
    culprit: u32,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Job {
    /// Tensor, pipeline and data parallelism, with 20 ops a step
    Mesh,
    /// All-to-alls among all ranks, whose splits change in every step
    Experts,
    /// A 1F1B schedule, with twice as many microbatches as stages
    Pipeline,
    /// An op on each of --groups in every step
    Groups,
    /// An op from each of --sites in every step
    Sites,
    /// Forward passes over batches of changing size, with no step marks
    Server,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Hang {
    /// It leaves the op out, and goes on
    Skip,
    /// It passes another size
    Size,
    /// It never gets there
    Stall,
}

impl Args {
    fn validate(&self) -> Result<(), String> {
        let cell = u64::from(self.tp) * u64::from(self.pp);
        if self.ranks == 0 || !u64::from(self.ranks).is_multiple_of(cell) {
            return Err(format!("--ranks must be a multiple of --tp times --pp, which is {cell}"));
        }
        if (self.hang.is_some() || self.wrong_dtype.is_some()) && self.culprit >= self.ranks {
            return Err(format!("--culprit must be below {}", self.ranks));
        }
        let hang_fits = self.hang.is_none_or(|hang| self.job == Job::Sites && hang != Hang::Skip);
        if self.job != Job::Mesh && (!hang_fits || self.wrong_dtype.is_some() || self.graph_ops.is_some()) {
            return Err("only the job mesh has graphs and faults, but for sites with --hang size or stall".to_owned());
        }
        Ok(())
    }
}

fn write_rank(args: &Args, layout: &Layout, rank: Rank, sink: Sink) -> io::Result<()> {
    let writer = &mut Writer::start(args, layout, rank, sink)?;
    match args.job {
        Job::Mesh => mesh::write(writer),
        Job::Experts => jobs::experts(writer),
        Job::Pipeline => jobs::pipeline(writer),
        Job::Groups => jobs::groups(writer),
        Job::Sites => jobs::sites(writer),
        Job::Server => jobs::server(writer),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    args.validate()?;
    let layout = Layout::new(&args);
    let run = Run {
        world_size: args.ranks,
        world: "large".to_owned(),
        origin: Origin::Recorded,
        tool_version: env!("CARGO_PKG_VERSION").to_owned(),
        started_ns: Some(clock::START_NS),
        ..Run::default()
    };
    if args.shards {
        fs::create_dir(&args.output).map_err(|error| format!("cannot create {}: {error}", args.output.display()))?;
        (0..args.ranks).into_par_iter().map(Rank).try_for_each(|rank| {
            let mut shard = ShardWriter::create(&args.output, &run, rank)?;
            write_rank(&args, &layout, rank, &mut |t_ns, record| shard.append(t_ns, &record))
        })?;
    } else {
        let out = BufWriter::new(File::create(&args.output)?);
        let trace = Trace::streamed(run, layout.groups.clone(), move |rank, visit| {
            let written = write_rank(&args, &layout, rank, &mut |t_ns, record| {
                visit(Entry { t_ns, record });
                Ok(())
            });
            written.expect("this sink cannot fail");
        });
        trace.write(out)?;
    }
    Ok(())
}
