//! What a trace's ranks did with each group, from one reading of them.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{EndState, Entry, Group, Op, OpKind, PgId, Rank, Record, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use super::collective::Collective;
use super::ring::{Turns, goes_round};
use super::role::{Code, Signs};
use commtrace_model::custom::take_likeness;

pub(super) struct Survey {
    /// A group that cannot be, as one with a rank twice, is left out.
    pub groups: BTreeMap<PgId, Usage>,
    /// By rank.
    pub ranks: Vec<Conduct>,
}

pub(super) struct Usage {
    pub group: Group,
    positions: FxHashMap<Rank, usize>,
    /// In the order of their records, so a captured one counts once.
    pub collectives: Vec<Collective>,
    /// Each sender and receiver.
    pub links: BTreeSet<[Rank; 2]>,
    /// Whether the messages go round the group, with every member doing the same.
    pub is_ring: bool,
    pub signs: Signs,
}

#[derive(Default)]
pub(super) struct Conduct {
    /// The groups on which the rank has ops.
    pub uses: BTreeMap<PgId, Use>,
    pub created: FxHashSet<PgId>,
    pub steps: usize,
    pub finished: bool,
}

#[derive(Default)]
pub(super) struct Use {
    pub collectives: usize,
    pub messages: Vec<Message>,
    pub hears_anyone: bool,
    pub turns: Turns,
}

#[derive(Clone, Copy)]
pub(super) struct Message {
    pub is_send: bool,
    pub peer: Rank,
    pub tag: i64,
    pub count: Option<u64>,
}

impl Message {
    pub fn of(op: &Op) -> Option<Self> {
        let (is_send, count) = (op.kind == OpKind::Send, op.in_count.max(op.out_count));
        Some(Self { is_send, peer: op.peer.filter(|_| op.kind.is_p2p())?, tag: op.tag, count })
    }

    /// Its sender and its receiver, if it is `rank`'s.
    pub fn link(self, rank: Rank) -> [Rank; 2] {
        if self.is_send { [rank, self.peer] } else { [self.peer, rank] }
    }
}

impl Survey {
    pub fn of(trace: &Trace) -> Self {
        let usages = trace.groups.iter().rev().map(Usage::new).filter(|usage| {
            let members = &usage.group.ranks;
            let in_world = members.iter().all(|rank| rank.0 < trace.run.world_size);
            in_world && !members.is_empty() && usage.positions.len() == members.len()
        });
        let mut survey = Self { groups: usages.map(|usage| (usage.group.pg_id, usage)).collect(), ranks: Vec::new() };
        for rank in trace.ranks() {
            let conduct = survey.read(rank, super::read_rank(trace, rank));
            survey.ranks.push(conduct);
        }
        for usage in survey.groups.values_mut() {
            usage.collectives.iter_mut().for_each(Collective::settle);
            usage.is_ring = goes_round(usage, &survey.ranks);
        }
        survey
    }

    pub fn world_size(&self) -> u32 {
        self.ranks.len() as u32
    }

    fn read(&mut self, rank: Rank, entries: Vec<Entry>) -> Conduct {
        let (mut conduct, mut codes) = (Conduct::default(), FxHashMap::default());
        for Entry { record, .. } in entries {
            match record {
                Record::Stack(stack) => _ = codes.insert(stack.id, Code::of(&stack)),
                Record::NewGroup(call) => _ = conduct.created.insert(call.pg_id),
                Record::Step(_) => conduct.steps += 1,
                Record::End(end) => conduct.finished = end.state == EndState::Finished && !end.is_end_of_range(),
                Record::Lost(_) => break,
                Record::Wait(wait) => {
                    let Some(key) = wait.key else { continue };
                    if let Some((usage, used)) = self.groups.get_mut(&key.pg_id).zip(conduct.uses.get_mut(&key.pg_id)) {
                        usage.signs.has_futures |= wait.by_future && !key.is_p2p;
                        if key.is_p2p {
                            used.turns.wait(key.seq, wait.member);
                        }
                    }
                }
                Record::Op(mut op) => {
                    take_likeness(&mut op);
                    if let Some(usage) = self.groups.get_mut(&op.key.pg_id).filter(|usage| usage.has(rank)) {
                        usage.signs.observe(&op, op.stack.and_then(|id| *codes.get(&id)?), usage.group.ranks.len());
                        usage.observe(rank, &op, conduct.uses.entry(op.key.pg_id).or_default());
                    }
                }
                _ => {}
            }
        }
        conduct
    }
}

impl Usage {
    pub fn new(group: &Group) -> Self {
        let positions = group.ranks.iter().copied().zip(0..).collect();
        let (collectives, links, signs) = Default::default();
        Self { group: group.clone(), positions, collectives, links, is_ring: false, signs }
    }

    pub fn size(&self) -> usize {
        self.group.ranks.len()
    }

    pub fn position(&self, rank: Rank) -> Option<usize> {
        self.positions.get(&rank).copied()
    }

    pub fn has(&self, rank: Rank) -> bool {
        self.positions.contains_key(&rank)
    }

    pub fn is_used(&self) -> bool {
        !self.collectives.is_empty() || !self.links.is_empty()
    }

    /// How many places a message goes forward in the group, the shorter way round.
    pub fn shift(&self, [from, to]: [Rank; 2]) -> Option<i64> {
        let (size, from, to) = (self.size() as i64, self.position(from)? as i64, self.position(to)? as i64);
        let forward = (to - from).rem_euclid(size);
        Some(if forward * 2 > size { forward - size } else { forward })
    }

    fn observe(&mut self, rank: Rank, op: &Op, used: &mut Use) {
        if op.kind.is_p2p() {
            used.hears_anyone |= op.peer.is_none();
            if let Some(message) = Message::of(op).filter(|message| self.has(message.peer)) {
                self.links.insert(message.link(rank));
                used.turns.post(op, (self.shift(message.link(rank)).unwrap_or(0), message.is_send));
                used.messages.push(message);
            }
            return;
        }
        if used.collectives == self.collectives.len() {
            self.collectives.push(Collective::new(op, op.root.and_then(|root| self.position(root))));
        }
        let (position, size) = (self.positions[&rank], self.size());
        self.collectives[used.collectives].observe(op, position, size);
        used.collectives += 1;
    }
}
