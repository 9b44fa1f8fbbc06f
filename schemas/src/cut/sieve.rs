//! Drops a rank's calls from before a cut, and every record that speaks of them.

use rustc_hash::{FxHashMap, FxHashSet};

use super::ledger::RankCut;
use crate::{
    Done, Entry, EventId, EventRecord, GraphCapture, GraphId, GraphLaunch, Note, Op, OpKey, PgId, Record, Return,
    Source, StreamWait, ThreadId, Wait, Waited,
};

pub(super) struct Sieve<'a, F> {
    cut: &'a RankCut,
    visit: &'a mut F,
    /// The place of the next record.
    entry: u64,
    /// For each counter of keys, the first `seq` that was kept. Before that, `u64::MAX` if any was dropped.
    first_kept: FxHashMap<(PgId, bool), u64>,
    /// For each key that holes have touched: the members that they took, and whether any is left.
    holed: FxHashMap<OpKey, (Vec<u32>, bool)>,
    captured: FxHashSet<OpKey>,
    events: FxHashSet<EventId>,
    /// The threads that are in a call, and whether any of their calls was kept.
    inside: FxHashMap<ThreadId, bool>,
    /// The records of each graph, if a launch may lose some of its ops, and how many such launches there have been.
    graphs: FxHashMap<GraphId, Vec<Record>>,
    partial_launches: u32,
    /// The time of the first call or mark that was kept.
    first_ns: Option<u64>,
    /// Records that are held back: the last `clock` before the point, and a `stall` that a dropped call may end.
    clock: Option<Entry>,
    stall: Option<Entry>,
}

impl<'a, F: FnMut(Entry)> Sieve<'a, F> {
    pub fn new(cut: &'a RankCut, visit: &'a mut F) -> Self {
        visit(Entry::untimed(cut.counts.clone()));
        cut.notes.iter().for_each(|text| visit(Entry::untimed(Note { text: text.clone() })));
        let counters = cut.counts.groups.iter().flat_map(|group| {
            [
                (group.collectives > 0).then_some((group.pg_id, false)),
                group.channels.first().map(|_| (group.pg_id, true)),
            ]
        });
        let first_kept = counters.flatten().map(|counter| (counter, u64::MAX)).collect();
        let (holed, captured, events, inside, graphs, first_ns, clock, stall) = Default::default();
        let (entry, partial_launches) = (0, 0);
        Self {
            cut,
            visit,
            entry,
            first_kept,
            holed,
            captured,
            events,
            inside,
            graphs,
            partial_launches,
            first_ns,
            clock,
            stall,
        }
    }

    pub fn pass(&mut self, mut entry: Entry) {
        let place = self.entry;
        self.entry += 1;
        if place == self.cut.entry {
            self.clock.take().into_iter().for_each(&mut *self.visit);
        }
        let is_after = place >= self.cut.entry;
        if entry.record.is_lasting() {
            return self.pass_lasting(entry, is_after);
        }
        let hole = self.cut.holes.get(&place);
        let (is_kept, caller) = match &mut entry.record {
            Record::Op(op) => (self.pass_op(op, is_after, hole.is_some()), Some(op.thread)),
            Record::GraphLaunch(launch) => {
                if let Some(dropped) = hole {
                    self.capture_the_rest(launch, dropped);
                }
                (is_after, Some(launch.thread))
            }
            Record::Wait(Wait { key, member, thread, .. }) => (is_after && self.has(*key, member), Some(*thread)),
            Record::HostSync(sync) => (is_after, Some(sync.thread)),
            Record::Return(back) => (self.inside.remove(&back.thread) == Some(true), None),
            Record::Done(Done { launch: Some(number), .. }) => (is_after && *number > self.cut.counts.launches, None),
            Record::Done(Done { key, member, .. }) => (is_after && self.has(*key, member), None),
            Record::Waited(Waited { key, .. }) => (is_after && self.has(*key, &mut None), None),
            Record::Source(Source { key, member, .. }) => (is_after && self.has(Some(*key), member), None),
            Record::Reached(reached) => (self.first_ns.is_some_and(|first_ns| reached.call_ns >= first_ns), None),
            Record::StreamWait(wait) => (is_after && self.events.contains(&wait.event), None),
            Record::EventRecord(call) => {
                self.events.extend(is_after.then_some(call.event));
                (is_after, None)
            }
            Record::Counts(_) => (false, None),
            Record::Stall(_) => return self.stall = Some(entry),
            Record::Clock(_) if !is_after => return self.clock = Some(entry),
            Record::Lost(_) | Record::End(_) => (true, None),
            _ => (is_after, None),
        };
        if let Some(thread) = caller {
            self.enter(thread, is_kept);
        }
        if is_kept {
            let is_call = matches!(entry.record, Record::Step(_) | Record::EventRecord(_) | Record::StreamWait(_));
            self.first_ns = self.first_ns.or(entry.t_ns.filter(|_| is_call || caller.is_some()));
            (self.visit)(entry);
        }
    }

    pub fn finish(self) {
        self.clock.into_iter().chain(self.stall).for_each(&mut *self.visit);
        if self.cut.has_returns && self.inside.values().any(|&is_kept| !is_kept) {
            let text = "it was still waiting for an op from before the first point that all ranks have".to_owned();
            (self.visit)(Entry::untimed(Note { text }));
        }
    }

    fn enter(&mut self, thread: ThreadId, is_kept: bool) {
        *self.inside.entry(thread).or_default() |= is_kept;
        if let Some(stall) = self.stall.take().filter(|_| is_kept) {
            (self.visit)(stall);
        }
    }

    fn pass_lasting(&mut self, mut entry: Entry, is_after: bool) {
        let thread = match &entry.record {
            Record::NewGroup(call) => Some(call.thread),
            Record::DestroyGroup(call) => Some(call.thread),
            record => {
                self.note_capture(record);
                None
            }
        };
        let Some(thread) = thread else { return (self.visit)(entry) };
        // The time from such a call to the first one after the cut is not compute.
        entry.t_ns = entry.t_ns.filter(|_| is_after);
        self.enter(thread, is_after);
        (self.visit)(entry);
        if !is_after {
            self.inside.remove(&thread);
            if self.cut.has_returns {
                (self.visit)(Entry::untimed(Return { thread, failed: false }));
            }
        }
    }

    fn note_capture(&mut self, record: &Record) {
        match record {
            Record::GraphCapture(capture) => drop(self.graphs.remove(&capture.graph)),
            Record::Op(op) => drop(self.captured.insert(op.key)),
            Record::EventRecord(call) => drop(self.events.insert(call.event)),
            _ => {}
        }
        if !self.cut.holes.is_empty() {
            let mut record = record.clone();
            if let Some(&mut graph) = graph_of(&mut record) {
                self.graphs.entry(graph).or_default().push(record);
            }
        }
    }

    fn pass_op(&mut self, op: &mut Op, is_after: bool, is_hole: bool) -> bool {
        let first_kept = self.first_kept.entry((op.key.pg_id, op.key.is_p2p)).or_insert(u64::MAX);
        if is_hole {
            let has_kept = *first_kept <= op.key.seq && op.member.is_some_and(|member| member > 0);
            self.holed.entry(op.key).or_insert((Vec::new(), has_kept)).0.push(op.member.unwrap_or(0));
        } else if is_after {
            *first_kept = op.key.seq.min(*first_kept);
            self.holed.entry(op.key).and_modify(|(_, has_kept)| *has_kept = true);
            self.has(Some(op.key), &mut op.member);
        }
        is_after && !is_hole
    }

    /// Whether an op that a record names is still there, or never was. If so, `member` is its place in what is left.
    fn has(&self, key: Option<OpKey>, member: &mut Option<u32>) -> bool {
        let Some(key) = key.filter(|key| !self.captured.contains(key)) else { return true };
        let Some((dropped, has_kept)) = self.holed.get(&key) else {
            return self.first_kept.get(&(key.pg_id, key.is_p2p)).is_none_or(|&first| key.seq >= first);
        };
        let is_there = *has_kept && member.is_none_or(|member| !dropped.contains(&member));
        *member = member.map(|member| member.saturating_sub(dropped.iter().filter(|&&it| it < member).count() as u32));
        is_there
    }

    /// Gives a launch a graph of its own, without the ops at these places.
    fn capture_the_rest(&mut self, launch: &mut GraphLaunch, dropped: &[usize]) {
        let (graph, mut ops) = (GraphId(u32::MAX - self.partial_launches), 0..);
        self.partial_launches += 1;
        for mut record in self.graphs.get(&launch.graph).cloned().unwrap_or_default() {
            if !matches!(record, Record::Op(_)) || ops.next().is_some_and(|place| !dropped.contains(&place)) {
                graph_of(&mut record).into_iter().for_each(|id| *id = graph);
                (self.visit)(Entry::untimed(record));
            }
        }
        launch.graph = graph;
    }
}

/// The graph that a record begins or is part of.
fn graph_of(record: &mut Record) -> Option<&mut GraphId> {
    match record {
        Record::GraphCapture(GraphCapture { graph, .. }) => Some(graph),
        Record::Op(Op { graph, .. })
        | Record::Wait(Wait { graph, .. })
        | Record::Source(Source { graph, .. })
        | Record::EventRecord(EventRecord { graph, .. })
        | Record::StreamWait(StreamWait { graph, .. }) => graph.as_mut(),
        _ => None,
    }
}
