//! The `cpu` backend: a thread for each rank's host, and real data moved and reduced under the plan's model.
//!
//! The hosts fill the model's queues. Whenever a meeting can run, a few mover threads stand in for the devices and
//! the network, unless it is so small that the thread which completes it is quicker to do that itself. Every thread
//! sleeps when it has nothing to do, and the run is hung the moment that all of them do.

mod blocks;
mod exchange;
mod machine;
mod memory;
mod reduce;

use std::path::Path;
use std::thread;

use commtrace_plan::{LaneId, LaunchId, Plan};
use commtrace_schemas::{Device, Process};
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
    let scripts: Vec<_> = scripts.iter().collect();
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
        let journal = Journal::create(folder, script, config, Process::default(), device.clone(), 0)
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
    Snapshot::take(folder, ending)
}

fn start_threads<'scope, 'a>(
    scope: &'scope thread::Scope<'scope, '_>,
    machine: &'scope Machine<'a>,
    ranks: &'scope [RankState<'a>],
    movers: usize,
    config: RunConfig,
) -> std::io::Result<()> {
    for _ in 0..movers {
        thread::Builder::new().spawn_scoped(scope, || machine.move_data())?;
    }
    thread::Builder::new().spawn_scoped(scope, || machine.keep_time())?;
    for RankState { script, journal, .. } in ranks {
        journal.moved();
        for lane in (0..script.program.lanes.len()).map(LaneId::new) {
            thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, move || {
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
