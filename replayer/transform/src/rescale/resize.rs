//! Gives a trace another number of ranks.

use std::collections::BTreeMap;

use commtrace_schemas::{Entry, Group, MAX_RANKS, NewGroup, Op, OpKind, PgId, Rank, Record, Run, Trace};
use rustc_hash::FxHashMap;

use super::axis::Axis;
use super::choice::{Choice, DataParallel, choose};
use super::collective::Collective;
use super::regroup::{positions, regroup};
use super::survey::{Survey, Usage};
use super::volume::{Keep, Volumes};
use super::{Rescaled, UNDEFINED, derived, move_counts, name_of, ranks};
use commtrace_model::custom::as_its_like;

#[derive(Clone, Debug, Default)]
pub struct Resize {
    pub ranks: u32,
    /// Without these, the trace decides.
    pub data_parallel: Option<DataParallel>,
    /// Groups that are not to grow or shrink, by id or description.
    pub keep_shape: Vec<String>,
    pub keep: Option<Keep>,
}

/// The trace with `to.ranks` ranks, or else why no rule gives one, and which sizes would do.
pub fn resize(trace: Trace, to: &Resize) -> Result<Rescaled, String> {
    if !(1..=MAX_RANKS).contains(&to.ranks) {
        return Err(format!("a trace has from 1 to {MAX_RANKS} ranks"));
    }
    if trace.run.world_size == 0 {
        return Err("the trace has no ranks to make others from".to_owned());
    }
    let survey = Survey::of(&trace);
    let choice = choose(&survey, to)?;
    let replica = survey.world_size() / choice.axis.length;
    if to.ranks.is_multiple_of(replica) {
        stretch(trace, survey, choice, to.ranks / replica, to.keep)
    } else if choice.has_second {
        let Rescaled { trace, mut assumptions } = stretch(trace, survey, choice, 1, to.keep)?;
        assumptions.push(format!(
            "{} is no multiple of {replica}, so that replica is rescaled in turn, with its groups numbered anew",
            to.ranks
        ));
        let trace = resize(trace, to)?.noted_in(&mut assumptions);
        Ok(Rescaled { trace, assumptions })
    } else {
        let below = (to.ranks / replica).max(1) * replica;
        Err(format!(
            "{} keep their shape, so the number of ranks must be a multiple of {replica}, such as {below} or {}; \
             if they are data-parallel, name one with --data-parallel",
            choice.fixed,
            below + replica
        ))
    }
}

struct Resized {
    trace: Trace,
    survey: Survey,
    axis: Axis,
    length: u32,
    copies: BTreeMap<PgId, Vec<PgId>>,
    /// By the old id.
    across: FxHashMap<PgId, Across>,
}

/// A group that has grown or shrunk.
struct Across {
    members: Vec<Rank>,
    positions: FxHashMap<Rank, usize>,
    /// For each member, its model's position in the old group.
    models: Vec<usize>,
    collectives: Vec<Collective>,
    /// Whether its messages go round it, from one replica to the next.
    is_ring: bool,
}

fn stretch(trace: Trace, survey: Survey, choice: Choice, length: u32, keep: Option<Keep>) -> Result<Rescaled, String> {
    let (axis, regrouped) = (choice.axis, regroup(&survey, &choice, length));
    let mut assumptions = choice.assumptions;
    assumptions.push(match (axis.length, length) {
        (1, 1) => "the only replica stays".to_owned(),
        (1, new) => format!("1 replica becomes {new}, each with the recorded ops and gaps"),
        (old, new) if new > old => {
            format!("{old} replicas become {new}, which repeat the recorded ones' ops and gaps in turn")
        }
        (old, 1) => format!("of {old} replicas the first stays, with its recorded ops and gaps"),
        (old, new) => format!("of {old} replicas the first {new} stay, with their recorded ops and gaps"),
    });
    let (mut volumes, mut across, mut ring) = (Volumes::new(keep), FxHashMap::default(), None);
    for id in choice.across {
        let (usage, group) = (&survey.groups[&id], &regrouped.groups[regrouped.copies[&id][0].index()]);
        let grown = Across::new(usage, group, axis, length, &mut volumes)?;
        ring = ring.or(grown.is_ring.then_some(&usage.group));
        across.insert(id, grown);
    }
    assumptions.extend(volumes.assumptions());
    assumptions
        .extend(ring.map(|group| format!("the messages of {} go round a ring, which changes with it", name_of(group))));
    assumptions.extend(regrouped.left_out.first().map(|id| {
        format!(
            "{} is left out, as is any other that has no ops and does not fit the mesh",
            name_of(&survey.groups[id].group)
        )
    }));
    let run = Run { world_size: survey.world_size() / axis.length * length, ..trace.run.clone() };
    let label = ("rescaled_from_ranks", survey.world_size().to_string());
    let resized = Resized { trace, survey, axis, length, copies: regrouped.copies, across };
    Ok(Rescaled { trace: derived(run, label, regrouped.groups, move |rank| resized.read(rank)), assumptions })
}

/// The recorded rank of which `rank` is a copy, once `axis` has `length`.
fn model_of(rank: Rank, axis: Axis, length: u32) -> Rank {
    let new = Axis { length, ..axis };
    new.moved(rank, new.replica(rank) % axis.length, axis.length)
}

impl Across {
    fn new(usage: &Usage, group: &Group, axis: Axis, length: u32, volumes: &mut Volumes) -> Result<Self, String> {
        let (members, positions) = (group.ranks.clone(), positions(group));
        let is_ring = !axis.holds_messages_of(usage);
        let reach = usage.links.iter().filter_map(|&link| usage.shift(link)).map(i64::unsigned_abs).max().unwrap_or(0);
        if is_ring && reach >= members.len() as u64 {
            return Err(format!(
                "the messages of {} go {reach} place(s) round a ring, which needs more than {}; ask for more ranks",
                name_of(&usage.group),
                ranks(members.len())
            ));
        }
        let models: Vec<_> = members.iter().filter_map(|&rank| usage.position(model_of(rank, axis, length))).collect();
        let resize = |old: &Collective| {
            let root = old.root.map(|root| usage.group.ranks[root]);
            let root = root.map(|root| positions[&axis.moved(root, axis.replica(root) % length, length)]);
            Collective { root, shares: volumes.resize(usage, old, &models), ..*old }
        };
        let collectives = usage.collectives.iter().map(resize).collect();
        Ok(Self { members, positions, models, collectives, is_ring })
    }
}

impl Resized {
    fn read(&self, rank: Rank) -> Vec<Entry> {
        let (model, replica) = (model_of(rank, self.axis, self.length), self.replica(rank));
        let is_member = |id: &PgId| self.survey.groups.get(id).is_none_or(|usage| usage.has(model));
        let creates_all = !self.survey.ranks[model.index()].created.iter().all(is_member);
        let new_id = |id: PgId| {
            let copy = if self.across.contains_key(&id) { 0 } else { replica / self.axis.length };
            self.copies.get(&id).and_then(|copies| copies.get(copy as usize).copied()).unwrap_or(UNDEFINED)
        };
        let (mut entries, mut issued) = (Vec::new(), FxHashMap::default());
        for Entry { t_ns, mut record } in super::read_rank(&self.trace, model) {
            match &mut record {
                Record::NewGroup(call) if creates_all && self.copies.contains_key(&call.pg_id) => {
                    let calls = self.copies[&call.pg_id].iter().map(|&pg_id| NewGroup { pg_id, ..call.clone() });
                    entries.extend(calls.map(|call| Entry { t_ns, record: call.into() }));
                    continue;
                }
                Record::NewGroup(call) if new_id(call.pg_id) == UNDEFINED => continue,
                Record::DestroyGroup(call) if new_id(call.pg_id) == UNDEFINED => continue,
                Record::Communicator(made) if new_id(made.pg_id) == UNDEFINED => continue,
                Record::Communicator(made) => made.peer = made.peer.map(|peer| self.peer(made.pg_id, rank, peer, true)),
                Record::Source(source) => source.peer = self.peer(source.key.pg_id, rank, source.peer, false),
                Record::Counts(counts) => move_counts(counts, |id, peer, is_send| self.peer(id, rank, peer, is_send)),
                Record::Op(op) => as_its_like(op, |op| self.rewrite(op, rank, issued.entry(op.key.pg_id).or_default())),
                _ => {}
            }
            record.for_each_pg_id(|id| *id = new_id(*id));
            entries.push(Entry { t_ns, record });
        }
        entries
    }

    fn replica(&self, rank: Rank) -> u32 {
        Axis { length: self.length, ..self.axis }.replica(rank)
    }

    /// `issued` counts the collectives before it on its group.
    fn rewrite(&self, op: &mut Op, rank: Rank, issued: &mut usize) {
        let id = op.key.pg_id;
        if op.kind.is_p2p() {
            op.peer = op.peer.map(|peer| self.peer(id, rank, peer, op.kind == OpKind::Send));
        } else if let Some(across) = self.across.get(&id) {
            if let Some((collective, &position)) = across.collectives.get(*issued).zip(across.positions.get(&rank)) {
                collective.write(op, &across.members, position, |member| across.models[member]);
            }
            *issued += 1;
        } else {
            op.root = op.root.map(|root| self.peer(id, rank, root, true));
        }
    }

    /// Who is to `rank` what `peer` was to its model.
    fn peer(&self, id: PgId, rank: Rank, peer: Rank, is_send: bool) -> Rank {
        let round_the_ring = || {
            let (across, model) =
                (self.across.get(&id).filter(|it| it.is_ring)?, model_of(rank, self.axis, self.length));
            let usage = &self.survey.groups[&id];
            let shift = if is_send { usage.shift([model, peer])? } else { -usage.shift([peer, model])? };
            let position = (*across.positions.get(&rank)? as i64 + shift).rem_euclid(across.members.len() as i64);
            Some(across.members[position as usize])
        };
        match round_the_ring() {
            Some(peer) => peer,
            None if peer.0 >= self.survey.world_size() => Rank(u32::MAX),
            None => self.axis.moved(peer, self.replica(rank), self.length),
        }
    }
}
