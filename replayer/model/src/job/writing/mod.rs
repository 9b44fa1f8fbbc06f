//! Turns a history, or a part of one, into records again. Reading them gives that history.
//!
//! They are not those that were read: each call is followed by all that became of it, and what was worked out from
//! other ranks is left to be worked out again.

mod calls;
mod launches;
mod values;

use commtrace_schemas::rows::{self, RowReader};
use commtrace_schemas::{
    Counts, Entry, Frame, Handling, HostSpan, HostSpanKind, Note, Record, Stack, StackId, Step, Stream, Thread,
    ThreadId,
};
use launches::Captures;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::sync::Arc;

use super::reading::Reader;
use super::splice::Lanes;
use super::{Call, Cut, History, Kept, Seen, StepMark, StepWork, direct_peers};
use crate::{CallId, LaneId, UpdateValues};

/// What tells the templates of records apart: their sort, and up to two numbers.
type TemplateKey = (&'static str, usize, u64);

struct Writer<'a, R: RowReader> {
    history: &'a History,
    kept: &'a Kept,
    out: &'a mut R,
    templates: FxHashMap<TemplateKey, R::Template>,
    /// Numbers what steps work on, for the keys of their templates.
    works: FxHashMap<(StepWork, commtrace_schemas::StreamId), u64>,
    stacks: FxHashSet<StackId>,
    /// The lane that each thread is on for a reader, where that is not its own.
    heads: FxHashMap<ThreadId, ThreadId>,
    captures: Captures,
    /// What is left of [`super::RankData::handling`].
    handling: &'a [(CallId, Option<u64>, Handling)],
    /// Likewise, of those after the first call that is kept.
    updates: &'a [UpdateValues],
    /// A call that has returned, while the next may have returned with it.
    returning: Option<Call<'a>>,
    values: Vec<u64>,
}

impl History {
    pub(super) fn write(&self, kept: &Kept, out: &mut impl RowReader) {
        let mut writer = Writer::new(self, kept, out);
        writer.stretch(&kept.calls, kept.marks.iter().copied(), Lanes::All);
        writer.end();
    }

    /// In the order given, which need not be the rank's.
    pub(super) fn write_stretches(&self, stretches: &[(Range<Cut>, Lanes)], out: &mut Reader<'_>) {
        let kept = Kept::all(self);
        let mut writer = Writer::new(self, &kept, out);
        for (Range { start, end }, lanes) in stretches {
            // A copy of a thread's last op has that op's key.
            writer.out.end_batches();
            let calls = start.calls..end.calls;
            writer.stretch(
                Some(&calls).filter(|it| !it.is_empty()).map_or(&[], std::slice::from_ref),
                start.marks..end.marks,
                *lanes,
            );
        }
        writer.end();
    }
}

impl<'a, R: RowReader> Writer<'a, R> {
    fn new(history: &'a History, kept: &'a Kept, out: &'a mut R) -> Self {
        let (templates, works, stacks, heads, values) = Default::default();
        let (captures, handling) = (Captures::new(kept.before.launches), &history.handling[..]);
        let (updates, first) = (&history.values.updates, kept.calls.first().map_or(usize::MAX, |calls| calls.start));
        let (updates, returning) = (&updates[updates.partition_point(|it| first > 0 && it.calls <= first)..], None);
        let mut writer = Self {
            history,
            kept,
            out,
            templates,
            works,
            stacks,
            heads,
            captures,
            handling,
            updates,
            returning,
            values,
        };
        writer.begin();
        writer
    }

    fn stretch(&mut self, calls: &[Range<usize>], marks: impl Iterator<Item = usize>, lanes: Lanes) {
        let (history, kept, mut last) = (self.history, self.kept, None);
        let marks = marks.map(|index| &history.steps[index]);
        let mut marks = marks.filter(|mark| history.has_step_marks && lanes.has(mark.lane)).peekable();
        for range in calls {
            for segment in history.calls.segments_in(range.clone()) {
                while let Some(mark) = marks.next_if(|mark| mark.calls <= range.start.max(segment.range().start)) {
                    self.mark(mark);
                }
                match segment.graph_run() {
                    // Several ranges may have parts of it.
                    Some(run) if !lanes.has(run.lane) || last.replace(segment.range()) == Some(segment.range()) => {}
                    Some(run) => self.launch(segment, run),
                    None => {
                        for call in segment.calls_in(range.clone()).filter(|&it| lanes.has(it.lane()) && kept.has(it)) {
                            self.handle_up_to(call.id);
                            self.updates_up_to(call.id.index());
                            self.call(call);
                        }
                    }
                }
            }
        }
        marks.for_each(|mark| self.mark(mark));
    }

    /// Writes the exceptions that came before a call.
    #[inline]
    fn handle_up_to(&mut self, call: CallId) {
        while let Some(((_, t_ns, handling), rest)) = self.handling.split_first().filter(|(first, _)| first.0 <= call) {
            self.come_back();
            self.put(*t_ns, handling.clone());
            self.handling = rest;
        }
    }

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
        let idling = history.idle.on.iter().map(|(id, _)| id);
        let unnamed = history.background.iter().chain(idling).filter(|id| !history.thread_names.contains_key(id));
        history.thread_names.keys().chain(unnamed).for_each(|&id| self.thread(id, None));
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
        self.handle_up_to(CallId(u32::MAX));
        let Self { history, kept, .. } = self;
        self.updates_up_to(kept.calls.last().map_or(0, |calls| calls.end));
        let first =
            kept.calls.iter().flat_map(|calls| history.calls.range(calls.start.max(kept.timed_from)..calls.end));
        let first_ns = first.take(1).find_map(Call::t_ns);
        let from_ns = first_ns.filter(|_| kept.calls.len() == 1);
        // A wait for work goes with its step, whose time would be wrong without it.
        let is_kept = |span: &HostSpan| match span.kind {
            HostSpanKind::Idle => match history.steps.partition_point(|mark| mark.t_ns <= Some(span.start_ns)) {
                next if next < history.steps.len() => kept.marks.binary_search(&next).is_ok(),
                _ => first_ns <= Some(span.start_ns.saturating_add(span.duration_ns)) || !history.steps.is_empty(),
            },
            _ => from_ns.is_some_and(|from_ns| span.start_ns >= from_ns),
        };
        history.host_spans.records().filter(is_kept).for_each(|span| self.put(None, span));
        if from_ns.is_some() {
            history.gpu_clocks.iter().for_each(|(t_ns, clocks)| self.put(*t_ns, clocks.clone()));
        }
        let hardware =
            history.hardware.0.iter().filter(|it| it.t_ns >= first_ns || matches!(it.record, Record::Health(_)));
        hardware.for_each(|it| self.put(it.t_ns, it.record.clone()));
        self.history.stall.iter().for_each(|stall| self.put(None, stall.clone()));
        self.put(self.history.end_ns, self.history.end.clone());
    }

    fn mark(&mut self, &StepMark { lane, t_ns, stream, seen, work, .. }: &StepMark) {
        self.come_back();
        let thread = self.history.head_of(lane);
        self.enter(thread, lane, None);
        let step = Step { source: self.history.step_source, thread, stream, same_step: Some(false), ..Step::default() };
        let next = self.works.len() as u64;
        let number = *self.works.entry((work, stream)).or_insert(next);
        self.row(("step", thread.index(), number), || work.stated_in(step).into(), t_ns, &[]);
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
        let head = self.history.head_of(lane);
        if self.heads.get(&thread).copied().unwrap_or(thread) != head {
            self.heads.insert(thread, head);
            self.thread(thread, Some(head).filter(|&head| head != thread));
        }
        self.name_stack(stack);
    }

    fn thread(&mut self, id: ThreadId, caller: Option<ThreadId>) {
        let (name, background) = (self.history.thread_names.get(&id).cloned(), self.history.background.contains(&id));
        let idles_on = self.history.idle.on.clone().and_then(|(thread, queue)| (thread == id).then_some(queue));
        self.put(None, Thread { id, name, caller, background, idles_on });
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
