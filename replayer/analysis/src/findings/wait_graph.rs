//! Who waits for whom in a job that stopped, folded so that a thousand ranks make a few nodes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use commtrace_model::{Blocked, CallId, Job, Selection, StepRange, custom, simulate_past};
use commtrace_schemas::{Rank, Site};

use super::case::{Case, Spot};
use super::evidence::Evidence;
use super::{Finding, stalls, threads, with_case, words};

#[derive(Debug, Default)]
pub struct WaitGraph {
    /// Those nearest to the cause come first.
    pub nodes: Vec<Node>,
    /// From a node to one that it waits for.
    pub edges: BTreeSet<(usize, usize)>,
}

/// Ranks that do the same, equally far from the cause.
#[derive(Debug)]
pub struct Node {
    /// How many waits lie between these ranks and the end of their chain.
    pub depth: usize,
    pub is_culprit: bool,
    pub ranks: Vec<Rank>,
    /// The op in which they wait, or else how they ended.
    pub doing: String,
    pub site: Option<Site>,
    /// The groups of those ops.
    pub groups: BTreeSet<String>,
}

impl Finding {
    /// Each rank's call at the point where the ranks part. It may be the place after a rank's last call.
    pub fn parting(&self) -> &[(Rank, CallId)] {
        &self.anchors
    }
}

/// By rank, the calls that it is known never to have got through, in order.
pub fn unfinished(job: &Job) -> Vec<Vec<CallId>> {
    let evidence = (!job.finished()).then(|| Evidence::of(job));
    job.ranks.iter().map(|it| evidence.as_ref().map_or_else(Vec::new, |all| all.unfinished(it.rank).to_vec())).collect()
}

/// `culprits` is in ascending order.
pub fn of(job: &Job, culprits: &[Rank]) -> WaitGraph {
    with_case(job, Selection::distinct(job, StepRange::default()), |case| of_case(case, culprits))
}

fn of_case(case: Case<'_>, culprits: &[Rank]) -> WaitGraph {
    let all_blocked = threads::at_work(case, &simulate_past(case.plan, case.evidence).all_blocked).into_owned();

    // A rank may wait in several ops at once. It is shown in the first.
    let mut places = BTreeMap::<Rank, (Option<CallId>, &Blocked)>::new();
    for blocked in &all_blocked {
        for &(rank, call) in &blocked.present {
            let place = places.entry(rank).or_insert((call, blocked));
            *place = if call < place.0 { (call, blocked) } else { *place };
        }
    }
    let sides = |blocked: &Blocked| {
        let is_first = |&&(rank, call): &&(Rank, _)| places[&rank].0 == call;
        let waiters = Vec::from_iter(blocked.present.iter().filter(is_first).map(|&(rank, _)| rank));
        // Ranks that have all come, and disagree, wait for each other.
        let awaited = if blocked.absent.is_empty() { waiters.clone() } else { blocked.absent_ranks() };
        (waiters, awaited)
    };
    let links = Vec::from_iter(all_blocked.iter().map(sides).filter(|(waiters, _)| !waiters.is_empty()));
    let ends = links.iter().flat_map(|(_, awaited)| awaited).filter(|rank| !places.contains_key(rank));
    let roots = culprits.iter().filter(|_| !links.is_empty()).chain(ends).copied();

    let mut alike = BTreeMap::<_, (Vec<Rank>, BTreeSet<String>)>::new();
    for (rank, depth) in depths(&links, roots, places.keys().copied()) {
        let (is_culprit, place) = (culprits.binary_search(&rank).is_ok(), places.get(&rank));
        let (doing, site) = match place {
            Some(&(Some(call), _)) => (waits_in(case, (rank, call), is_culprit), case.site((rank, call))),
            Some(_) => ("creates a group".to_owned(), None),
            None => elsewhere(case, rank),
        };
        let (ranks, groups) = alike.entry((depth, !is_culprit, doing, site)).or_default();
        ranks.push(rank);
        groups.extend(place.map(|(_, it)| case.group_name(case.plan.comm(it.reason.comm(case.plan)).pg_id)));
    }
    let mut nodes = Vec::from_iter(alike.into_iter().map(|((depth, is_innocent, doing, site), (ranks, groups))| {
        Node { depth, is_culprit: !is_innocent, ranks, doing, site, groups }
    }));
    nodes.sort_by_key(|node| (node.depth, !node.is_culprit, node.ranks[0]));
    let members = nodes.iter().enumerate().flat_map(|(at, node)| node.ranks.iter().map(move |&rank| (rank, at)));
    let (node_of, mut edges) = (BTreeMap::from_iter(members), BTreeSet::new());
    for (waiters, awaited) in &links {
        let [from, to] = [waiters, awaited].map(|ranks| BTreeSet::from_iter(ranks.iter().map(|rank| node_of[rank])));
        edges.extend(from.iter().flat_map(|&from| to.iter().map(move |&to| (from, to))).filter(|(a, b)| a != b));
    }
    WaitGraph { nodes, edges }
}

/// How far each rank is from a root, against the direction of the waits. One that reaches none becomes a root.
fn depths(
    links: &[(Vec<Rank>, Vec<Rank>)],
    roots: impl Iterator<Item = Rank>,
    mut rest: impl Iterator<Item = Rank>,
) -> BTreeMap<Rank, usize> {
    let mut awaited_in = BTreeMap::<_, Vec<usize>>::new();
    for (at, (_, awaited)) in links.iter().enumerate() {
        awaited.iter().for_each(|&rank| awaited_in.entry(rank).or_default().push(at));
    }
    let (mut depths, mut is_followed) = (BTreeMap::new(), vec![false; links.len()]);
    let mut queue = VecDeque::from_iter(roots.map(|rank| (rank, 0)));
    while let Some((rank, depth)) = queue.pop_front().or_else(|| Some((rest.next()?, 0))) {
        if depths.contains_key(&rank) {
            continue;
        }
        depths.insert(rank, depth);
        for &at in awaited_in.get(&rank).into_iter().flatten() {
            if !std::mem::replace(&mut is_followed[at], true) {
                queue.extend(links[at].0.iter().map(|&waiter| (waiter, depth + 1)));
            }
        }
    }
    depths
}

/// Bystanders' messages are told apart by kind alone, or each would have a node for its peer.
fn waits_in(case: Case<'_>, spot: Spot, is_culprit: bool) -> String {
    let call = match case.first_op(spot).filter(|op| op.kind.is_p2p() && !is_culprit) {
        Some(op) => custom::name(&op).to_owned(),
        None => case.ops(spot).unwrap_or_else(|| case.what(spot)),
    };
    format!("in {call}")
}

fn elsewhere(case: Case<'_>, rank: Rank) -> (String, Option<Site>) {
    let history = case.job.rank(rank);
    let site = Site::of(stalls::standing(history)).or_else(|| Site::of(&history.end.traceback));
    (format!("{}, in no op", words::ending(history)), site)
}
