//! The ways to slide a mesh onto itself.
//!
//! A rank's number has a digit for each axis of the mesh. Adding the same to every rank, digit by digit and without
//! carry, takes each regular group to another one.

use std::collections::BTreeSet;

use commtrace_schemas::Rank;

use super::axis::Axis;
use super::gcd;
use super::survey::{Survey, Usage};

pub(super) struct Mesh {
    /// Innermost first. There are at most 20, so a set of them is a mask.
    axes: Vec<Axis>,
}

impl Mesh {
    /// The axes are cut wherever a group, or the ranks that send each other messages, begin or end.
    pub fn of(survey: &Survey) -> Self {
        let world = survey.world_size();
        let (used, idle): (Vec<_>, Vec<_>) = survey.groups.values().partition(|usage| usage.is_used());
        let of_groups = used.iter().chain(&idle).flat_map(|usage| cuts_of_members(usage, world));
        let of_messages = used.iter().filter(|usage| !usage.is_ring).flat_map(|usage| cuts_of_links(usage, world));
        let mut cuts = BTreeSet::from([1, world]);
        for cut in of_groups.chain(of_messages).filter(|&cut| (1..world).contains(&cut)) {
            if cuts.iter().all(|&other| other.max(cut).is_multiple_of(other.min(cut))) {
                cuts.insert(cut);
            }
        }
        let axes = cuts.iter().zip(cuts.iter().skip(1)).map(|(&stride, &end)| Axis { stride, length: end / stride });
        Self { axes: axes.collect() }
    }

    /// The axes on which the ranks differ.
    pub fn spanned(&self, ranks: &[Rank]) -> u32 {
        self.axes.iter().zip(0..).map(|(axis, bit)| u32::from(!axis.holds(ranks)) << bit).sum()
    }

    /// Whether the ranks fill the axes that they span.
    pub fn is_regular(&self, ranks: &[Rank]) -> bool {
        let spanned = self.axes.iter().filter(|axis| !axis.holds(ranks));
        spanned.map(|axis| axis.length as usize).product::<usize>() == ranks.len()
    }

    /// Where `rank` goes when `from` goes to `to`, but for the axes in `still`.
    pub fn slide(&self, rank: Rank, [from, to]: [Rank; 2], still: u32) -> Rank {
        let moving = self.axes.iter().zip(0..).filter(|(_, bit)| still >> bit & 1 == 0);
        moving.fold(rank, |rank, (axis, _)| {
            let place = (axis.replica(rank) + axis.length + axis.replica(to) - axis.replica(from)) % axis.length;
            axis.moved(rank, place, axis.length)
        })
    }
}

/// Where each run of evenly spaced members begins and ends, from the innermost on.
fn cuts_of_members(usage: &Usage, world: u32) -> Vec<u32> {
    let (mut ranks, mut cuts) = (usage.group.ranks.clone(), Vec::new());
    ranks.sort_unstable();
    while let [first, second, ..] = ranks[..] {
        let stride = second.0 - first.0;
        let length = ranks.iter().zip(0..).take_while(|&(rank, at)| rank.0 - first.0 == stride * at).count();
        let axis = Axis { stride, length: length as u32 };
        if !world.is_multiple_of(stride * axis.length) || !axis.is_crossed_by(usage) {
            break;
        }
        cuts.extend([stride, stride * axis.length]);
        ranks = ranks.into_iter().step_by(length).collect();
    }
    cuts
}

/// The shortest axis that holds all of a group's messages.
fn cuts_of_links(usage: &Usage, world: u32) -> [u32; 2] {
    let stride = usage.links.iter().fold(world.into(), |all, [from, to]| gcd(all, from.0.abs_diff(to.0).into())) as u32;
    let holds = |&end: &u32| world.is_multiple_of(end) && usage.links.iter().all(|[a, b]| a.0 / end == b.0 / end);
    [stride, (stride..world).step_by(stride as usize).find(holds).unwrap_or(world)]
}
