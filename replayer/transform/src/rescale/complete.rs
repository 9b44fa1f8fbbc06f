//! Fills in the ranks that a trace lacks.

use commtrace_schemas::{Entry, Group, Op, OpKind, PgId, Rank, Record, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use super::role::Role;
use super::survey::{Message, Survey, Usage};
use super::symmetry::Mesh;
use super::twins::Twins;
use super::{Rescaled, derived, move_counts, name_of};
use commtrace_model::custom::as_its_like;

/// A group, a sender and a receiver, and a tag.
type Channel = (PgId, [Rank; 2], i64);

/// How a missing rank is made from its model.
struct Likeness {
    model: Rank,
    /// For each group of the model, the missing rank's.
    groups: FxHashMap<PgId, PgId>,
}

struct Completed {
    trace: Trace,
    survey: Survey,
    copies: FxHashMap<Rank, Likeness>,
    /// For each group with no member in the trace, the one whose collectives it repeats.
    repeats: FxHashMap<PgId, PgId>,
    /// The size of each message, as the first rank to speak of it has it.
    channels: FxHashMap<Channel, Vec<Option<u64>>>,
    missing: FxHashSet<Rank>,
}

/// The trace with a copy of a fitting rank for each of `missing`, or else why one of them has none.
pub fn complete(trace: Trace, missing: &[Rank]) -> Result<Rescaled, String> {
    let survey = Survey::of(&trace);
    let next_id = trace.groups.last().map_or(0, |group| group.pg_id.0.saturating_add(1));
    let (mesh, mut twins) = (Mesh::of(&survey), Twins::new(&survey, next_id));
    let models: Vec<_> = trace.ranks().filter(|rank| !survey.ranks[rank.index()].uses.is_empty()).collect();
    let of_one_model =
        survey.groups.values().filter(|it| it.size() < survey.ranks.len() && Role::of(it, &survey).score < 0);
    let model_axes = of_one_model.fold(0, |axes, usage| axes | mesh.spanned(&usage.group.ranks));
    let (copies, repeats, channels) = Default::default();
    let mut whole = Completed { trace, survey, copies, repeats, channels, missing: missing.iter().copied().collect() };
    models.iter().for_each(|&rank| whole.note_messages(rank, &Likeness { model: rank, groups: FxHashMap::default() }));

    for &rank in missing {
        let mut nearest = models.clone();
        nearest.sort_by_cached_key(|&model| {
            let apart = mesh.spanned(&[model, rank]);
            ((apart & model_axes).count_ones(), apart.count_ones(), model.0.abs_diff(rank.0))
        });
        let mut tries = nearest.into_iter().map(|model| whole.fit(rank, model, &mesh, &mut twins));
        let copy = match tries.next().ok_or("no rank in the trace has any ops")? {
            Ok(copy) => copy,
            Err(why) => {
                tries.find_map(Result::ok).ok_or_else(|| format!("no rank in the trace is like rank {rank}: {why}"))?
            }
        };
        whole.adopt(rank, copy, &twins);
    }

    let mut assumptions = Vec::new();
    if let Some(first) = missing.first() {
        let model = whole.copies[first].model;
        assumptions.push(format!(
            "a missing rank has the ops and gaps of the nearest rank with a like place in its groups, as rank {first} \
             has rank {model}'s, and the sizes that its partners expect"
        ));
    }
    let known: FxHashSet<_> = whole.trace.groups.iter().map(|group| group.pg_id).collect();
    let added = whole.survey.groups.values().map(|usage| &usage.group).filter(|group| !known.contains(&group.pg_id));
    let added: Vec<Group> = added.cloned().collect();
    assumptions.extend(added.first().map(|group| {
        format!("the ranks form a regular mesh, which adds {} group(s) such as {}", added.len(), name_of(group))
    }));
    let (run, groups) = (whole.trace.run.clone(), [whole.trace.groups.clone(), added].concat());
    let trace = derived(run, ("copied_ranks", missing.len().to_string()), groups, move |rank| whole.read(rank));
    Ok(Rescaled { trace, assumptions })
}

impl Completed {
    /// How `model` would stand in for `rank`, or else why it cannot.
    fn fit(&self, rank: Rank, model: Rank, mesh: &Mesh, twins: &mut Twins) -> Result<Likeness, String> {
        let (conduct, apart) = (&self.survey.ranks[model.index()], mesh.spanned(&[model, rank]));
        let own = self.survey.groups.values().filter(|it| it.has(model));
        let groups = own.filter_map(|it| Some((it.group.pg_id, twins.of(&it.group, mesh, [model, rank])?))).collect();
        let copy = Likeness { model, groups };
        let differs = |usage: &Usage| format!("rank {model} has another part in {}", name_of(&usage.group));
        let mut spoken = FxHashSet::default();
        for (id, used) in &conduct.uses {
            let usage = &self.survey.groups[id];
            let twin = *copy.groups.get(id).ok_or_else(|| differs(usage))?;
            if !usage.is_ring && used.messages.iter().any(|it| mesh.spanned(&[model, it.peer]) & apart != 0) {
                let name = name_of(&usage.group);
                return Err(format!(
                    "the ranks of {name} pass messages on as a pipeline's stages do, and none at its stage is there"
                ));
            }
            let Some(other) = self.survey.groups.get(self.repeats.get(&twin).unwrap_or(&twin)) else { continue };
            let (mine, theirs) = (&usage.collectives, &other.collectives);
            let agree = mine.iter().zip(theirs).all(|(a, b)| a.kind == b.kind)
                && (!conduct.finished || mine.len() == theirs.len());
            if !agree && self.is_witnessed(other) {
                return Err(differs(other));
            }
            for message in used.messages.iter().filter(|_| other.has(rank)) {
                let message = Message { peer: shifted(usage, other, [model, rank], message.peer), ..*message };
                let listens =
                    |peer: Rank| self.survey.ranks[peer.index()].uses.get(&twin).is_some_and(|it| it.hears_anyone);
                if !(self.missing.contains(&message.peer)
                    || other.links.contains(&message.link(rank))
                    || listens(message.peer))
                {
                    return Err(differs(other));
                }
                spoken.insert((twin, message.link(rank)));
            }
        }
        let covered: FxHashSet<_> = conduct.uses.keys().map(|id| copy.groups[id]).collect();
        let lacks = |&(id, usage): &(&PgId, &Usage)| {
            let unanswered = |link: &[Rank; 2]| link.contains(&rank) && !spoken.contains(&(*id, *link));
            usage.has(rank)
                && ((!usage.collectives.is_empty() && !covered.contains(id)) || usage.links.iter().any(unanswered))
        };
        self.survey.groups.iter().find(lacks).map_or(Ok(copy), |(_, usage)| Err(differs(usage)))
    }

    fn is_witnessed(&self, usage: &Usage) -> bool {
        usage.group.ranks.iter().any(|rank| !self.missing.contains(rank))
    }

    fn adopt(&mut self, rank: Rank, copy: Likeness, twins: &Twins) {
        for (&id, &twin) in &copy.groups {
            self.survey.groups.entry(twin).or_insert_with(|| Usage::new(twins.invented(twin)));
            if !self.is_witnessed(&self.survey.groups[&twin]) {
                self.repeats.entry(twin).or_insert(id);
            }
        }
        self.note_messages(rank, &copy);
        self.copies.insert(rank, copy);
    }

    fn note_messages(&mut self, rank: Rank, copy: &Likeness) {
        let mut own = FxHashMap::<(Channel, bool), Vec<_>>::default();
        for (&id, used) in &self.survey.ranks[copy.model.index()].uses {
            for &message in &used.messages {
                own.entry((self.channel(rank, copy, id, message), message.is_send)).or_default().push(message.count);
            }
        }
        own.into_iter().for_each(|((channel, _), counts)| _ = self.channels.entry(channel).or_insert(counts));
    }

    fn channel(&self, rank: Rank, copy: &Likeness, id: PgId, message: Message) -> Channel {
        let message = Message { peer: self.peer(rank, copy, id, message.peer), ..message };
        (copy.groups.get(&id).copied().unwrap_or(id), message.link(rank), message.tag)
    }

    fn peer(&self, rank: Rank, copy: &Likeness, id: PgId, peer: Rank) -> Rank {
        let groups = &self.survey.groups;
        copy.groups.get(&id).map_or(peer, |twin| shifted(&groups[&id], &groups[twin], [copy.model, rank], peer))
    }

    fn read(&self, rank: Rank) -> Vec<Entry> {
        let Some(copy) = self.copies.get(&rank) else { return self.trace.read_rank(rank) };
        let (mut entries, created) =
            (super::read_rank(&self.trace, copy.model), &self.survey.ranks[copy.model.index()].created);
        let (mut collectives, mut messages) = (FxHashMap::default(), FxHashMap::default());
        for Entry { record, .. } in &mut entries {
            match record {
                // A rank that takes part in creating other ranks' groups makes the same calls as they do.
                Record::NewGroup(call) if copy.groups.get(&call.pg_id).is_some_and(|it| created.contains(it)) => {
                    continue;
                }
                Record::Source(source) => source.peer = self.peer(rank, copy, source.key.pg_id, source.peer),
                Record::Communicator(made) => made.peer = made.peer.map(|peer| self.peer(rank, copy, made.pg_id, peer)),
                Record::Counts(counts) => move_counts(counts, |id, peer, _| self.peer(rank, copy, id, peer)),
                Record::Op(op) => as_its_like(op, |op| match op.kind.is_p2p() {
                    true => self.rewrite_message(op, rank, copy, &mut messages),
                    false => self.rewrite_collective(op, rank, copy, collectives.entry(op.key.pg_id).or_default()),
                }),
                _ => {}
            }
            record.for_each_pg_id(|id| *id = copy.groups.get(id).copied().unwrap_or(*id));
        }
        entries
    }

    fn rewrite_collective(&self, op: &mut Op, rank: Rank, copy: &Likeness, issued: &mut usize) {
        let Some(twin) = copy.groups.get(&op.key.pg_id) else { return };
        let (groups, usage) = (&self.survey.groups, &self.survey.groups[twin]);
        let known = [self.repeats.get(twin).unwrap_or(twin), &op.key.pg_id];
        let collective = known.into_iter().find_map(|id| groups[id].collectives.get(*issued));
        if let Some((collective, position)) = collective.zip(usage.position(rank)) {
            collective.write(op, &usage.group.ranks, position, |member| member);
        }
        *issued += 1;
    }

    fn rewrite_message(
        &self,
        op: &mut Op,
        rank: Rank,
        copy: &Likeness,
        issued: &mut FxHashMap<(Channel, bool), usize>,
    ) {
        let Some(message) = Message::of(op) else { return };
        let channel = self.channel(rank, copy, op.key.pg_id, message);
        let ordinal = *issued.entry((channel, message.is_send)).and_modify(|count| *count += 1).or_default();
        op.peer = Some(channel.1[usize::from(message.is_send)]);
        if let Some(&count) = self.channels.get(&channel).and_then(|counts| counts.get(ordinal)) {
            (op.in_count, op.out_count) = if op.kind == OpKind::Send { (count, Some(0)) } else { (Some(0), count) };
        }
    }
}

/// The member of `twin` that is as far from `rank` as `peer` is from `model` in `usage`.
fn shifted(usage: &Usage, twin: &Usage, [model, rank]: [Rank; 2], peer: Rank) -> Rank {
    let position =
        || Some((twin.position(rank)? + usage.size() + usage.position(peer)? - usage.position(model)?) % usage.size());
    position().map_or(peer, |position| twin.group.ranks[position])
}
