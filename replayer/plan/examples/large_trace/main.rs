//! Writes the trace of a large job that never ran, for benchmarks.
//!
//!     cargo run --release -p commtrace-plan --example large_trace -- big.msgpack --ranks 1024 --ops 2000 --hang skip

mod layout;
mod rank;

use std::error::Error;
use std::fs::{self, File};
use std::io::BufWriter;
use std::path::PathBuf;

use clap::Parser;
use commtrace_schemas::shard::ShardWriter;
use commtrace_schemas::{Entry, Origin, Rank, Run, Trace};
use rayon::prelude::*;

use crate::layout::Layout;

/// Writes the trace of a tensor-, pipeline- and data-parallel job, with waits, stacks, steps and device times.
#[derive(Parser)]
struct Args {
    /// The trace file to write, or with --shards the folder
    output: PathBuf,
    /// Leave a folder of shards, as a job does
    #[arg(long)]
    shards: bool,
    #[arg(long, default_value_t = 1024)]
    ranks: u32,
    /// Ops on each rank, rounded up to whole steps of 20, or of --graph-ops
    #[arg(long, default_value_t = 2000)]
    ops: u64,
    /// Ranks in a tensor-parallel group
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(2..))]
    tp: u32,
    /// Ranks in a pipeline
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    pp: u32,
    /// Add groups of four ranks, each used once, until there are this many groups
    #[arg(long, default_value_t = 0)]
    groups: usize,
    /// Only members call new_group. Otherwise every rank does, for every group
    #[arg(long)]
    members_only: bool,
    /// Serve instead of training: each step launches a graph of this many all-reduces
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    graph_ops: Option<u64>,
    /// What the culprit does at the last step's last gradient all-reduce. With graphs it stalls before the last launch
    #[arg(long, value_enum)]
    hang: Option<Hang>,
    /// The rank that causes the hang
    #[arg(long, default_value_t = 5)]
    culprit: u32,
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

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    if args.ranks == 0 || !args.ranks.is_multiple_of(args.tp * args.pp) {
        return Err(format!("--ranks must be a multiple of --tp times --pp, which is {}", args.tp * args.pp).into());
    }
    if args.hang.is_some() && args.culprit >= args.ranks {
        return Err(format!("--culprit must be below {}", args.ranks).into());
    }
    let layout = Layout::new(&args);
    let run = Run {
        world_size: args.ranks,
        world: "large".to_owned(),
        origin: Origin::Recorded,
        tool_version: env!("CARGO_PKG_VERSION").to_owned(),
        started_ns: Some(rank::START_NS),
        ..Run::default()
    };
    if args.shards {
        fs::create_dir(&args.output).map_err(|error| format!("cannot create {}: {error}", args.output.display()))?;
        (0..args.ranks).into_par_iter().map(Rank).try_for_each(|rank| {
            let mut shard = ShardWriter::create(&args.output, &run, rank)?;
            rank::write(&args, &layout, rank, &mut |t_ns, record| shard.append(t_ns, &record))
        })?;
    } else {
        let out = BufWriter::new(File::create(&args.output)?);
        let trace = Trace::from_fn(run, layout.groups.clone(), move |rank| {
            let mut entries = Vec::new();
            let written = rank::write(&args, &layout, rank, &mut |t_ns, record| {
                entries.push(Entry { t_ns, record });
                Ok(())
            });
            written.map(|()| entries).expect("this sink cannot fail")
        });
        trace.write(out)?;
    }
    Ok(())
}
