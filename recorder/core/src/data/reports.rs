//! Gives each kernel a slot, and puts the kernels' reports together into records.

use std::collections::VecDeque;

use commtrace_kernels::device::{Report, SLOTS};
use commtrace_schemas::{Fingerprint, GraphId, Record};
use rustc_hash::FxHashMap;

use super::{Piece, Subject};
use crate::WorldId;

/// The slots from here on are for graphs. They are never used again, since a copy of a graph may outlive it.
const FIRST_IN_GRAPH: u32 = SLOTS / 8;
/// More launches of one graph than the driver lets the host run ahead.
const KEPT_LAUNCHES: usize = 4096;

/// Kernels that follow one another on a stream.
pub(super) struct Reading {
    subject: Subject,
    world: Option<WorldId>,
    pieces: Vec<Piece>,
    /// By buffer, from the pieces that have reported in this run.
    found: Vec<Fingerprint>,
    reported: usize,
    run: u32,
}

impl Reading {
    pub fn new(subject: Subject, world: Option<WorldId>, buffers: usize, pieces: Vec<Piece>) -> Self {
        Self { subject, world, pieces, found: vec![Fingerprint::default(); buffers], reported: 0, run: 0 }
    }
}

#[derive(Default)]
pub(super) struct Readings {
    /// By their first slots.
    readings: FxHashMap<u32, Reading>,
    /// By slot: the first slot of its reading, and its place there.
    owners: FxHashMap<u32, (u32, usize)>,
    free: Vec<u32>,
    /// How many slots have ever been taken outside graphs, and in them.
    taken: [u32; 2],
    outside_graphs: usize,
    launches: FxHashMap<(GraphId, WorldId), Launches>,
}

#[derive(Default)]
struct Launches {
    count: u32,
    /// The numbers of the last, newest first. One that is not written has none.
    last: VecDeque<Option<u64>>,
}

impl Readings {
    /// Forgets what an earlier recording was waiting for, and keeps the slots of that from use.
    pub fn begin_recording(&mut self) {
        *self = Self { free: std::mem::take(&mut self.free), taken: self.taken, ..Self::default() };
    }

    /// The slot for each of its pieces, of which it has some, unless there are too few.
    pub fn add(&mut self, reading: Reading) -> Option<Vec<u32>> {
        let (count, in_graph) = (reading.pieces.len(), reading.subject.graph().is_some());
        let (start, end, free) =
            if in_graph { (FIRST_IN_GRAPH, SLOTS, &mut Vec::new()) } else { (0, FIRST_IN_GRAPH, &mut self.free) };
        let (taken, reused) = (&mut self.taken[usize::from(in_graph)], count.min(free.len()));
        let fresh = u32::try_from(count - reused).ok().filter(|&fresh| fresh <= end - start - *taken)?;
        let slots = Vec::from_iter(free.drain(free.len() - reused..).chain(start + *taken..start + *taken + fresh));
        *taken += fresh;
        self.owners.extend(slots.iter().enumerate().map(|(place, &slot)| (slot, (slots[0], place))));
        self.outside_graphs += usize::from(!in_graph);
        self.readings.insert(slots[0], reading);
        Some(slots)
    }

    /// Forgets a reading of which some kernels may yet run, and so keeps its slots from use.
    pub fn give_up(&mut self, slots: &[u32]) {
        slots.iter().for_each(|slot| _ = self.owners.remove(slot));
        self.outside_graphs -= usize::from(self.readings.remove(&slots[0]).is_some() && slots[0] < FIRST_IN_GRAPH);
    }

    pub fn launched(&mut self, graph: GraphId, world: WorldId, number: Option<u64>) {
        let Launches { count, last } = self.launches.entry((graph, world)).or_default();
        *count = count.wrapping_add(1);
        last.push_front(number);
        last.truncate(KEPT_LAUNCHES);
    }

    pub fn awaits_reports(&self) -> bool {
        self.outside_graphs > 0
    }

    /// The records that a report completes.
    pub fn take_in(&mut self, report: &Report) -> Option<(Option<WorldId>, Vec<Record>)> {
        let &(first, place) = self.owners.get(&report.slot)?;
        let reading = self.readings.get_mut(&first)?;
        let graph = reading.subject.graph();
        if graph.is_some() && reading.run != report.run {
            reading.found.fill_with(Fingerprint::default);
            (reading.reported, reading.run) = (0, report.run);
        }
        let Piece { view, buffer, offset } = &reading.pieces[place];
        reading.found[*buffer].add(&report.fingerprint(view), *offset);
        reading.reported += 1;
        let is_whole = reading.reported == reading.pieces.len();
        let Some(graph) = graph else {
            self.owners.remove(&report.slot);
            // The first slot names the reading for as long as that lasts.
            self.free.extend((place > 0).then_some(report.slot));
            let Reading { subject, world, found, .. } = is_whole.then(|| self.readings.remove(&first))??;
            self.free.push(first);
            self.outside_graphs -= 1;
            return Some((world, subject.records(found, None)));
        };
        let Launches { count, last } = self.launches.get(&(graph, reading.world?)).filter(|_| is_whole)?;
        let number = (*last.get(count.wrapping_sub(report.run).wrapping_sub(1) as usize)?)?;
        Some((reading.world, reading.subject.records(reading.found.clone(), Some(number))))
    }
}
