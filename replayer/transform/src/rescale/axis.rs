//! An axis of a job's mesh.
//!
//! Ranks are numbered as the cells of an array, so an axis is a stride and a length. The ranks at one place on it are a
//! *replica*. An axis can change its length if every group either lies within one replica or runs across all of them,
//! and if no message but a ring's leaves its replica.

use commtrace_schemas::Rank;

use super::survey::Usage;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Axis {
    pub stride: u32,
    pub length: u32,
}

impl Axis {
    pub fn replica(self, rank: Rank) -> u32 {
        rank.0 / self.stride % self.length
    }

    /// The rank that has the place of `rank` in `replica`, once the axis has `length`.
    pub fn moved(self, rank: Rank, replica: u32, length: u32) -> Rank {
        Rank((rank.0 / (self.stride * self.length) * length + replica) * self.stride + rank.0 % self.stride)
    }

    pub fn holds(self, members: &[Rank]) -> bool {
        members.iter().all(|&rank| self.replica(rank) == self.replica(members[0]))
    }

    pub fn is_crossed_by(self, usage: &Usage) -> bool {
        let next = |rank| self.moved(rank, (self.replica(rank) + 1) % self.length, self.length);
        usage.group.ranks.iter().all(|&rank| usage.has(next(rank)))
    }

    pub fn holds_messages_of(self, usage: &Usage) -> bool {
        usage.links.iter().all(|link| self.holds(link))
    }

    fn contains(self, other: Self) -> bool {
        other.stride.is_multiple_of(self.stride)
            && (self.stride * self.length).is_multiple_of(other.stride * other.length)
    }

    /// The longest axes along which a world with these groups can grow.
    pub fn all_that_fit<'a>(world: u32, usages: impl Iterator<Item = &'a Usage> + Clone) -> Vec<Self> {
        let divisors = |number: u32| (1..=number).filter(move |&it| number.is_multiple_of(it));
        let axes = divisors(world)
            .flat_map(|stride| divisors(world / stride).skip(1).map(move |length| Self { stride, length }));
        let fits = |axis: Self, usage: &Usage| {
            axis.holds(&usage.group.ranks)
                || (axis.is_crossed_by(usage) && (usage.is_ring || axis.holds_messages_of(usage)))
        };
        let axes: Vec<_> = axes.filter(|&axis| usages.clone().all(|usage| fits(axis, usage))).collect();
        axes.iter().copied().filter(|&axis| !axes.iter().any(|&other| other != axis && other.contains(axis))).collect()
    }
}
