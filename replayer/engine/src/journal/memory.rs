//! A journal with no shard, for a process that runs very many ranks.
//!
//! A shard costs its rank a file, several mappings and a copy of every group. Here a rank keeps only its notes, and its
//! records are made from those whenever they are read.

use commtrace_model::CallId;
use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Done, End, EndState, Entry, Record};

use super::{Journal, Note, Store};
use crate::script::{CallRecords, Stacks};

pub(super) enum Event {
    Note(Note),
    Done { call: CallId, round: u32, member: Option<u32>, duration_ns: u64 },
    Record(Box<Record>),
}

#[derive(Default)]
pub(super) struct Events {
    /// The process and the device.
    opening: Vec<Entry>,
    timed: Vec<(u64, Event)>,
}

impl Events {
    pub fn new(opening: Vec<Entry>) -> Self {
        Self { opening, timed: Vec::new() }
    }

    pub fn push(&mut self, t_ns: u64, event: Event) {
        self.timed.push((t_ns, event));
    }

    /// What the communicators cost outlives a soak's round.
    pub fn forget_calls(&mut self) {
        self.timed.retain(|(_, event)| matches!(event, Event::Record(it) if matches!(**it, Record::Communicator(_))));
    }
}

/// What a rank did, once the run has ended.
pub(crate) struct Records {
    pub(super) events: Events,
    pub(super) calls: CallRecords,
    pub(super) stacks: Stacks,
    /// When the run ended, if the rank had not.
    pub(super) stalled_ns: Option<u64>,
    pub ops_completed: u64,
}

impl Journal<'_> {
    /// `None` if its records are in a shard.
    pub fn take_records(&self) -> Option<Records> {
        let mut state = self.caught_up();
        let Store::Memory(events) = &mut state.store else { return None };
        let events = std::mem::take(events);
        let (stacks, stalled_ns) = (self.script.stacks.clone(), (!state.has_ended).then(now_ns));
        Some(Records { events, calls: state.calls.clone(), stacks, stalled_ns, ops_completed: state.ops_completed })
    }
}

impl Records {
    /// Gives what a reader of the rank's shard would have got.
    pub fn for_each(&self, visit: &mut dyn FnMut(Entry)) {
        self.events.opening.iter().cloned().for_each(&mut *visit);
        self.stacks.entries().for_each(&mut *visit);
        let mut calls = self.calls.clone();
        for &(t_ns, ref event) in &self.events.timed {
            match *event {
                Event::Note(note) => note.for_each_record(&mut calls, |record| visit(Entry::at(t_ns, record.clone()))),
                Event::Done { call, round, member, duration_ns } => {
                    let (key, done_ns, duration_ns) = (calls.key_in(call, round), Some(t_ns), Some(duration_ns));
                    visit(Entry::untimed(Done { key, done_ns, duration_ns, member, ..Done::default() }));
                }
                Event::Record(ref record) => visit(Entry::at(t_ns, Record::clone(record))),
            }
        }
        if let Some(t_ns) = self.stalled_ns {
            visit(Entry::at(t_ns, End { heartbeat_ns: Some(t_ns), ..End::new(EndState::Stalled) }));
        }
    }
}
