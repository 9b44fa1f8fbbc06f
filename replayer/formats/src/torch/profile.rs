//! A rank as torch's profiler saw it, on its way from an Execution Trace or a Kineto trace to a capture.

use std::collections::BTreeSet;

use commtrace_schemas::OpKind;

use super::facts::{Facts, Layer};
use super::layers::{Draft, Events, Span};
use super::names::Role;
use super::waits::Waits;
use crate::capture::{Batch, Call, Capture, Event, Form, Hint, Mark, Maybe, State, Timing, draining, intern};
use crate::memo::Memo;

/// gloo has two threads for each group.
const THREADS_A_GROUP: usize = 2;

#[derive(Default)]
pub struct Profile {
    pub events: Events,
    /// Whether the spans' starts and ends are times.
    pub is_timed: bool,
    pub has_kernels: bool,
    /// The default group's libraries.
    pub backends: Vec<String>,
    steps: Vec<StepEnd>,
    /// The earliest step's start, and its number.
    first_step: Option<(StepEnd, Option<u64>)>,
}

/// A stretch of a thread's time in which a call can launch a kernel.
pub struct Launching {
    pub start: u64,
    pub end: u64,
    pub thread: u32,
    pub call: u32,
}

/// What the calls or waits with the same layers have alike. A wait has no group and no forms.
struct Template {
    facts: Facts,
    group: u32,
    forms: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct StepEnd {
    place: u64,
    t_ns: Maybe,
    by_optimizer: bool,
}

impl Profile {
    /// Takes in the span if its name is that of a step.
    pub fn add_step(&mut self, name: &str, span: Span, end_ns: Maybe) {
        let by_optimizer = name.starts_with("Optimizer.step#");
        if let Some(number) = name.strip_prefix("ProfilerStep#") {
            let first = (StepEnd { place: span.start, t_ns: span.t_ns, by_optimizer }, number.parse().ok());
            self.first_step = Some(self.first_step.map_or(first, |other| other.min(first)));
        }
        self.steps.push(StepEnd { place: span.end, t_ns: end_ns, by_optimizer });
    }

    pub fn is_step(name: &str) -> bool {
        name.starts_with("ProfilerStep#") || name.starts_with("Optimizer.step#")
    }

    /// Fills in the capture's calls and marks.
    pub fn finish(mut self, capture: &mut Capture) -> Vec<Launching> {
        let drafts = self.events.join();
        let mut steps = std::mem::take(&mut self.steps);
        steps.retain(|step| self.first_step.is_none() || !step.by_optimizer);
        steps.extend(self.first_step.map(|(start, _)| start));
        steps.sort_unstable();
        capture.first_step = self.first_step.and_then(|(_, number)| number);

        let mut steps = steps.into_iter().peekable();
        let (mut waits, workers) = (Waits::new(&drafts, &self.events.facts), self.workers(&drafts));
        let (mut launches, mut ranks, mut previous) = (Vec::new(), BTreeSet::new(), None);
        let mut templates = Memo::default();
        for draft in draining(drafts) {
            while let Some(step) = steps.next_if(|step| step.place <= draft.span.start) {
                mark_step(capture, step);
            }
            let is_wait = Waits::is_wait(&draft, &self.events.facts);
            let &mut Template { ref facts, group, ref forms } = templates.get(draft.repeated(), || {
                let facts = draft.merged(&self.events.facts);
                if is_wait {
                    return Template { facts, group: 0, forms: Vec::new() };
                }
                let forms = facts.forms();
                let hint = self.hint(capture, &draft, &facts, &forms[0]);
                ranks.extend(own_rank(capture, &facts, &hint));
                Template { facts, group: intern(&mut capture.hints, hint), forms: capture.intern_forms(forms) }
            });
            if is_wait {
                waits.add_wait(capture, draft.span, facts);
                previous = None;
                continue;
            }
            let (hint, is_p2p) = (&capture.hints[group as usize], capture.forms[forms[0] as usize].kind.is_p2p());
            let sequel = draft.sequel.as_deref().filter(|_| hint.runs_on_host() && self.is_timed);
            let mut call = Call {
                t_ns: draft.span.t_ns,
                seq: draft.span.seq,
                group,
                batch: if facts.member == Some(0) { Batch::First } else { draft.batch },
                is_async: facts.is_async.unwrap_or(true),
                state: sequel.map_or(State::Unknown, |_| State::Done),
                ..Call::default()
            };
            let timing = sequel.map_or_else(Timing::default, |span| Timing {
                done_ns: span.end.try_into().ok(),
                duration_ns: (span.end - span.start).try_into().ok(),
                groups_ruled_out: workers.binary_search(&span.thread).map_or(0, ruled_out),
                began_at_once: false,
            });
            // The ops of a coalescing block share a number.
            let continues = previous.replace((call.seq, is_p2p, group)).is_some_and(|(seq, was_p2p, group)| {
                (seq, was_p2p) == (call.seq, is_p2p) && capture.hints[group as usize].name == hint.name
            });
            if continues && call.seq.is_some() && capture.counts_p2p_apart {
                let last = capture.calls.last_mut().filter(|last| last.batch == Batch::Alone);
                last.into_iter().for_each(|last| last.batch = Batch::First);
                call.batch = Batch::Next;
            }
            if !hint.runs_on_host() && self.has_kernels {
                let spans = std::iter::once(draft.span).chain(draft.sequel.as_deref().copied());
                let call = capture.calls.len() as u32;
                launches.extend(spans.map(|Span { start, end, thread, .. }| Launching { start, end, thread, call }));
            }
            if call.batch != Batch::Next {
                waits.add_call(capture.calls.len(), &call, draft.span.thread);
            }
            capture.push(call, timing, forms);
        }
        steps.for_each(|step| mark_step(capture, step));
        let default = capture.hints.iter().filter(|hint| hint.description.as_deref() == Some("default_pg"));
        capture.world_size = capture.world_size.or(default.filter_map(|hint| hint.size).max());
        capture.rank = capture.rank.or(ranks.first().copied().filter(|_| ranks.len() == 1));
        launches
    }

    /// gloo's threads, in the order in which they were started, which is that of their groups.
    fn workers(&self, drafts: &[Draft]) -> Vec<u32> {
        let worker = |draft: &Draft| {
            let annotation = draft.layer(Layer::Annotation, &self.events.facts)?;
            let is_collective = matches!(annotation.role, Role::Op(kind) if !kind.is_p2p());
            draft.sequel.as_ref().filter(|_| is_collective && annotation.group.runs_on_host()).map(|span| span.thread)
        };
        drafts.iter().filter_map(worker).collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn hint(&self, capture: &Capture, draft: &Draft, facts: &Facts, form: &Form) -> Hint {
        let mut hint = Hint { size: facts.group.size.or(form.group_size()), ..facts.group.clone() };
        if hint.backend.is_none() {
            let listing = capture.listing(&hint).or(capture.listings.first());
            let backends = listing.map(|it| &it.backends).filter(|it| !it.is_empty()).unwrap_or(&self.backends);
            let has_record = draft.has(Layer::Record);
            hint.backend = backends.iter().find(|name| (*name != "gloo") == has_record).or(backends.first()).cloned();
        }
        hint
    }
}

fn ruled_out(worker: usize) -> u8 {
    (worker / THREADS_A_GROUP).try_into().unwrap_or(0)
}

/// The record of an op that has neither root nor peer has the rank's own position.
fn own_rank(capture: &Capture, facts: &Facts, hint: &Hint) -> Option<u32> {
    use OpKind::*;
    let position =
        facts.position.filter(|_| matches!(facts.role, Role::Op(AllReduce | AllGather | ReduceScatter | AllToAll)));
    capture.listing(hint).map(|listing| &listing.members).or(hint.members.as_ref())?.get(position?)
}

fn mark_step(capture: &mut Capture, StepEnd { t_ns, by_optimizer, .. }: StepEnd) {
    let calls = capture.calls.len();
    // The profiler closes a last step, however little of it there was.
    let mut latest = capture.marks.iter().rev().take_while(|mark| mark.calls == calls);
    if latest.all(|mark| !matches!(mark.event, Event::Step { .. })) {
        capture.marks.push(Mark { calls, t_ns, event: Event::Step { by_optimizer } });
    }
}
