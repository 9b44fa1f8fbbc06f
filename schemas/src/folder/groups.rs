//! Gives a world's groups one numbering.
//!
//! In torch every rank defines every group, so 5,000 ranks with 10,000 groups hold 50 million definitions, of which few
//! differ. Each is therefore decoded and compared once, and ranks that number their groups alike share one table.

use std::sync::Arc;

use rustc_hash::FxHashMap;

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
            let (identity, next) = ((group.ranks.clone(), group.name.clone(), group.backend.clone()), kinds.len());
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
}

impl Numbering {
    /// Takes in a rank's definitions, in their order.
    pub fn add<'a>(&mut self, rank: Rank, own: impl Iterator<Item = &'a (Group, u32)>) -> Arc<Places> {
        let (mut table, mut seen, mut to_describe) = (Vec::new(), vec![0; self.places.len()], Vec::new());
        for (position, (group, kind)) in own.enumerate() {
            let kind = *kind as usize;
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
            // A member knows more of a group than a bystander does.
            if is_new || group.ranks.contains(&rank) {
                to_describe.push((place, group));
            }
            self.first_seen[place as usize] = self.first_seen[place as usize].min(position);
            table.push((group.pg_id, place));
        }
        let places = self.tables.entry(table).or_insert_with_key(|table| Arc::new(table.iter().copied().collect()));
        for (place, group) in to_describe {
            let parent = group.parent.and_then(|parent| places.get(&parent)).map(|&place| PgId(place));
            self.groups[place as usize] = Group { parent, ..group.clone() };
        }
        Arc::clone(places)
    }

    /// Numbers the groups in the order of their creation, whatever the order in which the shards were read.
    pub fn finish(self) -> Vec<Group> {
        let (mut groups, mut order) = (self.groups, Vec::from_iter(0..self.first_seen.len()));
        order.sort_by_key(|&place| (self.first_seen[place], &groups[place].ranks, &groups[place].name));
        let mut ids = vec![PgId(0); order.len()];
        for (id, &place) in order.iter().enumerate() {
            ids[place] = PgId(id as u32);
        }
        for (group, &id) in groups.iter_mut().zip(&ids) {
            group.pg_id = id;
            group.parent = group.parent.map(|parent| ids[parent.index()]);
        }
        groups
    }
}
