//! Gives a world's groups one numbering.
//!
//! In torch every rank defines every group, so 5,000 ranks with 10,000 groups hold 50 million definitions, of which few
//! differ. Each is therefore decoded and compared once, and ranks that number their groups alike share one table.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::seats::Seating;
use crate::decode::RawGroup;
use crate::{Group, PgId, Rank};

/// The different definitions in some shards.
#[derive(Default)]
pub(super) struct Definitions {
    groups: Vec<Group>,
    by_bytes: FxHashMap<Box<[u8]>, Option<u32>>,
}

impl Definitions {
    /// Adds a definition to a shard's. One with an id that is there already replaces the earlier one.
    pub fn add(&mut self, raw: RawGroup<'_>, (own, places): &mut (Vec<u32>, FxHashMap<PgId, usize>)) {
        let known = self.by_bytes.get(raw.bytes).copied().unwrap_or_else(|| {
            let next = self.groups.len() as u32;
            let added = raw.decode().map(|group| self.groups.push(group)).map(|()| next);
            self.by_bytes.insert(raw.bytes.into(), added);
            added
        });
        let Some(index) = known else { return };
        let place = *places.entry(self.groups[index as usize].pg_id).or_insert(own.len());
        if place == own.len() { own.push(index) } else { own[place] = index }
    }

    /// The definitions, each with its kind.
    pub fn sorted_into(self, kinds: &mut Kinds) -> Vec<(Group, u32)> {
        let with_kind = |group: Group| {
            let name = group.comm_id.as_ref().or(group.name.as_ref()).cloned();
            let (identity, next) = ((group.ranks.clone(), name, group.backend.clone()), kinds.len());
            (group, *kinds.entry(identity).or_insert(next as u32))
        };
        self.groups.into_iter().map(with_kind).collect()
    }
}

/// A number for each set of members, name and backend. Ranks that differ in any of these never meet in the job either.
pub(super) type Kinds = FxHashMap<(Vec<Rank>, Option<String>, Option<String>), u32>;

/// For each group id of a rank, the group's place in [`Numbering::groups`].
pub(super) type Places = FxHashMap<PgId, u32>;

#[derive(Default)]
pub(super) struct Numbering {
    pub groups: Vec<Group>,
    /// By kind, the place of the first such group that a rank defines, of the second, and so on.
    places: Vec<Vec<u32>>,
    /// For each group, the earliest place at which any rank created it.
    first_seen: Vec<usize>,
    tables: FxHashMap<Vec<(PgId, u32)>, Arc<Places>>,
    /// By place, for the groups that are communicators of NCCL's.
    seatings: BTreeMap<u32, Seating>,
}

/// A world's groups, by their places.
#[derive(Default)]
pub(super) struct Numbered {
    /// A communicator on which nobody has made a direct call is left out.
    pub groups: Vec<Option<Group>>,
    /// For each of the others, its members by their ranks within it.
    pub members: FxHashMap<u32, BTreeMap<u32, Rank>>,
}

impl Numbering {
    /// Takes in a rank's definitions, in their order.
    pub fn add<'a>(&mut self, rank: Rank, own: impl Iterator<Item = &'a (Group, u32)>) -> Arc<Places> {
        let (mut table, mut seen, mut to_describe) = (Vec::new(), vec![0; self.places.len()], Vec::new());
        let mut positions = [0; 2];
        for (group, kind) in own {
            let (kind, position) = (*kind as usize, positions[usize::from(group.seat.is_some())]);
            if kind >= seen.len() {
                seen.resize(kind + 1, 0);
                self.places.resize(kind + 1, Vec::new());
            }
            let is_new = seen[kind] == self.places[kind].len();
            if is_new {
                self.places[kind].push(self.groups.len() as u32);
                self.groups.push(Group::default());
                self.first_seen.push(position);
            }
            let place = self.places[kind][seen[kind]];
            seen[kind] += 1;
            if let Some(seat) = &group.seat {
                self.seatings.entry(place).or_default().add(rank, seat);
            }
            // A member knows more of a group than a bystander does.
            if is_new || group.ranks.contains(&rank) {
                to_describe.push((place, group));
            }
            self.first_seen[place as usize] = self.first_seen[place as usize].min(position);
            positions[usize::from(group.seat.is_some())] += 1;
            table.push((group.pg_id, place));
        }
        let places = self.tables.entry(table).or_insert_with_key(|table| Arc::new(table.iter().copied().collect()));
        for (place, group) in to_describe {
            let parent = group.parent.and_then(|parent| places.get(&parent)).map(|&place| PgId(place));
            self.groups[place as usize] = Group { parent, ..group.clone() };
        }
        Arc::clone(places)
    }

    /// The sizes of the communicators in use.
    pub fn seated_sizes(&self) -> impl Iterator<Item = u32> {
        self.seatings.values().filter(|seating| seating.is_used).map(|seating| seating.size)
    }

    /// Numbers the groups in the order of their creation, whatever the order in which the shards were read.
    /// Communicators come last, so that a job's other groups have the same ids whether or not those were recorded.
    pub fn finish(self, world_size: u32, absent: &[Rank]) -> Numbered {
        let (mut groups, mut members) = (self.groups, FxHashMap::default());
        let mut order = Vec::from_iter(0..groups.len());
        order.retain(|&place| self.seatings.get(&(place as u32)).is_none_or(|seating| seating.is_used));
        for (place, seating) in self.seatings.into_iter().filter(|(_, seating)| seating.is_used) {
            members.insert(place, seating.complete(&mut groups[place as usize], world_size, absent));
        }
        order.sort_by_key(|&place| {
            let Group { ranks, name, comm_id, .. } = &groups[place];
            (comm_id.is_some(), self.first_seen[place], ranks, name)
        });
        let mut ids = vec![None; groups.len()];
        for (id, &place) in order.iter().enumerate() {
            ids[place] = Some(PgId(id as u32));
        }
        let numbered = |(group, id): (Group, &Option<PgId>)| {
            Some(Group { pg_id: (*id)?, parent: group.parent.and_then(|parent| ids[parent.index()]), ..group })
        };
        Numbered { groups: groups.into_iter().zip(&ids).map(numbered).collect(), members }
    }
}
