//! Narrows a hang on which all ranks agree down to a link or a host.
//!
//! Each end of a connection has counted its chunks. Where the sender has offered one, the receiver has asked for it, and
//! it has not come, the path between them is at fault. Where nothing is on its way, hosts wait for each other, and the one
//! that waits for no other has stopped by itself: as a receiver if it has data that its GPU has not read, and else as a
//! sender. Without counters, a host's own word on its GPU and its interfaces is all that there is.

use std::collections::BTreeSet;

use commtrace_model::{History, Link};
use commtrace_schemas::{EndState, Flow, Links, Origin, Rank, Throttle};
use serde::Serialize;

use super::case::Case;
use super::{FaultIn, Finding, Kind, words};
use crate::hardware::{self, Node, Nodes, names};
use crate::{count, list};

const MOST_LINES: usize = 6;
const OF_A_PATH: &str = "Check the cables, the switch ports and the NICs between these hosts. \
    `replay --find-slow` on the same hosts tries them again.";
const OF_A_HOST: &str = "Read dmesg on this host, check its NIC, cable and GPUs, and restart the job without it.";
const OF_AN_END: &str = "Look at this host's GPUs: for a kernel ahead of the op that never ends, for Xid errors in \
    dmesg, and at its NVLinks.";
const FLAG: &str = "record with --nccl-direct, or COMMTRACE_NCCL_DIRECT=1, to see between which ranks the data stops";

/// A direction in which data has stopped.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct StuckLink {
    pub from: Rank,
    pub to: Rank,
    pub from_host: Option<String>,
    pub to_host: Option<String>,
    pub at: StuckAt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StuckAt {
    Sender,
    Path,
    Receiver,
}

struct Verdict {
    culprits: Vec<Rank>,
    sentence: String,
    advice: &'static str,
    fault_in: FaultIn,
    is_proved: bool,
    links: Vec<StuckLink>,
}

/// Narrows the first finding down, and adds what the hosts know.
pub(super) fn remark(case: Case<'_>, findings: &mut [Finding]) {
    let Some(first) = findings.first_mut().filter(|it| it.fault_in != FaultIn::Code) else { return };
    let nodes = Nodes::of(case.job);
    let is_unexplained = first.kind == Kind::UnexplainedHang && !first.culprits.is_empty();
    let is_waiting =
        first.kind == Kind::Interrupted && case.job.ranks.iter().any(|it| it.end.state == EndState::Stalled);
    let links =
        if is_unexplained || is_waiting { case.job.links(|rank, all| still(case, rank, all)) } else { Vec::new() };
    let otherwise = || by_health(case, &nodes).or_else(|| at_an_end(case, &nodes, &links));
    if let Some(verdict) = on_a_path(case, &nodes, &links).or_else(|| is_unexplained.then(otherwise)?) {
        let Verdict { culprits, sentence, advice, fault_in, is_proved, links } = verdict;
        if is_waiting {
            *first = Finding::new(Kind::Waiting, [], "The job is waiting for the network.".to_owned());
        }
        first.message += &format!(" {sentence}");
        *first = Finding { culprits, advice, fault_in, links, ..first.clone().proved_if(is_proved) };
    } else if is_unexplained && nodes.has_hosts && lacks_counters(case, first) {
        first.details.push(FLAG.to_owned());
    }
    if first.is_error() || first.kind == Kind::Waiting {
        add_complaints(case, first);
    }
}

fn lacks_counters(case: Case<'_>, finding: &Finding) -> bool {
    let is_on_device = finding.key.is_some_and(|key| !case.job.runs_on_host(key.pg_id));
    let has_any = case.job.ranks.iter().any(|history| history.hardware.links().next().is_some());
    case.job.run.origin == Origin::Recorded && is_on_device && !has_any
}

fn add_complaints(case: Case<'_>, finding: &mut Finding) {
    let culprits = || finding.culprits.iter().map(|&rank| case.job.rank(rank));
    if !finding.culprits.is_empty() && culprits().all(hardware::has_broken_gpu) {
        finding.fault_in = FaultIn::Host;
    }
    let throttled = |history: &History| {
        let (_, clocks) = history.gpu_clocks.last()?;
        let reasons = clocks.throttle.iter().filter(|it| matches!(it, Throttle::Thermal | Throttle::Hardware));
        let reasons = Some(list(&Vec::from_iter(reasons.map(ToString::to_string)))).filter(|it| !it.is_empty())?;
        Some(format!("rank {}'s GPU ran at {} MHz, with {reasons} throttling", history.rank, clocks.sm_mhz))
    };
    let (lines, mut seen) = (culprits().chain(&case.job.ranks).flat_map(hardware::complaints), BTreeSet::new());
    let lines = lines.chain(culprits().filter_map(throttled)).filter(|line| seen.insert(line.clone()));
    let lines = Vec::from_iter(lines.take(MOST_LINES));
    finding.details.splice(..0, lines);
}

/// The flows as they stood still last. A receiver's count only if it was stuck by then, or it may have gone on since.
fn still(case: Case<'_>, history: &History, records: &[(u64, &Links)]) -> Vec<Flow> {
    let Some((t_ns, links)) = records.iter().rfind(|(_, links)| links.is_still) else { return Vec::new() };
    let stuck_ns = case.evidence.unfinished(history.rank).first().and_then(|&call| history.call(call).t_ns());
    let is_current = stuck_ns.is_some_and(|stuck_ns| stuck_ns <= *t_ns);
    links.flows.iter().filter(|flow| flow.is_send || is_current).cloned().collect()
}

fn offered(sent: &Flow) -> u64 {
    sent.posted.saturating_add(sent.held)
}

/// Whether the sender has data of which it cannot get rid.
fn is_backed_up(link: &Link) -> bool {
    link.sent.as_ref().is_some_and(|sent| offered(sent) > sent.done)
}

/// Whether the receiver has used all that it got, and asks for more.
fn is_starved(link: &Link) -> bool {
    link.received.as_ref().is_some_and(|it| it.posted > it.done && it.held == 0)
}

fn stuck(case: Case<'_>, links: &[&Link], at: StuckAt) -> Vec<StuckLink> {
    let host = |rank: Rank| case.job.rank(rank).process.host.clone();
    let ends = BTreeSet::from_iter(links.iter().map(|link| (link.from, link.to)));
    ends.into_iter().map(|(from, to)| StuckLink { from, to, from_host: host(from), to_host: host(to), at }).collect()
}

fn on_a_path(case: Case<'_>, nodes: &Nodes<'_>, links: &[Link]) -> Option<Verdict> {
    let backed_up =
        BTreeSet::from_iter(links.iter().filter(|link| is_backed_up(link)).map(|link| nodes.node(link.from)));
    // A channel's messages and its collectives are counted together, so a receiver may have asked for another chunk than
    // that which is offered. It then has some unread, and no reason not to read them.
    let is_lost = |link: &&Link| {
        let is_due = |(sent, received): (&Flow, &Flow)| offered(sent).min(received.posted) > received.done;
        link.sent.as_ref().zip(link.received.as_ref()).is_some_and(is_due)
            && (is_starved(link) || backed_up.contains(&nodes.node(link.to)))
    };
    let lost = Some(Vec::from_iter(links.iter().filter(is_lost))).filter(|lost| !lost.is_empty())?;
    let down = nodes.faulty_ends(&lost, |rank| hardware::has_nic_down(case.job.rank(rank)));
    let blamed = if down.is_empty() { nodes.in_common(&lost) } else { down };
    let links = stuck(case, &lost, StuckAt::Path);
    let mut ways = Vec::from_iter(
        links.iter().take(3).map(|it| format!("from {} to {}", nodes.place(it.from), nodes.place(it.to))),
    );
    ways.extend(
        links.len().checked_sub(3).filter(|&more| more > 0).map(|more| format!("on {}", count(more, "more link"))),
    );
    let (whose, advice) = match blamed.is_empty() {
        true => ("Both ends were ready, so the fault is in the path between them".to_owned(), OF_A_PATH),
        false => (format!("The fault is in the network connection of {}", names(&blamed)), OF_A_HOST),
    };
    let sentence = format!("Data that was sent {} has not arrived. {whose}.", list(&ways));
    let culprits = nodes.ranks_at(&lost, &blamed);
    Some(Verdict { culprits, sentence, advice, fault_in: FaultIn::Host, is_proved: true, links })
}

fn at_an_end(case: Case<'_>, nodes: &Nodes<'_>, links: &[Link]) -> Option<Verdict> {
    let (mut waiting, mut awaited) = (BTreeSet::new(), BTreeSet::new());
    for (link, [from, to]) in links.iter().map(|link| (link, nodes.ends(link))).filter(|(_, [from, to])| from != to) {
        for (waiter, other) in
            [is_starved(link).then_some((to, from)), is_backed_up(link).then_some((from, to))].into_iter().flatten()
        {
            waiting.insert(waiter);
            awaited.insert(other);
        }
    }
    // Of a host whose counters are not current, nothing is known.
    let known =
        BTreeSet::from_iter(links.iter().filter(|link| link.received.is_some()).map(|link| nodes.node(link.to)));
    let roots = Some(&(&awaited - &waiting) & &known).filter(|roots| (1..=waiting.len()).contains(&roots.len()))?;
    let is_unread = |link: &&Link| {
        roots.contains(&nodes.node(link.to))
            && (is_backed_up(link) || link.received.as_ref().is_some_and(|it| it.held > 0))
    };
    let unread = Vec::from_iter(links.iter().filter(is_unread));
    let unsent = Vec::from_iter(links.iter().filter(|link| roots.contains(&nodes.node(link.from)) && is_starved(link)));
    let how = match unread.first() {
        Some(link) => format!("{} does not read what {} has sent it", nodes.place(link.to), nodes.place(link.from)),
        None => {
            format!("{} has not sent what {} waits for", nodes.place(unsent.first()?.from), nodes.place(unsent[0].to))
        }
    };
    let sentence = format!("The network has lost nothing, and the others wait for {}: {how}.", names(&roots));
    let links = [stuck(case, &unread, StuckAt::Receiver), stuck(case, &unsent, StuckAt::Sender)].concat();
    let culprits = ranks_on(case, nodes, &roots);
    Some(Verdict { culprits, sentence, advice: OF_AN_END, fault_in: FaultIn::Unknown, is_proved: false, links })
}

fn ranks_on(case: Case<'_>, nodes: &Nodes<'_>, wanted: &BTreeSet<Node<'_>>) -> Vec<Rank> {
    case.job.ranks.iter().map(|history| history.rank).filter(|&rank| wanted.contains(&nodes.node(rank))).collect()
}

fn by_health(case: Case<'_>, nodes: &Nodes<'_>) -> Option<Verdict> {
    let those = |is_faulty: fn(&History) -> bool, what: &'static str| {
        let ranks = Vec::from_iter(case.job.ranks.iter().filter(|it| is_faulty(it)).map(|it| it.rank));
        (1..case.job.ranks.len()).contains(&ranks.len()).then_some((ranks, what))
    };
    let (culprits, what) = those(hardware::has_broken_gpu, "A GPU has failed")
        .or_else(|| those(hardware::has_nic_down, "A network interface has gone down").filter(|_| nodes.has_hosts))?;
    let blamed = BTreeSet::from_iter(culprits.iter().map(|&rank| nodes.node(rank)));
    let place =
        if nodes.has_hosts { format!("on {}", names(&blamed)) } else { format!("under {}", words::ranks(&culprits)) };
    let sentence = format!("{what} {place}.");
    Some(Verdict {
        culprits,
        sentence,
        advice: OF_A_HOST,
        fault_in: FaultIn::Host,
        is_proved: false,
        links: Vec::new(),
    })
}
