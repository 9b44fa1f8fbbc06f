//! Which node runs which ranks. Ranks that shared a host in the job share one again, or else an op that ran over
//! NVLink would be measured over the network.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::Job;
use commtrace_schemas::Rank;
use indexmap::IndexMap;

use super::Cluster;
use crate::workers::ranks_of;

/// The labels of a job that has copies of ranks, which name their originals' hosts.
const COPIED: [&str; 2] = ["rescaled_from_ranks", "copied_ranks"];

/// In the order of each host's first member.
type ByHost<T> = IndexMap<String, Vec<T>>;

impl Cluster {
    /// The ranks of each node. Rank 0 is on node 0, where torch's store listens.
    pub(crate) fn seats(&self, job: &Job) -> Vec<Vec<Rank>> {
        let (nodes, recorded) = (Vec::from_iter(0..self.nodes()), recorded_hosts(job));
        let mut seats = vec![Vec::new(); nodes.len()];
        let Some(recorded) = recorded.filter(|_| nodes.len() > 1) else {
            deal(&Vec::from_iter(job.ranks.iter().map(|history| history.rank)), &nodes, &mut seats);
            return seats;
        };
        let mut hosts = ByHost::new();
        nodes.iter().for_each(|&node| hosts.entry(self.host(node)).or_default().push(node));
        let mut even = seats.clone();
        deal(&flat(&recorded), &flat(&hosts), &mut even);
        if recorded.len() != hosts.len() {
            return even;
        }
        pair(&recorded, &hosts).for_each(|(ranks, nodes)| deal(ranks, nodes, &mut seats));
        let is_as_even = seats.iter().map(Vec::len).eq(even.iter().map(Vec::len));
        if is_as_even || self.has_gpus_for(&seats, &hosts) || !self.has_gpus_for(&even, &hosts) { seats } else { even }
    }

    fn has_gpus_for(&self, seats: &[Vec<Rank>], hosts: &ByHost<usize>) -> bool {
        let gpus = self.gpus();
        hosts.values().all(|nodes| {
            let uuids = BTreeSet::from_iter(nodes.iter().flat_map(|&node| &gpus[node]).flat_map(|it| it.uuids()));
            nodes.iter().map(|&node| seats[node].len()).sum::<usize>() <= uuids.len()
        })
    }
}

/// Whether the job's processes and devices are each rank's own.
pub(crate) fn is_as_recorded(job: &Job) -> bool {
    !COPIED.iter().any(|&label| job.run.labels.contains_key(label))
}

/// For each of a host's ranks, how many of them come before it by the index of their recorded GPU.
pub(crate) fn gpu_order(job: &Job, ranks: impl Iterator<Item = Rank>) -> BTreeMap<Rank, usize> {
    let mut ranks = Vec::from_iter(ranks);
    let index = |rank: Rank| job.rank(rank).device.as_ref()?.index;
    let indices = BTreeSet::from_iter(ranks.iter().filter_map(|&rank| index(rank)));
    if is_as_recorded(job) && indices.len() == ranks.len() {
        ranks.sort_by_key(|&rank| index(rank));
    }
    ranks.into_iter().zip(0..).collect()
}

/// `None` unless the trace has every rank's.
fn recorded_hosts(job: &Job) -> Option<ByHost<Rank>> {
    let mut hosts = ByHost::new();
    for history in &job.ranks {
        hosts.entry(history.process.host.clone()?).or_default().push(history.rank);
    }
    (is_as_recorded(job) && !hosts.is_empty()).then_some(hosts)
}

/// Each recorded host's ranks, with the nodes of one host: the first with the first, then those of the same name, and
/// then the rest in order.
fn pair<'a>(recorded: &'a ByHost<Rank>, hosts: &'a ByHost<usize>) -> impl Iterator<Item = (&'a [Rank], &'a [usize])> {
    let is_later = |index: Option<usize>| index.is_some_and(|index| index > 0);
    let is_same = move |name: &String| is_later(recorded.get_index_of(name)) && is_later(hosts.get_index_of(name));
    let mut others = hosts.iter().filter(move |(name, _)| !is_same(name)).map(|(_, nodes)| nodes);
    recorded.iter().filter_map(move |(name, ranks)| {
        Some((&ranks[..], &if is_same(name) { hosts.get(name) } else { others.next() }?[..]))
    })
}

fn flat<T: Copy>(hosts: &ByHost<T>) -> Vec<T> {
    hosts.values().flatten().copied().collect()
}

/// Gives the nodes equal runs of the ranks.
fn deal(ranks: &[Rank], nodes: &[usize], seats: &mut [Vec<Rank>]) {
    for (place, &node) in nodes.iter().enumerate() {
        seats[node] = ranks[ranks_of(place, nodes.len(), ranks.len())].to_vec();
    }
}
