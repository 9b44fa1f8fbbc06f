//! Finds the group that is to one rank what a given group is to another, or invents it.

use commtrace_schemas::{Group, PgId, Rank};
use rustc_hash::FxHashMap;

use super::survey::Survey;
use super::symmetry::Mesh;

/// A group's members in the order of their ranks, and its backend.
type Kind = (Vec<Rank>, Option<String>);

pub(super) struct Twins {
    /// Each kind's groups, by how many of that kind were made before.
    by_kind: FxHashMap<(Kind, usize), PgId>,
    occurrences: FxHashMap<PgId, usize>,
    invented: FxHashMap<PgId, Group>,
    next_id: u32,
}

fn kind(mut ranks: Vec<Rank>, group: &Group) -> Kind {
    ranks.sort_unstable();
    (ranks, group.backend.clone())
}

impl Twins {
    pub fn new(survey: &Survey, next_id: u32) -> Self {
        let (mut by_kind, mut occurrences, mut seen) =
            (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
        for (&id, usage) in &survey.groups {
            let kind = kind(usage.group.ranks.clone(), &usage.group);
            let occurrence = *seen.entry(kind.clone()).and_modify(|count| *count += 1).or_default();
            by_kind.insert((kind, occurrence), id);
            occurrences.insert(id, occurrence);
        }
        Self { by_kind, occurrences, invented: FxHashMap::default(), next_id }
    }

    pub fn invented(&self, id: PgId) -> &Group {
        &self.invented[&id]
    }

    /// Where a recorded group goes when one of its members goes from one place to another. An irregular group, such as
    /// one of a pipeline's first and last stage, is invented only if the move is along none of its own axes.
    pub fn of(&mut self, group: &Group, mesh: &Mesh, step: [Rank; 2]) -> Option<PgId> {
        let occurrence = *self.occurrences.get(&group.pg_id)?;
        let (spanned, apart) = (mesh.spanned(&group.ranks), mesh.spanned(&step));
        let is_parallel = spanned & apart == 0 || mesh.is_regular(&group.ranks);
        if is_parallel && apart & !spanned == 0 {
            return Some(group.pg_id);
        }
        let still = if is_parallel { spanned } else { 0 };
        let ranks: Vec<_> = group.ranks.iter().map(|&rank| mesh.slide(rank, step, still)).collect();
        let key = (kind(ranks.clone(), group), occurrence);
        if is_parallel && !self.by_kind.contains_key(&key) {
            let pg_id = PgId(self.next_id);
            self.next_id = self.next_id.checked_add(1)?;
            let name = group.name.as_ref().map(|name| format!("{name}.{pg_id}"));
            self.invented.insert(pg_id, Group { pg_id, ranks, name, parent: None, ..group.clone() });
            self.by_kind.insert(key.clone(), pg_id);
        }
        self.by_kind.get(&key).copied()
    }
}
