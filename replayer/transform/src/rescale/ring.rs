//! Tells messages that go round a group, with every member doing the same, from those that go down a line.

use std::collections::BTreeSet;

use commtrace_schemas::Op;
use rustc_hash::FxHashMap;

use super::survey::{Conduct, Usage};

/// How many places a message goes, and whether this rank sends it.
type Side = (i64, bool);

/// Follows one rank's messages on one group, as they would go if every member made the same calls.
#[derive(Default)]
pub(super) struct Turns {
    posted: FxHashMap<Side, u64>,
    /// By `seq`: each member of the batch, with its side and its number on that side.
    pending: FxHashMap<u64, Vec<(Option<u32>, Side, u64)>>,
    /// Whether it waits for a message whose other half it has yet to post itself, as a pipeline's stage does.
    would_hang: bool,
}

impl Turns {
    pub fn post(&mut self, op: &Op, side: Side) {
        let number = *self.posted.entry(side).and_modify(|count| *count += 1).or_insert(1);
        self.pending.entry(op.key.seq).or_default().push((op.member, side, number));
        if !op.is_async && op.member.is_none() {
            self.wait(op.key.seq, None);
        }
    }

    pub fn wait(&mut self, seq: u64, member: Option<u32>) {
        let Some(mut batch) = self.pending.remove(&seq) else { return };
        for (_, (shift, is_send), number) in batch.extract_if(.., |it| member.is_none() || it.0 == member) {
            self.would_hang |= self.posted.get(&(shift, !is_send)).is_none_or(|&posted| posted < number);
        }
        self.pending.extend((!batch.is_empty()).then_some((seq, batch)));
    }
}

/// Whether each member in the trace sends and receives the same sizes over the same distances, and none would hang.
pub(super) fn goes_round(usage: &Usage, ranks: &[Conduct]) -> bool {
    let members = usage.group.ranks.iter().map(|&rank| (rank, &ranks[rank.index()]));
    let mut patterns = members.filter(|(_, conduct)| !conduct.uses.is_empty()).map(|(rank, conduct)| {
        let used = conduct.uses.get(&usage.group.pg_id).filter(|used| !used.turns.would_hang)?;
        let mut sides = [BTreeSet::new(), BTreeSet::new()];
        for message in &used.messages {
            sides[usize::from(message.is_send)].insert((usage.shift(message.link(rank)), message.count));
        }
        (sides[0] == sides[1] && !sides[0].is_empty()).then_some(sides)
    });
    patterns.next().is_some_and(|first| first.is_some() && patterns.all(|other| other == first))
}
