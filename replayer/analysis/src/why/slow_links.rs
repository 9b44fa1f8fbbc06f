//! `slow_transfers`, where one link is slower than its like. It slows every op of its group, so no op stands out.
//!
//! A byte's cost on a link is the lesser of two times: that for which the sender had data under way, and that for which
//! the receiver was asking for some. Behind a slow link only receivers wait, and before it only senders. A socket takes
//! data long before it is sent, so a sender also counts as busy while its host's transmit queues are.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::{History, Link, Participant};
use commtrace_schemas::{Flow, Links, Rank};
use rustc_hash::FxHashMap;

use super::edit::Edit;
use super::{Kind, Study};
use crate::hardware::{self, Node, Nodes, names};
use crate::quantile::{lower_median, median};

/// A byte must cost this many times what it does on like links.
const LEAST_RATIO: f64 = 2.0;
/// A link that has carried less, or that is busy for a smaller share of the time, holds nothing up.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_BUSY: f64 = 0.05;
/// Ranks write their counters at different times, so each one's are scaled to this stretch.
const STRETCH_NS: f64 = 1e12;

struct Measured<'a> {
    link: &'a Link,
    /// Links are alike if their chunks are of much the same size.
    like: u32,
    ns_a_byte: f64,
    queued_ns_a_byte: f64,
    bytes_a_ns: f64,
    usual_ns_a_byte: f64,
}

impl Measured<'_> {
    fn ratio(&self) -> f64 {
        self.ns_a_byte / self.usual_ns_a_byte
    }

    fn busy_share(&self) -> f64 {
        self.ns_a_byte * self.bytes_a_ns
    }
}

/// Of some records with their times, the last before the study's steps and the first after them, or else the nearest.
fn around<T: Copy>(study: &Study<'_>, rank: Rank, records: &[(u64, T)]) -> Option<[(u64, T); 2]> {
    let steps = study.spans_ns[rank.index()].as_ref()?;
    let before = *records.get(records.partition_point(|&(t_ns, _)| t_ns <= steps.start).saturating_sub(1))?;
    let after = *records.iter().find(|(t_ns, _)| *t_ns >= steps.end).or(records.last())?;
    (before.0 < after.0).then_some([before, after])
}

/// What each connection would have done in [`STRETCH_NS`] of the study's steps.
fn flows(study: &Study<'_>, history: &History, records: &[(u64, &Links)]) -> Vec<Flow> {
    let Some([(from_ns, before), (to_ns, after)]) = around(study, history.rank, records) else { return Vec::new() };
    let (before, scale) = (Flow::over_channels(&before.flows), STRETCH_NS / (to_ns - from_ns) as f64);
    let before = FxHashMap::from_iter(before.iter().map(|it| ((it.from, it.to, it.is_send), it)));
    let since = |flow: Flow| {
        let before = before.get(&(flow.from, flow.to, flow.is_send));
        let more = |of: fn(&Flow) -> u64| of(&flow).saturating_sub(before.map_or(0, |it| of(it)));
        let [bytes, busy_ns, done] = [more(|it| it.bytes), more(|it| it.busy_ns), more(|it| it.done)];
        let is_used = bytes >= LEAST_BYTES;
        let [bytes, busy_ns, done] = [bytes, busy_ns, done].map(|it| (it as f64 * scale) as u64);
        is_used.then_some(Flow { bytes, busy_ns, done, ..flow })
    };
    Flow::over_channels(&after.flows).into_iter().filter_map(since).collect()
}

/// For how long packets would have waited on a rank's host in that stretch.
fn queued_ns(study: &Study<'_>, rank: Rank) -> Option<f64> {
    let records = study.job.rank(rank).hardware.health().filter_map(|(t_ns, it)| Some((t_ns, it.queued_ns?)));
    let [(from_ns, before), (to_ns, after)] = around(study, rank, &Vec::from_iter(records))?;
    Some(after.saturating_sub(before) as f64 * STRETCH_NS / (to_ns - from_ns) as f64)
}

fn measure<'a>(study: &Study<'_>, nodes: &Nodes<'_>, links: &'a [Link]) -> Vec<Measured<'a>> {
    // By node: the bytes that it has sent, and how long packets have waited.
    let mut hosts = BTreeMap::<Node<'_>, (f64, Option<f64>)>::new();
    for (link, sent) in links.iter().filter_map(|link| Some((link, link.sent.as_ref()?))) {
        let queued = || queued_ns(study, link.from).filter(|_| nodes.has_hosts);
        hosts.entry(nodes.node(link.from)).or_insert_with(|| (0.0, queued())).0 += sent.bytes as f64;
    }
    let of_link = |link: &'a Link| {
        let (sent, received) = link.sent.as_ref().zip(link.received.as_ref())?;
        let cost = |flow: &Flow| flow.busy_ns as f64 / flow.bytes.max(1) as f64;
        let (host_bytes, queued_ns) = hosts[&nodes.node(link.from)];
        let queued_ns_a_byte = queued_ns.unwrap_or(0.0) / host_bytes.max(1.0);
        Some(Measured {
            link,
            like: sent.bytes.checked_div(sent.done)?.saturating_mul(3).checked_ilog2()? / 2,
            ns_a_byte: cost(sent).max(queued_ns_a_byte).min(cost(received)),
            queued_ns_a_byte,
            bytes_a_ns: sent.bytes as f64 / STRETCH_NS,
            usual_ns_a_byte: 0.0,
        })
    };
    let mut all = Vec::from_iter(links.iter().filter_map(of_link));
    all.sort_by_key(|it| it.like);
    for alike in all.chunk_by_mut(|a, b| a.like == b.like) {
        let usual = lower_median(alike.iter().map(|it| it.ns_a_byte));
        alike.iter_mut().for_each(|it| it.usual_ns_a_byte = usual);
    }
    all
}

/// The nodes to which the slow links are put down, and why. There are none if either end could be the one.
fn blame<'a>(
    study: &Study<'_>,
    nodes: &Nodes<'a>,
    all: &[Measured<'_>],
    slow: &[&Measured<'_>],
) -> (BTreeSet<Node<'a>>, &'static str) {
    let (job, links) = (study.job, Vec::from_iter(slow.iter().map(|it| it.link)));
    let rate = |rank: Rank| {
        hardware::health(job.rank(rank))?.nics.iter().filter_map(|it| it.mbit_per_s).reduce(u64::saturating_add)
    };
    let usual_rate = median(&mut Vec::from_iter(all.iter().filter_map(|it| Some(rate(it.link.from)? as f64))));
    let usual_queued = lower_median(all.iter().map(|it| it.queued_ns_a_byte));
    let is_queued = |it: &&Measured<'_>| it.queued_ns_a_byte >= (it.ns_a_byte / 2.0).max(LEAST_RATIO * usual_queued);
    let senders = || slow.iter().map(|it| nodes.node(it.link.from)).filter(|_| slow.iter().all(is_queued)).collect();
    let is_narrow = |rank| rate(rank).zip(usual_rate).is_some_and(|(own, usual)| (own as f64) < 0.95 * usual);
    let reasons = [
        (nodes.faulty_ends(&links, is_narrow), "its NICs run at a lower rate than the others'"),
        (senders(), "packets wait in its own transmit queue"),
        (nodes.in_common(&links), "all the slow links end there"),
        (nodes.faulty_ends(&links, |rank| hardware::has_nic_errors(job.rank(rank))), "its NIC counts errors"),
    ];
    reasons.into_iter().find(|(nodes, _)| !nodes.is_empty()).unwrap_or_default()
}

/// Gives the ops that cross slow links the times that they would take on others.
fn quicken(study: &Study<'_>, slow: &[&Measured<'_>]) -> Edit {
    let Study { job, plan, transfers, .. } = study;
    let sequences = &plan.matched_ops.sequences;
    let (mut of_rank, mut ns) = (FxHashMap::<Rank, Vec<usize>>::default(), vec![0.0; sequences.len()]);
    for (index, sequence) in sequences.iter().enumerate() {
        plan.ranks_in(sequence).iter().for_each(|&rank| of_rank.entry(rank).or_default().push(index));
    }
    let on_device = || transfers.ids().filter(|&id| !job.runs_on_host(plan.comm(plan.matched(id).comm).pg_id));
    on_device().for_each(|id| ns[plan.matched(id).sequence_index] += transfers.total_ns(id).unwrap_or(0) as f64);
    // By sequence: the share of its time that its slow links lose together, and the most that any of them can.
    let (mut lost, steps_ns) = (vec![[0.0_f64; 2]; ns.len()], study.mean_ms() * 1e6 * study.steps.len() as f64);
    for it in slow {
        let [from, to] = [it.link.from, it.link.to].map(|rank| of_rank.get(&rank).map_or(&[][..], Vec::as_slice));
        let crossing = Vec::from_iter(from.iter().copied().filter(|&at| ns[at] > 0.0 && to.binary_search(&at).is_ok()));
        let share = it.busy_share() * steps_ns / crossing.iter().map(|&at| ns[at]).sum::<f64>();
        let most = 1.0 - 1.0 / it.ratio();
        crossing.into_iter().for_each(|at| lost[at] = [lost[at][0] + share * most, lost[at][1].max(most)]);
    }
    // Batches hand a slow message's delay on, so those of its communicator that take about as long have it too.
    let (own, mut of_comms) = (|at: usize| 1.0 - lost[at][0].min(lost[at][1]), FxHashMap::default());
    for (at, sequence) in sequences.iter().enumerate().filter(|&(at, it)| it.message.is_some() && own(at) < 1.0) {
        of_comms.entry(sequence.comm).or_insert((own(at), ns[at] / 2.0));
    }
    let scaled = transfers.scaled(plan, |id| {
        let (matched, at) = (plan.matched(id), plan.matched(id).sequence_index);
        let is_batch = |it: Participant| job.rank(it.rank).call(it.call).issue().is_some_and(|it| it.ops.len() > 1);
        let handed_on = of_comms.get(&matched.comm).filter(|&&(_, least_ns)| ns[at] >= least_ns);
        handed_on.filter(|_| matched.participants().all(is_batch)).map_or(own(at), |&(factor, _)| factor.min(own(at)))
    });
    let gain = |&id: &_| transfers.total_ns(id).unwrap_or(0).saturating_sub(scaled.total_ns(id).unwrap_or(0));
    let worst = on_device().max_by_key(gain).and_then(|id| plan.matched(id).participants().next());
    let site = worst.and_then(|it| job.site(it.rank, job.rank(it.rank).call(it.call).stack()).cloned());
    Edit { site, steps: (0..study.steps.len()).collect(), ..Edit::of_transfers(Kind::SlowTransfers, scaled) }
}

/// `of_ops` is what the ops' own times have shown. That is more where the link was slow in some steps only.
pub(super) fn edit(study: &Study<'_>, of_ops: Option<Edit>) -> Option<Edit> {
    let (nodes, links) = (Nodes::of(study.job), study.job.links(|history, records| flows(study, history, records)));
    let all = measure(study, &nodes, &links);
    let is_slow =
        |it: &&Measured<'_>| it.usual_ns_a_byte > 0.0 && it.ratio() >= LEAST_RATIO && it.busy_share() >= LEAST_BUSY;
    let slow = Vec::from_iter(all.iter().filter(is_slow));
    let Some(worst) = slow.iter().max_by(|a, b| a.busy_share().total_cmp(&b.busy_share())) else { return of_ops };
    let left_ns = |edit: &Edit| {
        let transfers = edit.transfers.as_ref().unwrap_or(&study.transfers);
        transfers.ids().filter_map(|id| transfers.total_ns(id)).map(u128::from).sum::<u128>()
    };
    let of_links = quicken(study, &slow);
    let mut edit = of_ops.filter(|it| left_ns(it) <= left_ns(&of_links)).unwrap_or(of_links);
    let (blamed, reason) = blame(study, &nodes, &all, &slow);
    edit.ranks = nodes.ranks_at(&Vec::from_iter(slow.iter().map(|it| it.link)), &blamed);
    let [from, to] = [worst.link.from, worst.link.to].map(|rank| nodes.place(rank));
    let [own, usual] = [worst.ns_a_byte, worst.usual_ns_a_byte].map(|ns| 1e3 / ns);
    let sentences = [
        Some(edit.message).filter(|it| !it.is_empty()),
        Some(format!("The link from {from} to {to} carries {own:.1} MB/s while it is busy, and its like {usual:.1}.")),
        (slow.len() > 1).then(|| format!("In all, {} are that slow or nearly so.", crate::count(slow.len(), "link"))),
        Some(match blamed.is_empty() {
            true => "Either end or the path may be at fault; `replay --find-slow` tells which.".to_owned(),
            false => format!("That points to {}: {reason}.", names(&blamed)),
        }),
    ];
    edit.message = Vec::from_iter(sentences.into_iter().flatten()).join(" ");
    Some(edit)
}
