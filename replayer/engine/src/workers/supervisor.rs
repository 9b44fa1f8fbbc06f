//! Hands each node its ranks' scripts, watches the run, and gathers its records.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use commtrace_model::CommId;
use commtrace_schemas::shard::ShardWriter;
use commtrace_schemas::{Entry, Rank};

use super::processes::Workers;
use super::watchdog::{START_TIMEOUT, Watchdog};
use super::{Assignment, Tools};
use crate::cluster::Cluster;
use crate::protocol::{Command, Event, Ids, Order, Report, STORE, TorchOrder, WorkerEnv};
use crate::script::{Script, Scripts};
use crate::soak::Coordinator;
use crate::{Ending, Error, RunConfig, Snapshot, Watcher};

pub(super) const POLL: Duration = Duration::from_millis(50);

/// Which worker, on which node, runs which ranks.
pub(crate) struct WorkerLayout<'a> {
    pub cluster: &'a Cluster,
    pub tools: &'a Tools,
    pub assignments: Vec<Assignment>,
    /// Whether any two ranks are known to share a GPU.
    pub is_shared: bool,
    /// If they run torch, and not NCCL itself.
    pub torch: Option<TorchOrder>,
}

impl WorkerLayout<'_> {
    pub fn run(
        &self,
        scripts: &Scripts<'_>,
        config: RunConfig,
        folder: &Path,
        watcher: &Watcher<'_>,
        coordinator: &mut Option<Coordinator<'_>>,
    ) -> Result<Snapshot, Error> {
        let (cluster, mut run) = (self.cluster, Supervisor::new(self, folder, watcher));
        let (comms, silence) = run.start(self, scripts, config, |_| {})?;
        let ids = run.gather_ids(self, START_TIMEOUT.max(config.hang_timeout))?;
        run.go(&ids, &comms)?;
        coordinator.iter_mut().for_each(Coordinator::start_clock);
        let timeout = config.hang_timeout.saturating_add(silence).saturating_add(config.jitter());
        let ending = run.watch(timeout, coordinator)?;
        coordinator.iter_mut().for_each(Coordinator::stop_clock);
        if ending == Ending::Cancelled {
            cluster.send_all(|| Command::Interrupt);
            run.workers.stop();
        }
        run.collect(scripts, folder)?;
        // Whatever else went wrong may have been for want of a node that has gone.
        let lost = run.gone.pop_first().filter(|_| ending != Ending::Cancelled);
        let snapshot = Snapshot::take(folder, lost.map_or(ending, |(_, error)| Ending::Failed(error)));
        cluster.send_all(|| Command::Stop);
        snapshot
    }
}

pub(super) struct Supervisor<'a> {
    cluster: &'a Cluster,
    /// The ranks of each node.
    seats: Vec<Vec<Rank>>,
    /// The workers on this node, which is node 0.
    pub workers: Workers<'a>,
    ranks: usize,
    watcher: &'a Watcher<'a>,
    /// The nodes that have gone, and what to say of each.
    gone: BTreeMap<usize, String>,
    /// Those that have been passed on.
    notes: BTreeSet<String>,
}

impl<'a> Supervisor<'a> {
    pub fn new(layout: &WorkerLayout<'a>, folder: &'a Path, watcher: &'a Watcher<'a>) -> Self {
        let (cluster, ranks) =
            (layout.cluster, layout.assignments.iter().map(|assignment| assignment.ranks.len()).sum());
        let workers = Workers::new(layout.tools, folder, cluster.outbox());
        let mut seats = vec![Vec::new(); cluster.nodes()];
        layout.assignments.iter().for_each(|it| seats[it.node].extend(&it.ranks));
        Self { cluster, seats, workers, ranks, watcher, gone: BTreeMap::new(), notes: BTreeSet::new() }
    }

    /// Returns each node's communicators, and for how long a healthy run may be silent. Each script goes through `edit`.
    pub fn start(
        &mut self,
        &WorkerLayout { ref assignments, is_shared, ref torch, .. }: &WorkerLayout<'_>,
        scripts: &Scripts<'_>,
        config: RunConfig,
        edit: fn(&mut Script),
    ) -> Result<(Vec<BTreeSet<CommId>>, Duration), Error> {
        let mut wirings = (assignments.len() < self.ranks).then(|| scripts.wirings());
        let roots = scripts.roots(wirings.is_some());
        let (mut comms, mut silence_ns) = (vec![BTreeSet::new(); self.cluster.nodes()], 0);
        for &Assignment { node, gpu, ref ranks, is_time_sliced } in assignments {
            let mut wiring = |rank: Rank| wirings.as_mut().map(|all| std::mem::take(&mut all[rank.index()]));
            let mut own: Vec<_> = ranks.iter().map(|&rank| scripts.script(rank, wiring(rank))).collect();
            own.iter_mut().for_each(edit);
            silence_ns = own.iter().map(|script| script.longest_compute_ns()).fold(silence_ns, u64::max);
            comms[node].extend(own.iter().flat_map(|script| script.comms.keys()));
            let leads = ranks.iter().flat_map(|rank| &roots[rank.index()]).copied().collect();
            let order = Order { leads, scripts: own, config, gpu, is_time_sliced, torch: torch.clone() };
            let tuning = scripts.tuning(ranks[0].index());
            let first_host = torch.as_ref().map(|torch| torch.host.clone());
            let worker_env = WorkerEnv { tuning, is_shared, is_local: self.cluster.is_local(), first_host };
            match node {
                0 => self.workers.start(&worker_env, &order)?,
                _ => self.cluster.send(node, Command::Start(worker_env, Box::new(order))),
            }
        }
        Ok((comms, Duration::from_nanos(silence_ns)))
    }

    /// Lets the workers run. Each node gets the ids of its own `comms`.
    pub fn go(&mut self, ids: &Ids, comms: &[BTreeSet<CommId>]) -> Result<(), Error> {
        self.workers.go(ids)?;
        for (node, comms) in comms.iter().enumerate().skip(1).filter(|&(node, _)| !self.cluster.is_abandoned(node)) {
            let needed = ids.iter().filter(|&(&root, _)| root == STORE || comms.contains(&root.comm));
            self.cluster.send(node, Command::Go(needed.map(|(&root, id)| (root, id.clone())).collect()));
        }
        Ok(())
    }

    fn gather_ids(&mut self, layout: &WorkerLayout<'_>, timeout: Duration) -> Result<Ids, Error> {
        let mut missing: BTreeMap<_, _> =
            layout.assignments.iter().map(|assignment| (assignment.ranks[0], assignment.node)).collect();
        let (mut ids, start) = (Ids::new(), Instant::now());
        while let Some((&rank, &node)) = missing.first_key_value() {
            match self.next_event().map_err(Error::Start)? {
                Some(Event::Report(rank, Report::Ready(made))) => {
                    ids.extend(made);
                    missing.remove(&rank);
                }
                _ if self.watcher.cancelled.load(Relaxed) => {
                    return Err(Error::Start("interrupted while starting".to_owned()));
                }
                _ if start.elapsed() > timeout => {
                    let host = self.cluster.host(node);
                    return Err(Error::Start(match layout.torch {
                        Some(_) => format!(
                            "rank {rank}, on {host}, could not load torch and open its device within {timeout:?}; raise --hang-timeout"
                        ),
                        None => {
                            format!("rank {rank} could not open its GPU within {timeout:?}; try nvidia-smi on {host}")
                        }
                    }));
                }
                _ => {}
            }
        }
        Ok(ids)
    }

    fn watch(&mut self, timeout: Duration, coordinator: &mut Option<Coordinator<'_>>) -> Result<Ending, Error> {
        let (mut watchdog, mut running, mut polled) =
            (Watchdog::new(timeout, self.cluster.nodes()), self.ranks, Instant::now());
        while running > 0 {
            let event = self.next_event();
            if self.watcher.cancelled.load(Relaxed)
                && (event.is_err() || coordinator.as_mut().is_none_or(Coordinator::gives_up))
            {
                return Ok(Ending::Cancelled);
            }
            match event {
                Err(error) => return Ok(Ending::Failed(error)),
                Ok(Some(Event::Pulse(node, pulse))) => watchdog.pulse(node, pulse),
                Ok(Some(Event::Report(rank, report))) => match report {
                    Report::Ended(Ending::Completed) => running -= 1,
                    Report::Ended(ending) => return Ok(ending),
                    Report::Connecting(comm, ranks) => watchdog.connecting(comm, ranks),
                    Report::Connected(comm) => watchdog.connected(comm),
                    Report::Warning(text) => (self.watcher.on_warning)(&format!("rank {rank}: {text}")),
                    Report::RoundResult(result) => {
                        if let Some(goes_on) =
                            coordinator.as_mut().and_then(|coordinator| coordinator.take(rank, result))
                        {
                            self.cluster.send_all(|| Command::Next(goes_on));
                            self.workers.next(goes_on);
                        }
                        watchdog.moved();
                    }
                    Report::Ready(_) | Report::Note(_) => {}
                },
                Ok(_) => {}
            }
            if running > 0 && polled.elapsed() >= POLL {
                polled = Instant::now();
                watchdog.pulse(0, self.workers.pulse()?);
                (self.watcher.on_progress)(watchdog.ops_completed());
                if watchdog.is_hung() {
                    return Ok(Ending::Hung);
                }
            }
        }
        Ok(Ending::Completed)
    }

    /// Writes the other nodes' records to shards beside this node's own.
    fn collect(&mut self, scripts: &Scripts<'_>, folder: &Path) -> Result<(), Error> {
        self.cluster.send_all(|| Command::Collect);
        let (mut awaited, mut shards) = (BTreeSet::from_iter(1..self.cluster.nodes()), BTreeMap::new());
        while awaited.iter().any(|node| !self.gone.contains_key(node)) {
            match self.next_event() {
                Ok(Some(Event::Collected(node))) => drop(awaited.remove(&node)),
                Ok(Some(Event::Records(rank, entries, ops_completed))) => {
                    let mut write = || {
                        let (shard, groups) = match shards.entry(rank) {
                            btree_map::Entry::Occupied(shard) => (shard.into_mut(), None),
                            btree_map::Entry::Vacant(none) => {
                                (none.insert(ShardWriter::create(folder, scripts.run(), rank)?), Some(scripts.groups()))
                            }
                        };
                        shard.status().add_progress(ops_completed);
                        let groups: Vec<_> = groups.into_iter().flatten().map(Entry::untimed).collect();
                        groups.iter().chain(&entries).try_for_each(|entry| shard.append(entry.t_ns, &entry.record))
                    };
                    write().map_err(Error::records(folder))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The next event, if one comes soon. A failure is an error, which names its rank or its node.
    fn next_event(&mut self) -> Result<Option<Event>, String> {
        let (node, error, is_gone) = match self.cluster.next_event(POLL) {
            Some(Event::Report(rank, Report::Ended(Ending::Failed(error)))) => {
                return Err(format!("rank {rank}: {error}"));
            }
            Some(Event::Report(_, Report::Note(text))) => {
                if self.notes.insert(text.clone()) {
                    (self.watcher.on_warning)(&text);
                }
                return Ok(None);
            }
            Some(Event::Failed(node, error)) => (node, error, false),
            Some(Event::Gone(node, error)) => (node, error, true),
            other => return Ok(other),
        };
        let ranks = match &self.seats[node][..] {
            [] => "no rank".to_owned(),
            [one] => format!("rank {one}"),
            many => format!("ranks {}", commtrace_model::fold_ranks(many)),
        };
        let error = format!("process {node} on {}, with {ranks}: {error}", self.cluster.host(node));
        if is_gone {
            self.gone.insert(node, error.clone());
        }
        Err(error)
    }
}
