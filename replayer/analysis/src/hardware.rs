//! Whose hardware a hang or a slow transfer points to: the hosts at a link's ends, and what each knows of itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use commtrace_model::{History, Job, Link};
use commtrace_schemas::{Health, Rank};

use crate::{count, list};

/// The Xid errors that NVIDIA's catalogue puts down to a GPU, its memory, its bus or its firmware, and never to a program.
const HARDWARE_XIDS: [u32; 11] = [48, 62, 64, 74, 79, 92, 94, 95, 119, 120, 140];

/// A host or, in a job that has only one, a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Node<'a> {
    Host(&'a str),
    Rank(Rank),
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(name) => f.write_str(name),
            Self::Rank(rank) => write!(f, "rank {rank}"),
        }
    }
}

pub(crate) struct Nodes<'a> {
    job: &'a Job,
    pub has_hosts: bool,
}

impl<'a> Nodes<'a> {
    pub fn of(job: &'a Job) -> Self {
        let mut hosts = job.ranks.iter().filter_map(|history| history.process.host.as_ref());
        Self { job, has_hosts: hosts.next().is_some_and(|first| hosts.any(|host| host != first)) }
    }

    pub fn node(&self, rank: Rank) -> Node<'a> {
        self.job.rank(rank).process.host.as_deref().filter(|_| self.has_hosts).map_or(Node::Rank(rank), Node::Host)
    }

    pub fn ends(&self, link: &Link) -> [Node<'a>; 2] {
        [link.from, link.to].map(|rank| self.node(rank))
    }

    /// `rank 2 on node7`.
    pub fn place(&self, rank: Rank) -> String {
        match self.node(rank) {
            Node::Host(host) => format!("rank {rank} on {host}"),
            node => node.to_string(),
        }
    }

    /// The nodes that are at an end of each of these links, if each is so with several others.
    pub fn in_common(&self, links: &[&Link]) -> BTreeSet<Node<'a>> {
        let mut partners = BTreeMap::<_, BTreeSet<_>>::new();
        for [from, to] in links.iter().map(|link| self.ends(link)) {
            partners.entry(from).or_default().insert(to);
            partners.entry(to).or_default().insert(from);
        }
        let most = partners.values().map(BTreeSet::len).max().unwrap_or(0).max(2);
        let hubs = BTreeSet::from_iter(partners.into_iter().filter(|(_, it)| it.len() == most).map(|(node, _)| node));
        let has_one = |link: &&Link| self.ends(link).iter().filter(|end| hubs.contains(end)).count() == 1;
        if links.iter().all(has_one) { hubs } else { BTreeSet::new() }
    }

    /// The ranks at these links' ends that are on `nodes`, or all of them if there is none.
    pub fn ranks_at(&self, links: &[&Link], nodes: &BTreeSet<Node<'a>>) -> Vec<Rank> {
        let ends = links.iter().flat_map(|link| [link.from, link.to]);
        Vec::from_iter(BTreeSet::from_iter(ends.filter(|&it| nodes.is_empty() || nodes.contains(&self.node(it)))))
    }

    /// The ends of these links of whose ranks `is_faulty` holds, if each link has just one such.
    pub fn faulty_ends(&self, links: &[&Link], is_faulty: impl Fn(Rank) -> bool) -> BTreeSet<Node<'a>> {
        let end = |link: &&Link| match [link.from, link.to].map(&is_faulty) {
            [true, false] => Some(self.node(link.from)),
            [false, true] => Some(self.node(link.to)),
            _ => None,
        };
        links.iter().map(end).collect::<Option<_>>().unwrap_or_default()
    }
}

pub(crate) fn names(nodes: &BTreeSet<Node<'_>>) -> String {
    crate::why::listed(list(&Vec::from_iter(nodes.iter().map(ToString::to_string))), nodes.len(), "host")
}

/// As it was at the rank's end.
pub(crate) fn health(history: &History) -> Option<&Health> {
    history.hardware.health().next_back().map(|(_, health)| health)
}

pub(crate) fn has_nic_down(history: &History) -> bool {
    health(history).is_some_and(|health| health.nics.iter().any(|nic| nic.is_down))
}

pub(crate) fn has_nic_errors(history: &History) -> bool {
    health(history).is_some_and(|health| health.nics.iter().any(|nic| nic.errors > 0))
}

pub(crate) fn has_broken_gpu(history: &History) -> bool {
    health(history).is_some_and(|it| it.ecc_errors > 0 || it.xids.iter().any(|xid| HARDWARE_XIDS.contains(xid)))
}

/// What is amiss with a rank's GPU and with its host's interfaces, a line each.
pub(crate) fn complaints(history: &History) -> Vec<String> {
    let Some(Health { nics, xids, ecc_errors, .. }) = health(history) else { return Vec::new() };
    let (rank, host) = (history.rank, history.process.host.clone());
    let (host, mut lines) = (host.unwrap_or_else(|| format!("rank {rank}'s host")), Vec::new());
    let xids = Vec::from_iter(BTreeSet::from_iter(xids).iter().map(ToString::to_string));
    lines.extend((!xids.is_empty()).then(|| format!("rank {rank}'s GPU on {host} reported Xid {}", list(&xids))));
    let ecc = || format!("rank {rank}'s GPU on {host} had {}", count(*ecc_errors as usize, "uncorrected ECC error"));
    lines.extend((*ecc_errors > 0).then(ecc));
    for nic in nics {
        lines.extend(nic.is_down.then(|| format!("{} on {host} is down", nic.name)));
        let errors = || format!("{} on {host} counted {}", nic.name, count(nic.errors as usize, "error"));
        lines.extend((nic.errors > 0).then(errors));
    }
    lines
}
