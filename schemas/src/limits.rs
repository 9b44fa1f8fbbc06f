//! What a trace may ask of its reader. `docs/limits.md` has the same figures.
//!
//! Most of what a reader holds grows with the bytes that it has read. Two things grow with a product instead: a launch
//! stands for its graph's whole body, and a collective has a place for every member of its group. A census counts both.

use std::sync::Arc;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::rows::RowReader;
use crate::{Entry, Frame, GraphId, MAX_RANKS, PgId, Rank, Record, StackId, Trace};

/// One record, or one line of JSON Lines. A group of [`MAX_RANKS`] takes a quarter of it as text.
pub const MAX_RECORD_BYTES: usize = 32 << 20;
/// What a block unpacks to: a record, and those before it. It is also at most so many times the block's own bytes.
pub const MAX_BLOCK_BYTES: usize = MAX_RECORD_BYTES + (4 << 20);
pub const MAX_EXPANSION: usize = 256;
/// The members of all groups together, where the input does not list them one by one.
pub const MAX_MEMBERS: u64 = 1 << 25;
/// The calls that graph launches stand for, over all ranks.
pub const MAX_LAUNCHED_CALLS: u64 = 1 << 32;
/// Over all collectives, the members of their groups that never issue them.
pub const MAX_ABSENCES: u64 = 1 << 33;
/// A larger file or folder gets no census, so that its tail can be read alone.
const CENSUS_BYTES: u64 = 16 << 20;

/// A limit, and by how much a trace is past it.
#[derive(Debug, thiserror::Error)]
#[error("claims {found} {what}, and the limit is {limit}")]
pub struct Excess {
    what: &'static str,
    found: u64,
    limit: u64,
}

fn at_most(limit: u64, found: u64, what: &'static str) -> Result<(), Excess> {
    if found > limit { Err(Excess { what, found, limit }) } else { Ok(()) }
}

pub(crate) fn check_ranks(world_size: u32) -> Result<(), Excess> {
    at_most(MAX_RANKS.into(), world_size.into(), "ranks")
}

/// Refuses groups of these sizes before they are spelled out.
pub fn check_members(sizes: impl Iterator<Item = u32>) -> Result<(), Excess> {
    at_most(MAX_MEMBERS, sizes.map(u64::from).sum(), "members in all its groups")
}

/// For whoever is about to expand a trace. It reads every rank once, and expands nothing itself.
pub fn take_census(trace: &Trace) -> Result<(), Excess> {
    if trace.store.bytes_on_disk() > CENSUS_BYTES {
        return Ok(());
    }
    let stored = trace.unwatched();
    let ranks = (0..trace.run.world_size).into_par_iter().map(|rank| Census::of(&stored, Rank(rank)));
    let Census { launched, collectives } = ranks.reduce(Census::default, Census::joined);
    at_most(MAX_LAUNCHED_CALLS, launched, "calls in launches of graphs")?;
    let empty = collectives.into_iter().filter_map(|(pg_id, Collectives { most, all })| {
        Some(most.saturating_mul(trace.group(pg_id)?.ranks.len() as u64).saturating_sub(all))
    });
    at_most(MAX_ABSENCES, empty.fold(0, u64::saturating_add), "places in collectives to which no rank comes")
}

#[derive(Default)]
struct Census {
    launched: u64,
    collectives: FxHashMap<PgId, Collectives>,
}

/// How many a group has on its busiest rank, and on all together.
#[derive(Default)]
struct Collectives {
    most: u64,
    all: u64,
}

/// One capture. A record that joins its body late counts for the earlier launches too, as a `source` does.
#[derive(Default)]
struct Graph {
    calls: u64,
    launches: u64,
    collectives: FxHashMap<PgId, u64>,
}

/// One rank's census, while it is read.
#[derive(Default)]
struct Counter {
    census: Census,
    graphs: FxHashMap<GraphId, Graph>,
    /// For each template of a collective outside graphs: its group, and how many rows have had it.
    issued: Vec<(PgId, u64)>,
}

/// What a row adds to a census.
#[derive(Clone, Copy)]
enum Effect {
    Nothing,
    Issues(usize),
    Launches(GraphId),
    /// With its group, if it is a collective.
    Joins(GraphId, Option<PgId>),
}

impl RowReader for Counter {
    type Template = Effect;

    fn template(&mut self, record: &Record) -> Effect {
        let collective = match record {
            Record::Op(op) if !op.kind.is_p2p() => Some(op.key.pg_id),
            Record::GraphLaunch(launch) => return Effect::Launches(launch.graph),
            _ => None,
        };
        match (record.captured_in(), collective) {
            (Some(graph), _) => Effect::Joins(graph, collective),
            (None, Some(pg_id)) => {
                self.issued.push((pg_id, 0));
                Effect::Issues(self.issued.len() - 1)
            }
            (None, None) => Effect::Nothing,
        }
    }

    #[inline]
    fn row(&mut self, effect: Effect, _: Option<u64>, _: &[u64]) {
        match effect {
            Effect::Nothing => {}
            Effect::Issues(index) => self.issued[index].1 += 1,
            Effect::Launches(id) => self.graphs.entry(id).or_default().launches += 1,
            Effect::Joins(id, collective) => {
                let graph = self.graphs.entry(id).or_default();
                graph.calls += 1;
                collective.into_iter().for_each(|pg_id| *graph.collectives.entry(pg_id).or_default() += 1);
            }
        }
    }

    fn stack(&mut self, _: StackId, _: &Arc<[Frame]>) {}

    fn record(&mut self, Entry { record, .. }: Entry) {
        if let Record::GraphCapture(capture) = record {
            self.census.close(self.graphs.remove(&capture.graph).unwrap_or_default());
        } else if let Some(id) = record.captured_in() {
            self.row(Effect::Joins(id, None), None, &[]);
        }
    }
}

impl Census {
    fn of(trace: &Trace, rank: Rank) -> Self {
        let mut counter = Counter::default();
        trace.read_rows(rank, &mut counter);
        let Counter { mut census, graphs, issued } = counter;
        issued.into_iter().for_each(|(pg_id, count)| census.issue(pg_id, count));
        graphs.into_values().for_each(|graph| census.close(graph));
        census
    }

    fn close(&mut self, Graph { calls, launches, collectives }: Graph) {
        self.launched = self.launched.saturating_add(calls.saturating_mul(launches));
        collectives.into_iter().for_each(|(pg_id, count)| self.issue(pg_id, count.saturating_mul(launches)));
    }

    /// Adds to the collectives of a census of one rank.
    fn issue(&mut self, pg_id: PgId, count: u64) {
        let group = self.collectives.entry(pg_id).or_default();
        group.all = group.all.saturating_add(count);
        group.most = group.all;
    }

    fn joined(mut self, other: Self) -> Self {
        self.launched = self.launched.saturating_add(other.launched);
        for (pg_id, Collectives { most, all }) in other.collectives {
            let group = self.collectives.entry(pg_id).or_default();
            (group.most, group.all) = (group.most.max(most), group.all.saturating_add(all));
        }
        self
    }
}
