//! Makes a trace of another size from a recorded one.
//!
//! Two passes go from a trace to a trace. Every rank of a result is a copy of one recorded rank, its
//! *model*, with the same calls at the same times, so the gaps are the recorded ones.
//!
//! - [`complete`] fills in the ranks that a trace lacks, by the symmetry of its groups.
//! - [`resize`] finds the data-parallel axis of the ranks' mesh, and gives it another length.
//!
//! A pass reads each rank once, into a `Survey`, and decides all that ranks must agree on. A rank's records are then
//! made when they are asked for. Both take the ranks' word for each op, so they are for traces in which the ranks agree.
//!
//! [`scale_sizes`] changes the size of every message of any job.

mod axis;
mod choice;
mod collective;
mod complete;
mod missing;
mod regroup;
mod resize;
mod ring;
mod role;
mod sizes;
mod survey;
mod symmetry;
mod twins;
mod volume;

use std::collections::BTreeMap;

pub use choice::DataParallel;
use commtrace_schemas::{ChannelCounts, Counts, Entry, Group, PgId, Rank, Record, Run, Trace};
pub use complete::complete;
pub use missing::missing_ranks;
pub use resize::{Resize, resize};
pub use sizes::scale_sizes;
pub use volume::Keep;

/// Stands for a group that a trace uses and does not define, so that it cannot pass for a new one.
const UNDEFINED: PgId = PgId(u32::MAX);

/// A new trace, and each thing that was assumed in making it.
pub struct Rescaled {
    pub trace: Trace,
    pub assumptions: Vec<String>,
}

impl Rescaled {
    /// The trace, once its assumptions have been added to those made before.
    pub fn noted_in(self, assumptions: &mut Vec<String>) -> Trace {
        assumptions.extend(self.assumptions);
        self.trace
    }
}

/// A rank's records, with the peer of each direct send and receive in the op itself.
fn read_rank(trace: &Trace, rank: Rank) -> Vec<Entry> {
    let (mut entries, mut peers) = (trace.read_rank(rank), BTreeMap::new());
    entries.retain(|entry| match &entry.record {
        Record::Source(source) if trace.group(source.key.pg_id).is_some_and(|group| group.comm_id.is_some()) => {
            peers.insert((source.key, source.member), source.peer);
            false
        }
        // These are about the hosts that the job had.
        Record::Links(_) | Record::Health(_) => false,
        // And these about the values that its own ranks had.
        Record::Data(_) | Record::Update(_) | Record::Parameters(_) => false,
        _ => true,
    });
    for Entry { record, .. } in entries.iter_mut().take_while(|_| !peers.is_empty()) {
        if let Record::Op(op) = record {
            op.peer = op.peer.or_else(|| peers.get(&(op.key, op.member)).copied());
        }
    }
    entries
}

/// A trace whose ranks are made by `read`. Its `label` tells whoever gets a saved replay of it what was done.
fn derived(
    mut run: Run,
    label: (&str, String),
    groups: Vec<Group>,
    read: impl Fn(Rank) -> Vec<Entry> + Send + Sync + 'static,
) -> Trace {
    run.labels.entry(label.0.to_owned()).or_insert(label.1);
    Trace::from_fn(run, groups, read)
}

/// Makes a copy's counts of what came before its trace from its model's. `peer` is told whether it is for a send.
fn move_counts(counts: &mut Counts, peer: impl Fn(PgId, Rank, bool) -> Rank) {
    for group in &mut counts.groups {
        let old = std::mem::take(&mut group.channels);
        let mut moved = BTreeMap::<_, ChannelCounts>::new();
        for (channel, is_send) in old.iter().flat_map(|channel| [(channel, true), (channel, false)]) {
            let (peer, tag) = (peer(group.pg_id, channel.peer, is_send), channel.tag);
            let new = moved.entry((peer, tag)).or_insert(ChannelCounts { peer, tag, ..ChannelCounts::default() });
            if is_send { new.sent += channel.sent } else { new.received += channel.received }
        }
        group.channels = moved.into_values().filter(|channel| channel.sent > 0 || channel.received > 0).collect();
        group.digest = 0;
    }
}

/// `group 3 (mesh_tp, 2 ranks)`.
fn name_of(group: &Group) -> String {
    let description = group.description.as_ref().map_or_else(String::new, |text| format!("{text}, "));
    format!("group {} ({description}{})", group.pg_id, ranks(group.ranks.len()))
}

fn ranks(count: usize) -> String {
    format!("{count} rank{}", if count == 1 { "" } else { "s" })
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
