//! Joins processes by the NCCL communicators that they share.
//!
//! Of a communicator, NCCL tells a process only its id, its size and the process's own rank in it. So a shard names
//! peers and roots by their ranks within the communicator, and who the members are is found here.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;

use crate::{Group, PgId, Rank, Record, Run, Seat};

/// How the id of a world begins whose ranks have no framework to tell them of it.
pub const DIRECT_WORLD: &str = "nccl-";

/// What the shards say of one communicator.
#[derive(Default)]
pub(super) struct Seating {
    pub size: u32,
    /// The rank in the world, by the rank in the communicator.
    members: BTreeMap<u32, Rank>,
    pub is_used: bool,
}

impl Seating {
    pub fn add(&mut self, rank: Rank, seat: &Seat) {
        (self.size, self.is_used) = (self.size.max(seat.size), self.is_used || seat.used);
        if seat.rank < seat.size {
            self.members.insert(seat.rank, rank);
        }
    }

    /// Gives `group` its members, and returns them by their ranks within it. `absent` have no shard.
    pub fn complete(mut self, group: &mut Group, world_size: u32, absent: &[Rank]) -> BTreeMap<u32, Rank> {
        let missing = self.size as usize - self.members.len();
        let spans_world = self.size == world_size && self.members.iter().all(|(&seat, rank)| seat == rank.0);
        if spans_world {
            self.members = (0..self.size).map(|seat| (seat, Rank(seat))).collect();
        } else if missing <= absent.len() {
            let free = Vec::from_iter((0..self.size).filter(|seat| !self.members.contains_key(seat)));
            self.members.extend(free.into_iter().zip(absent.iter().copied()));
        }
        group.guessed = missing > 0 && !spans_world && (missing, absent.len()) != (1, 1);
        (group.ranks, group.seat) = (self.members.values().copied().collect(), None);
        self.members
    }
}

/// Turns the ranks within a communicator that a record names into the world's. `false` if nothing is left of it.
pub(super) fn translate<'a>(record: &mut Record, members_of: impl Fn(PgId) -> Option<&'a BTreeMap<u32, Rank>>) -> bool {
    match record {
        Record::Op(op) => {
            if let Some(members) = members_of(op.key.pg_id) {
                [op.peer, op.root] = [op.peer, op.root].map(|rank| members.get(&rank?.0).copied());
            }
        }
        Record::Source(source) => match members_of(source.key.pg_id).map(|members| members.get(&source.peer.0)) {
            Some(Some(&peer)) => source.peer = peer,
            Some(None) => return false,
            None => {}
        },
        Record::Counts(counts) => {
            for (members, group) in counts.groups.iter_mut().filter_map(|it| Some((members_of(it.pg_id)?, it))) {
                // A digest has the roots in it.
                if members.iter().any(|(&seat, rank)| seat != rank.0) {
                    (group.digest, group.balance) = (0, None);
                }
                group.channels.retain_mut(|it| members.get(&it.peer.0).map(|&peer| it.peer = peer).is_some());
                group.channels.sort_by_key(|channel| (channel.peer, channel.tag));
            }
        }
        _ => {}
    }
    true
}

/// A shard that took its first communicator for its world.
pub(super) struct Stray<'a> {
    pub run: &'a mut Run,
    pub rank: &'a mut Rank,
    pub groups: &'a [(Group, u32)],
}

impl Stray<'_> {
    fn seats(&self) -> impl Iterator<Item = (&str, &Seat)> {
        self.groups.iter().filter_map(|(group, _)| Some((group.comm_id.as_deref()?, group.seat.as_ref()?)))
    }
}

/// Makes one world of all the shards that are connected by communicators, and gives them their ranks in it.
pub(super) fn unite(strays: &mut [Stray<'_>]) {
    let (mut sets, mut first_with) = (UnionFind::new(strays.len()), BTreeMap::new());
    for (index, stray) in strays.iter().enumerate() {
        for (comm_id, _) in stray.seats() {
            sets.union(index, *first_with.entry(comm_id).or_insert(index));
        }
    }
    let mut worlds = BTreeMap::<usize, Vec<&mut Stray<'_>>>::new();
    strays.iter_mut().enumerate().for_each(|(index, stray)| worlds.entry(sets.find(index)).or_default().push(stray));
    worlds.values_mut().for_each(|world| number(world));
}

/// The ranks are those in the largest communicator that all are in. If there is none, the first ones follow each other.
fn number(world: &mut [&mut Stray<'_>]) {
    let mut comms = BTreeMap::<String, (u32, Vec<u32>)>::new();
    for (comm_id, seat) in world.iter().flat_map(|stray| stray.seats()) {
        comms.entry(comm_id.to_owned()).or_insert((seat.size, Vec::new())).1.push(seat.rank);
    }
    let is_first = |comm_id: &str| world.iter().any(|stray| stray.run.world.ends_with(comm_id));
    let shared = comms.iter().filter(|(_, (_, ranks))| ranks.len() == world.len());
    if let Some((comm_id, (size, ranks))) = shared.max_by_key(|(comm_id, (size, _))| (size, is_first(comm_id))) {
        for (stray, &rank) in world.iter_mut().zip(ranks) {
            (stray.run.world, stray.run.world_size) = (format!("{DIRECT_WORLD}{comm_id}"), *size);
            *stray.rank = Rank(rank);
        }
        return;
    }
    let parts = BTreeSet::from_iter(world.iter().map(|stray| (stray.run.world.clone(), stray.run.world_size)));
    let total = |sum: u32, (_, size): &(String, u32)| sum.saturating_add(*size);
    for stray in world {
        let before = parts.iter().take_while(|(id, _)| *id != stray.run.world).fold(0, total);
        *stray.rank = Rank(stray.rank.0.saturating_add(before));
        stray.run.world_size = parts.iter().fold(0, total);
        stray.run.world = parts.first().map(|(id, _)| id.clone()).unwrap_or_default();
    }
}
