//! The `cpu` backend: a thread for each rank's host, and real data moved and reduced under the plan's model.
//!
//! The hosts fill the model's queues. Whenever a matched op can run, a few mover threads stand in for the devices and
//! the network, unless it is so small that the thread which completes it is quicker to do that itself. Every thread
//! sleeps when it has nothing to do, and the run is hung the moment that all of them do.

mod blocks;
mod exchange;
mod machine;
mod memory;
mod reduce;

use std::path::Path;
use std::thread;

use commtrace_model::{LaneId, LaunchId, Plan};
use commtrace_schemas::{Device, Entry, Process, Rank, Trace};
use machine::{Host, Machine};
use memory::Memory;
use parking_lot::Mutex;

use crate::data::{Checks, Pool};
use crate::executor::Executor;
use crate::journal::Journal;
use crate::pause::sleep_among;
use crate::script::{Script, Scripts};
use crate::soak::{Coordinator, RoundInputs};
use crate::{Ending, Error, RunConfig, Snapshot, Watcher, WrongData};

/// With more ranks than this, their records stay in memory. Each shard repeats every group, so shards grow with the
/// square of the ranks; but they keep a long run of a few ranks on disk.
const MOST_SHARDS: usize = 64;
/// A stack and a signal stack, each with its guard page.
const MAPPINGS_A_THREAD: usize = 4;
/// The libraries, the heap, the buffers and the other threads.
const OTHER_MAPPINGS: usize = 2048;
/// No thread of this backend goes deep, and there may be thousands.
const STACK_BYTES: usize = 256 << 10;

/// One rank's share of a run.
pub(crate) struct RankState<'a> {
    script: &'a Script,
    journal: Journal<'a>,
    memory: Memory<'a>,
    /// In a soak, which lets its round end: the wrong element in the rank's earliest launch that has one.
    wrong: Option<Mutex<Option<(LaunchId, WrongData)>>>,
}

impl RankState<'_> {
    fn first_wrong(&self) -> Option<WrongData> {
        self.wrong.as_ref()?.lock().clone().map(|(_, wrong)| wrong)
    }
}

pub(crate) fn run(
    plan: &Plan,
    scripts: &Scripts<'_>,
    config: RunConfig,
    folder: &Path,
    watcher: &Watcher<'_>,
    coordinator: &mut Option<Coordinator<'_>>,
) -> Result<Snapshot, Error> {
    allow_threads(plan.programs.iter().map(|program| program.lanes.len()).sum())?;
    let (maker, scripts) = (scripts, scripts.all());
    let shards = Some(folder).filter(|_| scripts.len() <= MOST_SHARDS);
    let pools: Vec<_> = scripts.iter().map(|script| Pool::new(script, false)).collect();
    let needed = pools.iter().fold(0u64, |sum, pool| sum.saturating_add(pool.bytes));
    let no_memory = || {
        let (free, place) = (memory::free_bytes(), "memory".to_owned());
        Error::Memory {
            needed,
            free,
            place,
            advice: "pass --scale-sizes or fewer --ranks, or run `commtrace check`, which needs no buffers",
        }
    };
    if needed > memory::free_bytes() {
        return Err(no_memory());
    }
    let device = Device { kind: "cpu".to_owned(), name: processor_name(), ..Device::default() };
    let mut ranks = Vec::new();
    for (script, pool) in scripts.iter().zip(pools) {
        let journal = Journal::create(shards, script, config, Process::default(), device.clone(), 0)
            .map_err(Error::records(folder))?;
        let checks = config.verify.map(|_| Checks::new(script, RoundInputs::new(script, config, 0)));
        let memory = Memory::new(pool, checks).map_err(|_| no_memory())?;
        ranks.push(RankState { script, journal, memory, wrong: config.soak.map(|_| Mutex::default()) });
    }
    let movers = thread::available_parallelism().map_or(1, usize::from).min(ranks.len());
    let machine = Machine::new(plan, &ranks, movers);
    coordinator.iter_mut().for_each(Coordinator::start_clock);
    let ending = thread::scope(|scope| {
        let started = start_threads(scope, &machine, &ranks, movers, config);
        if let Err(error) = started {
            machine.end(Ending::Failed(format!("cannot start a thread for every rank: {error}")));
        }
        machine.watch(watcher, coordinator)
    });
    if ending == Ending::Cancelled {
        ranks.iter().for_each(|rank| rank.journal.interrupt());
    }
    if let Some(coordinator) = coordinator {
        coordinator.stop_clock();
        ranks.iter().for_each(|rank| coordinator.found(rank.first_wrong()));
    }
    let Some(records) = ranks.iter().map(|rank| rank.journal.take_records()).collect::<Option<Vec<_>>>() else {
        return Snapshot::take(folder, ending);
    };
    let ops_completed = records.iter().map(|rank| rank.ops_completed).sum();
    let read = move |rank: Rank, visit: &mut dyn FnMut(Entry)| records[rank.index()].for_each(visit);
    Ok(Snapshot { ending, ops_completed, trace: Trace::streamed(maker.run().clone(), maker.groups().collect(), read) })
}

/// Readies the process for so many threads, or says why it cannot have them.
fn allow_threads(threads: usize) -> Result<(), Error> {
    // From Linux 6.17 a process has a table of sleepers that is sized by its cores, and each wake-up walks a bucket of
    // it.
    // An earlier kernel has one large table for all, and refuses this call.
    if threads > 4 * thread::available_parallelism().map_or(1, usize::from).max(16) {
        const PR_FUTEX_HASH: libc::c_int = 78;
        const SET_SLOTS: libc::c_ulong = 1;
        let (slots, none) = (threads.next_power_of_two() as libc::c_ulong, 0 as libc::c_ulong);
        // SAFETY: this call takes numbers, and touches no memory of ours.
        unsafe { libc::prctl(PR_FUTEX_HASH, SET_SLOTS, slots, none, none) };
    }
    // A thread that gets its stack but no signal stack ends the process, so that must not be tried.
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok().and_then(|it| it.trim().parse().ok());
    let needed = threads * MAPPINGS_A_THREAD + OTHER_MAPPINGS;
    match limit.filter(|&limit: &usize| limit < needed) {
        Some(limit) => Err(Error::Refused(format!(
            "the cpu backend needs {threads} threads, and for those {needed} memory mappings, and vm.max_map_count is \
             {limit}; raise that with sysctl, pass fewer --ranks, or run `commtrace check`, which needs no threads"
        ))),
        None => Ok(()),
    }
}

fn start_threads<'scope, 'a>(
    scope: &'scope thread::Scope<'scope, '_>,
    machine: &'scope Machine<'a>,
    ranks: &'scope [RankState<'a>],
    movers: usize,
    config: RunConfig,
) -> std::io::Result<()> {
    let thread = || thread::Builder::new().stack_size(STACK_BYTES);
    for _ in 0..movers {
        thread().spawn_scoped(scope, || machine.move_data())?;
    }
    thread().spawn_scoped(scope, || machine.keep_time())?;
    for RankState { script, journal, .. } in ranks {
        journal.moved();
        for lane in (0..script.program.lanes.len()).map(LaneId::new) {
            thread().spawn_scoped(scope, move || {
                sleep_among(ranks.len() / movers);
                let backend = Host { machine, rank: script.program.rank };
                if let Err(ending) = (Executor { script, journal, backend: &backend, config }).run_lane(lane) {
                    machine.end(ending);
                }
                machine.host_has_left();
            })?;
        }
    }
    Ok(())
}

fn processor_name() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    Some(info.lines().find(|line| line.starts_with("model name"))?.split_once(':')?.1.trim().to_owned())
}
