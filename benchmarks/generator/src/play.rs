//! Writes a generated trace to a folder of shards at the pace of a running job, heartbeats included.
//!
//!     play big.msgpack shards/ --stretch 10 --slow-at 30
//!
//! It prints `ready` after the head start, `slow` when the slowdown begins, and `hung` when the trace's hang has come. It
//! then stays until it is killed.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::{Barrier, Once, OnceLock};
use std::thread::{park, scope, sleep, spawn};
use std::time::Duration;

use clap::Parser;
use commtrace_schemas::shard::{ShardWriter, now_ns};
use commtrace_schemas::{Entry, Rank, Record, Trace};

const BEAT: Duration = Duration::from_millis(250);
/// A rank writes this far ahead of the clock, so that thousands of threads need not wake for each record.
const AHEAD_NS: u64 = 250_000_000;
/// As a recorder does, a rank says that it is stuck after this long, and saves its stack after twice that.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Parser)]
struct Args {
    trace: PathBuf,
    folder: PathBuf,
    /// How many times as long as in the trace everything takes
    #[arg(long, default_value_t = 10.0)]
    stretch: f64,
    /// So many seconds of the job are written at once, as if it had been running before
    #[arg(long, default_value_t = 0.0)]
    head_start: f64,
    /// From this second of the job on, everything takes half as long again
    #[arg(long, default_value_t = f64::INFINITY)]
    slow_at: f64,
}

/// From the trace's times to the wall's.
struct Warp {
    trace_ns: u64,
    wall_ns: u64,
    stretch: f64,
    slow_ns: f64,
    head_start_ns: f64,
    /// The ranks meet after the head start, and all later times are moved by as long as it took to write.
    meeting: Barrier,
    delay_ns: OnceLock<u64>,
}

impl Warp {
    fn at(&self, t_ns: u64) -> u64 {
        let ns = t_ns.saturating_sub(self.trace_ns) as f64 * self.stretch;
        let delay_ns = if ns > self.head_start_ns { self.delay_ns() } else { 0 };
        self.wall_ns + delay_ns + (ns + (ns - self.slow_ns).max(0.0) / 2.0) as u64
    }

    fn delay_ns(&self) -> u64 {
        self.delay_ns.get().copied().unwrap_or_else(|| {
            self.meeting.wait();
            *self.delay_ns.get_or_init(|| {
                println!("ready");
                now_ns() - self.wall_ns - self.head_start_ns as u64
            })
        })
    }

    fn apply(&self, record: &mut Record) {
        match record {
            Record::Done(done) => {
                let span = done.done_ns.zip(done.duration_ns);
                done.duration_ns = span.map(|(end_ns, ns)| self.at(end_ns) - self.at(end_ns - ns));
                done.done_ns = done.done_ns.map(|t_ns| self.at(t_ns));
            }
            Record::Waited(waited) => {
                let start_ns = waited.reached_ns.unwrap_or(self.trace_ns);
                waited.stalled_ns = self.at(start_ns + waited.stalled_ns) - self.at(start_ns);
                waited.reached_ns = waited.reached_ns.map(|t_ns| self.at(t_ns));
            }
            Record::Stall(stall) => (stall.since_ns, stall.early) = (self.at(stall.since_ns), true),
            _ => {}
        }
    }
}

fn play(trace: &Trace, rank: Rank, shard: &mut ShardWriter, warp: &Warp) -> io::Result<()> {
    static HUNG: Once = Once::new();
    let (mut result, mut is_in_call) = (Ok(()), false);
    let mut put = |Entry { t_ns, mut record }| {
        warp.apply(&mut record);
        match &record {
            Record::NewGroup(new) => shard.append(None, &trace.group(new.pg_id).expect("it exists").clone().into())?,
            Record::Done(_) => shard.status().add_progress(1),
            Record::HostSync(_) | Record::Return(_) => is_in_call = matches!(record, Record::HostSync(_)),
            Record::Stall(stall) => {
                HUNG.call_once(|| println!("hung"));
                sleep(GRACE);
                shard.status().set_stuck_since(is_in_call.then_some(stall.since_ns));
                sleep(GRACE);
                shard.append(Some(now_ns()), &record)?;
                loop {
                    park();
                }
            }
            _ => {}
        }
        let t_ns = t_ns.map(|t_ns| warp.at(t_ns));
        if let Some(ns) = t_ns.and_then(|t_ns| t_ns.checked_sub(now_ns())).filter(|&ns| ns > AHEAD_NS) {
            sleep(Duration::from_nanos(ns));
        }
        shard.append(t_ns, &record)
    };
    trace.for_each_record(rank, |entry| {
        if result.is_ok() {
            result = put(entry);
        }
    });
    result
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let trace = &Trace::open(&args.trace, None)?;
    let create = |rank| ShardWriter::create(&args.folder, &trace.run, rank);
    let shards = trace.ranks().map(create).collect::<io::Result<Vec<_>>>()?;
    let statuses = Vec::from_iter(shards.iter().map(|shard| shard.status().clone()));
    let (trace_ns, wall_ns) = (trace.run.started_ns.unwrap_or(0), now_ns() - (args.head_start * 1e9) as u64);
    let (slow_ns, head_start_ns, meeting) = (args.slow_at * 1e9, args.head_start * 1e9, Barrier::new(shards.len()));
    let warp =
        Warp { trace_ns, wall_ns, stretch: args.stretch, slow_ns, head_start_ns, meeting, delay_ns: OnceLock::new() };
    let warp = &*Box::leak(Box::new(warp));
    spawn(move || {
        let mut is_slow = false;
        loop {
            statuses.iter().for_each(|status| status.beat());
            if !is_slow && warp.delay_ns.get().is_some_and(|delay_ns| (now_ns() - wall_ns - delay_ns) as f64 >= slow_ns)
            {
                is_slow = true;
                println!("slow");
            }
            sleep(BEAT);
        }
    });
    scope(|scope| {
        let start = |(rank, mut shard)| scope.spawn(move || play(trace, rank, &mut shard, warp));
        let threads = Vec::from_iter(trace.ranks().zip(shards).map(start));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a rank does not panic"))
    })?;
    Ok(())
}
