//! Turns a history, or a part of one, into records again. Reading them gives that history.
//!
//! They are not those that were read: each call is followed by all that became of it, and what was worked out from
//! other ranks is left to be worked out again.

mod calls;
mod launches;

use commtrace_schemas::rows::{self, RowReader};
use commtrace_schemas::{Counts, Entry, Frame, Note, Record, Stack, StackId, Step, Stream, Thread, ThreadId};
use launches::Captures;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

use super::{Call, History, Kept, Seen, StepMark, direct_peers};
use crate::LaneId;

/// What tells the templates of records apart: their sort, and up to two numbers.
type TemplateKey = (&'static str, usize, u64);

struct Writer<'a, R: RowReader> {
    history: &'a History,
    kept: &'a Kept,
    out: &'a mut R,
    templates: FxHashMap<TemplateKey, R::Template>,
    stacks: FxHashSet<StackId>,
    /// The lane that each thread is on for a reader, where that is not its own.
    heads: FxHashMap<ThreadId, ThreadId>,
    captures: Captures,
    /// A call that has returned, while the next may have returned with it.
    returning: Option<Call<'a>>,
    values: Vec<u64>,
}

impl History {
    pub(super) fn write(&self, kept: &Kept, out: &mut impl RowReader) {
        let (templates, stacks, heads, values) = Default::default();
        let captures = Captures::new(kept.before.launches);
        let mut writer =
            Writer { history: self, kept, out, templates, stacks, heads, captures, returning: None, values };
        writer.begin();
        let mut marks = kept.marks.iter().map(|&index| &self.steps[index]).filter(|_| self.has_step_marks).peekable();
        let mut last = None;
        for range in &kept.calls {
            for segment in self.calls.segments_in(range.clone()) {
                while let Some(mark) = marks.next_if(|mark| mark.calls <= range.start.max(segment.range().start)) {
                    writer.mark(mark);
                }
                match segment.graph_run() {
                    // Several ranges may have parts of it.
                    Some(_) if last.replace(segment.range()) == Some(segment.range()) => {}
                    Some(run) => writer.launch(segment, run),
                    None => segment
                        .calls_in(range.clone())
                        .filter(|&call| kept.has(call))
                        .for_each(|call| writer.call(call)),
                }
            }
        }
        marks.for_each(|mark| writer.mark(mark));
        writer.end();
    }
}

impl<R: RowReader> Writer<'_, R> {
    fn begin(&mut self) {
        let history = self.history;
        if self.kept.before != Counts::default() {
            self.put(None, self.kept.before.clone());
        }
        if history.process != Default::default() {
            self.put(None, history.process.clone());
        }
        history.device.iter().for_each(|device| self.put(None, device.clone()));
        let notes = self.kept.more_notes.iter().chain(&history.notes).filter(|&note| note != direct_peers::GUESSED);
        notes.for_each(|text| self.put(None, Note { text: text.clone() }));
        let mut streams = Vec::from_iter(&history.priorities);
        streams.sort_unstable();
        streams.into_iter().for_each(|(&id, &priority)| self.put(None, Stream { id, priority }));
        for (&id, name) in &history.thread_names {
            self.put(None, Thread { id, name: Some(name.clone()), caller: None });
        }
        history.clocks.iter().for_each(|(t_ns, clock)| self.put(*t_ns, clock.clone()));
        history
            .communicators
            .iter()
            .filter(|_| self.kept.has_start_up)
            .for_each(|(t_ns, made)| self.put(*t_ns, made.clone()));
        self.capture_unlaunched();
    }

    fn end(mut self) {
        self.come_back();
        self.history.stall.iter().for_each(|stall| self.put(None, stall.clone()));
        self.put(self.history.end_ns, self.history.end.clone());
    }

    fn mark(&mut self, &StepMark { lane, t_ns, stream, seen, .. }: &StepMark) {
        self.come_back();
        let thread = self.history.lane_heads.get(lane.index()).copied().unwrap_or_default();
        self.enter(thread, lane, None);
        let step = Step { source: self.history.step_source, thread, stream, same_step: Some(false) };
        self.row(("step", thread.index(), stream.0.into()), || step.into(), t_ns, &[]);
        self.reached(t_ns, seen);
    }

    fn reached(&mut self, call_ns: Option<u64>, seen: Seen) {
        if let (Some(call_ns), Seen::Reaching(t_ns) | Seen::Past(t_ns)) = (call_ns, seen) {
            let passed = matches!(seen, Seen::Past(_));
            let make = || commtrace_schemas::Reached { passed, ..Default::default() }.into();
            self.row(("reached", 0, passed.into()), make, None, &[call_ns, t_ns.saturating_sub(call_ns)]);
        }
    }

    /// Writes what a call leans on: which lane its thread is on, and its stack.
    #[inline]
    fn enter(&mut self, thread: ThreadId, lane: LaneId, stack: Option<StackId>) {
        let head = self.history.lane_heads.get(lane.index()).copied().unwrap_or_default();
        if self.heads.get(&thread).copied().unwrap_or(thread) != head {
            self.heads.insert(thread, head);
            let name = self.history.thread_names.get(&thread).cloned();
            self.put(None, Thread { id: thread, name, caller: Some(head).filter(|&head| head != thread) });
        }
        self.name_stack(stack);
    }

    #[inline]
    fn name_stack(&mut self, stack: Option<StackId>) {
        if let Some((id, frames)) =
            stack.filter(|&id| self.stacks.insert(id)).and_then(|id| Some((id, self.history.stacks.get(&id)?)))
        {
            self.out.stack(id, frames);
        }
    }

    /// `make` gives the record, whatever it has in the place of `values`.
    #[inline]
    fn row(&mut self, key: TemplateKey, make: impl FnOnce() -> Record, t_ns: Option<u64>, values: &[u64]) {
        let template = *self.templates.entry(key).or_insert_with(|| {
            let mut record = make();
            rows::split(&mut record, &mut Vec::new());
            self.out.template(&record)
        });
        self.out.row(template, t_ns, values);
    }

    /// For a record that is rare.
    fn put(&mut self, t_ns: Option<u64>, record: impl Into<Record>) {
        let mut record = record.into();
        if rows::split(&mut record, &mut self.values) {
            let template = self.out.template(&record);
            self.out.row(template, t_ns, &self.values);
        } else {
            self.out.record(Entry { t_ns, record });
        }
    }
}

/// Puts rows together again.
pub(super) struct Entries<F> {
    pub templates: Vec<Record>,
    pub visit: F,
}

impl<F: FnMut(Entry)> RowReader for Entries<F> {
    type Template = usize;

    fn template(&mut self, record: &Record) -> usize {
        self.templates.push(record.clone());
        self.templates.len() - 1
    }

    fn row(&mut self, template: usize, t_ns: Option<u64>, values: &[u64]) {
        (self.visit)(Entry { t_ns, record: rows::join(&self.templates[template], values) });
    }

    fn stack(&mut self, id: StackId, frames: &Arc<[Frame]>) {
        (self.visit)(Entry::untimed(Stack { id, frames: frames.to_vec() }));
    }

    fn record(&mut self, entry: Entry) {
        (self.visit)(entry);
    }
}
