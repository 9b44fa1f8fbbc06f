//! What one rank loses to a cut.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::choose::Walker;
use super::scan::{Kind, Scan, Sequence, Totals};
use crate::digest::Digest;
use crate::{ChannelCounts, Counts, EndState, GroupCounts};

#[derive(Default)]
pub(super) struct RankCut {
    /// The place of the first record after the point.
    pub entry: u64,
    /// The records after it that lose ops. For a launch, the places of those ops in its graph.
    pub holes: FxHashMap<u64, Vec<usize>>,
    /// Of all that is dropped.
    pub counts: Counts,
    pub has_returns: bool,
    /// The step that begins at the point, if one does.
    pub step: Option<u64>,
    /// For each sequence in which the rank reached the threshold, the digest of the ops below that, if it is known.
    pub digests: Vec<(Sequence, Option<Digest>)>,
    /// For each other, how many ops it never issued.
    pub shortfalls: Vec<(Sequence, u64)>,
    /// Whether an op that is dropped may never have completed, or the records are damaged.
    pub is_unsettled: bool,
    /// What a reader is to be told.
    pub notes: Vec<String>,
}

pub(super) fn settle(walker: &mut Walker<'_>) -> RankCut {
    let (mut holes, mut owed, mut at) = (Vec::new(), walker.owed(), walker.at);
    while owed > 0
        && let Some(item) = walker.scan.item(at)
    {
        if walker.is_dropped(item) == Some(true) {
            holes.push(at);
            owed -= 1;
        }
        at += 1;
    }
    let (is_at_mark, scan) = (walker.is_at_mark(), &walker.scan);
    let mut totals = scan.origin.clone();
    scan.items[..walker.at].iter().for_each(|item| totals.pass(item));
    let mut cut = RankCut { entry: totals.entry, has_returns: scan.facts.has_returns, ..RankCut::default() };
    if totals.is_beginning() {
        cut.step = scan.has_steps().then_some(0);
    } else if is_at_mark {
        (cut.entry, cut.step) = (scan.items[walker.at].entry, Some(walker.step().saturating_add(1)));
    }
    let mut dropped_through = totals.items;
    for at in holes {
        let item = &scan.items[at];
        totals.count(item, scan.origin.items + at);
        dropped_through = scan.origin.items + at + 1;
        let in_graph = scan.items[..at].iter().rev().take_while(|other| other.entry == item.entry).count();
        cut.holes.entry(item.entry).or_default().push(in_graph.saturating_sub(1));
    }

    let mut by_queue = vec![(0u64, Some(Digest::default()), 0); scan.queues.len()];
    for (&(_, queue), &(count, digest, through)) in scan.lanes.iter().zip(&totals.lanes) {
        let sum = by_queue[queue];
        let digest = sum.1.zip(digest).map(|(a, b)| Digest { hash: a.hash.wrapping_add(b.hash), ..b });
        by_queue[queue] = (sum.0.saturating_add(count), digest, through.max(sum.2));
    }
    let mut is_pending = scan.facts.waits_through.is_some_and(|through| through <= dropped_through);
    for (index, (queue, (count, digest, through))) in scan.queues.iter().zip(by_queue).enumerate() {
        match walker.threshold(index).saturating_sub(count) {
            0 if count > 0 => cut.digests.push((queue.sequence, digest)),
            // The job may have gone on with a rank whose records stop.
            lacking @ 1.. if scan.facts.end.state != EndState::Unknown => {
                cut.shortfalls.push((queue.sequence, lacking))
            }
            _ => {}
        }
        is_pending |= scan.facts.tracks_completion && !queue.is_on_host && through > queue.done_through;
    }
    let is_running = !matches!(scan.facts.end.state, EndState::Finished | EndState::Unknown);
    cut.is_unsettled =
        scan.facts.has_hole || (is_running && !totals.is_beginning() && (is_pending || completes_nothing(scan)));
    cut.counts = counts(scan, &totals);
    cut
}

/// Whether the device may have stopped before the scan's first op.
fn completes_nothing(scan: &Scan<'_>) -> bool {
    let is_on_device =
        |kind| matches!(kind, Kind::Op { lane, .. } if !scan.queues[scan.lanes[lane as usize].1].is_on_host);
    scan.facts.tracks_completion
        && scan.queues.iter().all(|queue| queue.done_through == 0)
        && scan.items.iter().any(|item| is_on_device(item.kind))
}

fn counts(scan: &Scan<'_>, totals: &Totals) -> Counts {
    let mut lanes: Vec<_> = scan.lanes.iter().zip(&totals.lanes).filter(|(_, total)| total.0 > 0).collect();
    lanes.sort_by_key(|((lane, _), _)| *lane);
    let mut groups = BTreeMap::new();
    for (&(lane, _), &(count, digest, _)) in lanes {
        let group = groups.entry(lane.pg_id).or_insert(GroupCounts { pg_id: lane.pg_id, ..GroupCounts::default() });
        let total = (count, digest.map_or(0, |digest| digest.hash));
        let Some((peer, tag, receives)) = lane.channel else {
            (group.collectives, group.digest) = total;
            group.balance = digest.map(|digest| digest.balance);
            continue;
        };
        let sent = group.channels.pop_if(|last| (last.peer, last.tag) == (peer, tag));
        let channel = sent.unwrap_or(ChannelCounts { peer, tag, ..ChannelCounts::default() });
        group.channels.push(match receives {
            true => ChannelCounts { received: total.0, received_digest: total.1, ..channel },
            false => ChannelCounts { sent: total.0, sent_digest: total.1, ..channel },
        });
    }
    let (steps, longest_gap_ns) = (scan.step_at(totals.steps), scan.facts.longest_gap_ns);
    Counts { groups: groups.into_values().collect(), steps, launches: totals.launches, longest_gap_ns }
}
