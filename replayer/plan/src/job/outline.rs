//! What a graph does on each of its groups, and which of its calls an abridged job can do without.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use commtrace_schemas::{OpKind, PgId, StackId};
use rustc_hash::FxHashMap;

use super::{Action, History, Row};
use crate::OpId;

pub(super) struct Outline {
    pub parts: Vec<Part>,
    /// For each call of the body, the group to whose inside it belongs.
    pub inside_of: Vec<Option<PgId>>,
}

/// A graph's collectives on one group.
pub(super) struct Part {
    pub pg_id: PgId,
    pub collectives: u64,
    /// Equal on ranks that issue the same ops here, and have the same inside, at the same places among other ops.
    pub digest: u64,
    /// In [`LeftOut::insides`], unless it is empty.
    pub inside: Option<Row>,
}

/// The ops between a graph's first and last on one group, and the waits for them.
#[derive(Clone, Debug, Default)]
struct Inside {
    ops: Vec<OpId>,
    waits: usize,
}

/// The insides of graph launches that are not among a rank's calls.
#[derive(Clone, Debug, Default)]
pub struct LeftOut {
    insides: Vec<Inside>,
    /// Each with the first call of its launch.
    uses: Vec<(usize, Row)>,
}

impl Outline {
    pub fn of(body: &[(Action, Option<StackId>)], history: &mut History) -> Self {
        let (mut places, mut waits) = (BTreeMap::<_, Vec<usize>>::new(), FxHashMap::<_, Vec<usize>>::default());
        for (at, (action, _)) in body.iter().enumerate() {
            match action {
                Action::Issue(issue) => places.entry(issue.key.pg_id).or_default().push(at),
                Action::Wait(wait) => waits.entry(wait.key).or_default().push(at),
                _ => {}
            }
        }
        let mut inside_of = vec![None; body.len()];
        let part = |(pg_id, places): (PgId, Vec<usize>)| {
            let (mut collectives, mut hasher, mut inside) = (0, DefaultHasher::new(), Inside::default());
            for &at in &places {
                let Action::Issue(issue) = &body[at].0 else { continue };
                let waits = waits.get(&Some(issue.key)).map_or(&[][..], Vec::as_slice);
                for &id in issue.ops.iter().filter(|&&id| !history.form(id).kind.is_p2p()) {
                    let op = history.form(id);
                    // An op that a finding or a note would count stays.
                    let is_plain = !matches!(op.kind, OpKind::Custom | OpKind::Unknown) && issue.ops.len() == 1;
                    let is_waited = waits.first().map_or(!op.is_async, |&first| first > at);
                    let is_inside = is_plain && is_waited && at != places[0] && Some(&at) != places.last();
                    if is_inside {
                        inside.ops.push(id);
                        inside.waits += waits.len();
                        waits.iter().chain([&at]).for_each(|&at| inside_of[at] = Some(pg_id));
                    }
                    let data = (op.kind, op.dtype, op.in_count, op.out_count, &op.in_splits, &op.out_splits);
                    (at, is_inside, data, op.root, op.reduction(), &op.name).hash(&mut hasher);
                    collectives += 1;
                }
            }
            let inside = (!inside.ops.is_empty()).then(|| Row::push(&mut history.left_out.insides, inside));
            Part { pg_id, collectives, digest: hasher.finish(), inside }
        };
        let parts = places.into_iter().map(part).collect();
        Self { parts, inside_of }
    }
}

impl LeftOut {
    /// Each op that is missing from the launches among these calls, and how often.
    pub fn ops(&self, calls: Range<usize>) -> Vec<(OpId, usize)> {
        let mut times = vec![0; self.insides.len()];
        self.uses.iter().filter(|(call, _)| calls.contains(call)).for_each(|(_, row)| times[row.index()] += 1);
        let used = self.insides.iter().zip(times).filter(|&(_, times)| times > 0);
        used.flat_map(|(inside, times)| inside.ops.iter().map(move |&op| (op, times))).collect()
    }

    /// How many waits are missing. None of them is unmatched.
    pub fn waits(&self) -> usize {
        self.uses.iter().map(|(_, row)| self.insides[row.index()].waits).sum()
    }

    pub(super) fn add(&mut self, first_call: usize, inside: Option<Row>) {
        self.uses.extend(inside.map(|row| (first_call, row)));
    }
}
