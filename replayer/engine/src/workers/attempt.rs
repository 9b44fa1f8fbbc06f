//! A run that expects some of its nodes to be faulty, and after which the others can have another.
//!
//! Where a replay ends at the first failure, this notes whose it was and lets the rest go on. Every wait has a limit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use commtrace_schemas::{Entry, Rank, Record, Trace};

use super::processes::Workers;
use super::supervisor::{POLL, Supervisor, WorkerLayout};
use super::watchdog::{START_TIMEOUT, Watchdog};
use crate::cluster::Cluster;
use crate::protocol::{Command, Event, Ids, Report};
use crate::script::{Script, Scripts};
use crate::{Ending, Error, RunConfig, Watcher, read_shards, shard_folder};

/// Once a rank has failed, its partners wait in vain, so the run ends when nothing has moved for this long.
const AFTER_FAILURE: Duration = Duration::from_secs(3);
/// When half the ranks are ready, the others get so many times as long again, or else a node's time to answer.
const STRAGGLING: u32 = 3;
/// A node gets the hang timeout to answer, and at least this. Its workers take up to four seconds to stop.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(crate) struct Attempt {
    /// Whether all ranks got ready, and were let go.
    pub has_begun: bool,
    /// Whether it ended because nothing moved for the hang timeout.
    pub has_hung: bool,
    /// By rank, when each of its ops completed, in order.
    pub done_ns: Vec<Vec<u64>>,
    pub failures: BTreeMap<Rank, String>,
    /// The nodes on which a rank could not start, and why.
    pub unready: BTreeMap<usize, String>,
    /// The nodes that have gone or do not answer.
    pub lost: BTreeMap<usize, String>,
}

struct Run<'a> {
    cluster: &'a Cluster,
    watcher: &'a Watcher<'a>,
    /// By rank.
    nodes: Vec<usize>,
    /// The ranks that have begun to create a communicator.
    connecting: BTreeSet<Rank>,
    attempt: Attempt,
}

impl WorkerLayout<'_> {
    /// Each assignment must be one rank, in order, and on a node that has not been lost.
    pub fn attempt(&self, scripts: &Scripts<'_>, config: RunConfig, watcher: &Watcher<'_>) -> Result<Attempt, Error> {
        let (cluster, folder) = (self.cluster, shard_folder()?);
        let nodes = Vec::from_iter(self.assignments.iter().map(|assignment| assignment.node));
        let attempt = Attempt { done_ns: vec![Vec::new(); nodes.len()], ..Attempt::default() };
        let mut run = Run { cluster, watcher, nodes, connecting: BTreeSet::new(), attempt };
        let mut supervisor = Supervisor::new(self, folder.path(), watcher);
        let (comms, _) = supervisor.start(self, scripts, config, keep_own_groups)?;
        let patience = config.hang_timeout.max(ANSWER_TIMEOUT);
        if let Some(ids) = run.gather_ids(patience) {
            supervisor.go(&ids, &comms)?;
            run.attempt.has_begun = true;
            run.watch(&supervisor.workers, config.hang_timeout)?;
            // All records are read before any rank is stopped, which could end its partner's op.
            if run.nodes.contains(&0) {
                let trace = Trace::from(read_shards(folder.path())?);
                trace.ranks().for_each(|rank| trace.for_each_record(rank, |entry| run.note(rank, &entry)));
            }
            run.wait_for_answers(run.tell(|| Command::Collect), patience);
        }
        let asked = run.tell(|| Command::Reset);
        supervisor.workers.discard();
        run.wait_for_answers(asked, patience);
        run.attempt.done_ns.iter_mut().for_each(|done_ns| done_ns.sort_unstable());
        Ok(run.attempt)
    }
}

/// No trace is made of such a run, and all groups in every script would grow with the square of the hosts.
fn keep_own_groups(script: &mut Script) {
    let own = script.comms.values().filter_map(|comm| Some((comm.pg_id, script.group(comm.pg_id)?.clone())));
    script.groups = Arc::new(own.collect());
}

impl Run<'_> {
    /// `None` unless all ranks get ready.
    fn gather_ids(&mut self, patience: Duration) -> Option<Ids> {
        let mut missing = BTreeSet::from_iter((0..self.nodes.len() as u32).map(Rank));
        let (mut ids, start, mut limit) = (Ids::new(), Instant::now(), START_TIMEOUT.max(patience));
        while !missing.is_empty() && start.elapsed() < limit {
            match self.next_event() {
                Some(Event::Report(rank, Report::Ready(made))) => {
                    ids.extend(made);
                    missing.remove(&rank);
                    if missing.len() * 2 <= self.nodes.len() {
                        let grace = (start.elapsed() * STRAGGLING).max(patience);
                        limit = limit.min(start.elapsed().saturating_add(grace));
                    }
                }
                _ if self.watcher.cancelled.load(Relaxed) => return None,
                _ => missing.retain(|rank| !self.is_out(self.nodes[rank.index()])),
            }
        }
        for rank in missing {
            let reason = format!("it did not open its device within {:.0} s", limit.as_secs_f64());
            self.attempt.unready.entry(self.nodes[rank.index()]).or_insert(reason);
        }
        self.nodes.iter().all(|&node| !self.is_out(node)).then_some(ids)
    }

    fn watch(&mut self, own: &Workers<'_>, timeout: Duration) -> Result<(), Error> {
        let (mut watchdog, mut polled) = (Watchdog::new(timeout, self.cluster.nodes()), Instant::now());
        let mut ended = BTreeSet::new();
        while ended.len() < self.nodes.len() && !self.watcher.cancelled.load(Relaxed) {
            match self.next_event() {
                Some(Event::Pulse(node, pulse)) => watchdog.pulse(node, pulse),
                Some(Event::Report(_, Report::Connected(_))) => watchdog.moved(),
                Some(Event::Report(rank, Report::Connecting(..))) => drop(self.connecting.insert(rank)),
                Some(Event::Report(rank, Report::Ended(_))) => drop(ended.insert(rank)),
                _ => {}
            }
            if polled.elapsed() >= POLL {
                polled = Instant::now();
                watchdog.pulse(0, own.pulse()?);
                let Attempt { failures, unready, lost, .. } = &self.attempt;
                let has_failed = !(failures.is_empty() && unready.is_empty() && lost.is_empty());
                if watchdog.still_for() > if has_failed { timeout.min(AFTER_FAILURE) } else { timeout } {
                    self.attempt.has_hung = !has_failed;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Gives a command to the other nodes that have ranks, and returns those.
    fn tell(&self, command: impl Fn() -> Command) -> BTreeSet<usize> {
        let asked = self.nodes.iter().copied().filter(|node| *node > 0 && !self.attempt.lost.contains_key(node));
        let asked = BTreeSet::from_iter(asked);
        asked.iter().for_each(|&node| self.cluster.send(node, command()));
        asked
    }

    /// Reads until those nodes have answered and no event is left. What ranks report meanwhile is of no account.
    fn wait_for_answers(&mut self, mut awaited: BTreeSet<usize>, timeout: Duration) {
        let mut heard = Instant::now();
        while heard.elapsed() < timeout {
            match self.cluster.next_event(if awaited.is_empty() { Duration::ZERO } else { POLL }) {
                Some(Event::Records(rank, entries, _)) => entries.iter().for_each(|entry| self.note(rank, entry)),
                Some(Event::Collected(node) | Event::Cleared(node)) => {
                    heard = Instant::now();
                    awaited.remove(&node);
                }
                Some(Event::Gone(node, reason)) => {
                    awaited.remove(&node);
                    self.lose(node, reason);
                }
                None if awaited.is_empty() => break,
                _ => {}
            }
        }
        awaited.into_iter().for_each(|node| self.lose(node, format!("it did not answer for {timeout:?}")));
    }

    fn note(&mut self, rank: Rank, entry: &Entry) {
        if let (Record::Done(done), Some(times)) = (&entry.record, self.attempt.done_ns.get_mut(rank.index())) {
            times.extend(done.done_ns);
        }
    }

    fn lose(&mut self, node: usize, reason: String) {
        if !self.cluster.is_abandoned(node) {
            self.cluster.abandon(node);
            self.attempt.lost.insert(node, reason);
        }
    }

    fn is_out(&self, node: usize) -> bool {
        self.attempt.unready.contains_key(&node) || self.attempt.lost.contains_key(&node)
    }

    /// The next event, if one comes soon, with any failure in it noted.
    fn next_event(&mut self) -> Option<Event> {
        let event = self.cluster.next_event(POLL)?;
        match &event {
            Event::Report(rank, Report::Ended(Ending::Failed(error))) => {
                let node = *self.nodes.get(rank.index())?;
                match self.connecting.contains(rank) {
                    true => self.attempt.failures.entry(*rank).or_insert_with(|| error.clone()),
                    false => self.attempt.unready.entry(node).or_insert_with(|| error.clone()),
                };
            }
            Event::Failed(node, error) if !self.cluster.is_abandoned(*node) => {
                self.attempt.unready.entry(*node).or_insert_with(|| error.clone());
            }
            Event::Gone(node, reason) => self.lose(*node, reason.clone()),
            _ => {}
        }
        Some(event)
    }
}
