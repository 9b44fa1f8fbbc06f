//! Joins the events of a profiled rank into calls.
//!
//! One op shows as up to three events within each other: the `c10d::` op, `record_param_comms`, and an annotation such
//! as `nccl:all_reduce`. Which of them a file has, and what each says, depends on torch's release, the library and the
//! profiler's options. gloo has no record, and writes its annotation later, from a thread of its own.

use std::collections::VecDeque;
use std::hash::Hash;
use std::num::NonZeroU32;

use commtrace_schemas::OpKind;
use rustc_hash::FxHashMap;

use super::facts::{Facts, Layer};
use super::names::Role;
use crate::capture::{Batch, Maybe, Table, draining, intern};
use crate::memo::Memo;

/// How many of gloo's ops may be waiting for their annotations.
const MOST_QUEUED: usize = 256;

#[derive(Clone, Copy, Default)]
pub struct Span {
    /// Times, or in an Execution Trace the first and the last id that it encloses.
    pub start: u64,
    pub end: u64,
    /// The start of the span around it, where the file says so.
    pub parent: u64,
    pub thread: u32,
    pub t_ns: Maybe,
    pub seq: Maybe,
}

/// A call or a wait, by the places of its layers' facts, from 1.
pub struct Draft {
    pub span: Span,
    layers: [Option<NonZeroU32>; 4],
    /// Where its innermost span so far starts.
    inner: u64,
    /// Those of an uneven all-gather or reduce-scatter.
    shares: Option<Box<Shares>>,
    pub batch: Batch,
    /// Its annotation on gloo, or the span that closed its batch.
    pub sequel: Option<Box<Span>>,
}

#[derive(Default, Hash)]
struct Shares(Vec<u64>);

#[derive(Default)]
pub struct Events {
    pub facts: Table<Facts>,
    /// Comparing bytes is much quicker than comparing facts.
    ids: Memo<u32>,
    spans: Vec<(Span, u32)>,
}

impl Events {
    /// Their id, unless they move no data.
    pub fn intern(&mut self, facts: &Facts) -> Option<u32> {
        (facts.role != Role::Other).then(|| *self.ids.get(facts, || intern(&mut self.facts, facts.clone())))
    }

    pub fn add(&mut self, span: Span, facts: u32) {
        self.spans.push((span, facts));
    }

    /// In the order of their starts.
    pub fn join(&mut self) -> Vec<Draft> {
        let mut spans = std::mem::take(&mut self.spans);
        spans.sort_unstable_by_key(|&(span, facts)| (span.start, self.facts[facts as usize].layer));
        let (drafts, latest, functional, queued) = Default::default();
        let mut joiner = Joiner { facts: &self.facts, drafts, latest, functional, queued, has_paired: false };
        draining(spans).for_each(|(span, facts)| joiner.take(span, facts));
        // Beside `c10d::` ops, a lone annotation is a further part of one, or is of one from before the window.
        let is_lone = |draft: &Draft| draft.sequel.is_some() && draft.layers[..Layer::Annotation as usize] == [None; 3];
        joiner.drafts.retain(|draft| !(joiner.has_paired && is_lone(draft)));
        joiner.drafts
    }
}

impl Draft {
    pub fn layer<'a>(&self, layer: Layer, facts: &'a Table<Facts>) -> Option<&'a Facts> {
        self.layers[layer as usize].map(|at| &facts[at.get() as usize - 1])
    }

    pub fn has(&self, layer: Layer) -> bool {
        self.layers[layer as usize].is_some()
    }

    fn set(&mut self, layer: Layer, facts: u32) {
        self.layers[layer as usize] = NonZeroU32::new(facts + 1);
    }

    /// All that [`Self::merged`] reads.
    pub fn repeated(&self) -> impl Hash {
        (self.layers, &self.shares)
    }

    /// All that its layers say, the outer ones' word first.
    pub fn merged(&self, facts: &Table<Facts>) -> Facts {
        let layers = [Layer::Dispatch, Layer::Record, Layer::Annotation, Layer::Functional];
        let mut layers = layers.into_iter().filter_map(|layer| self.layer(layer, facts));
        let mut merged = layers.next().cloned().unwrap_or_default();
        if let Some(shares) = &self.shares {
            let gathers = merged.role == Role::Op(OpKind::AllGather);
            *if gathers { &mut merged.outputs } else { &mut merged.inputs } = Some(shares.0.clone());
        }
        layers.fold(merged, Facts::or)
    }

    fn encloses(&self, span: &Span) -> bool {
        span.start < self.span.end || (span.parent != 0 && [self.span.start, self.inner].contains(&span.parent))
    }
}

struct Joiner<'a> {
    facts: &'a Table<Facts>,
    drafts: Vec<Draft>,
    /// By thread, its latest call and its latest functional collective.
    latest: FxHashMap<u32, usize>,
    functional: FxHashMap<u32, (Span, u32)>,
    /// The calls that have nothing but their `c10d::` op so far.
    queued: VecDeque<usize>,
    has_paired: bool,
}

impl Joiner<'_> {
    fn take(&mut self, span: Span, id: u32) {
        let facts = &self.facts[id as usize];
        let around = self.latest.get(&span.thread).copied().filter(|&at| self.drafts[at].encloses(&span));
        let in_record = around.is_some_and(|at| self.drafts[at].has(Layer::Record));
        match (facts.layer, facts.role, around) {
            (Layer::Functional, ..) => _ = self.functional.insert(span.thread, (span, id)),
            (_, Role::Wait, _) => _ = self.begin(span, id),
            (Layer::Annotation, Role::Closing, None) => self.close_batch(span, id),
            (_, Role::Closing, _) => {}
            (Layer::Annotation, ..) if facts.group.runs_on_host() && !in_record => self.pair(span, id),
            // An op that torch dispatches twice. The parents that gloo's ops name are not to be trusted.
            (Layer::Dispatch, _, Some(at)) if span.start < self.drafts[at].span.end => {}
            (Layer::Dispatch, ..) | (_, _, None) => {
                let at = self.begin(span, id);
                self.latest.insert(span.thread, at);
                self.queued.push_back(at);
                self.queued.drain(..self.queued.len().saturating_sub(MOST_QUEUED));
            }
            (layer, role, Some(at)) => {
                let draft = &mut self.drafts[at];
                if self.queued.back() == Some(&at) {
                    self.queued.pop_back();
                }
                (draft.inner, draft.span.seq) = (span.start, draft.span.seq.or(span.seq));
                if !draft.has(layer) {
                    draft.set(layer, id);
                }
                if let (Layer::Annotation, Role::Share(_), Some(counts)) = (layer, role, &facts.inputs) {
                    draft.shares.get_or_insert_default().0.extend(counts.first());
                }
            }
        }
    }

    fn begin(&mut self, span: Span, id: u32) -> usize {
        let mut draft =
            Draft { span, layers: [None; 4], inner: span.start, shares: None, batch: Batch::Alone, sequel: None };
        let functional = self.functional.get(&span.thread).filter(|(outer, _)| span.start < outer.end);
        functional.into_iter().for_each(|&(_, id)| draft.set(Layer::Functional, id));
        draft.set(self.facts[id as usize].layer, id);
        self.drafts.push(draft);
        self.drafts.len() - 1
    }

    /// Gives one of gloo's annotations to the oldest op that it fits.
    fn pair(&mut self, span: Span, id: u32) {
        let annotation = &self.facts[id as usize];
        let fits = |&at: &usize| {
            let Some(op) = self.drafts[at].layer(Layer::Dispatch, self.facts) else { return false };
            let first = |facts: &Facts| facts.inputs.as_ref().and_then(|counts| counts.first().copied());
            let sizes_fit = first(op).zip(first(annotation)).is_none_or(|(ours, theirs)| ours == theirs);
            // gloo runs a reduce-scatter as an all-reduce.
            let stands_in =
                (op.role, annotation.role) == (Role::Op(OpKind::ReduceScatter), Role::Op(OpKind::AllReduce));
            (op.role == annotation.role || stands_in) && sizes_fit
        };
        let queued = self.queued.iter().position(fits).and_then(|place| self.queued.remove(place));
        self.has_paired |= queued.is_some();
        let at = queued.unwrap_or_else(|| self.begin(span, id));
        self.drafts[at].set(Layer::Annotation, id);
        self.drafts[at].sequel = Some(Box::new(span));
    }

    /// The sends and receives of a batch have no annotations. One follows for them all.
    fn close_batch(&mut self, span: Span, id: u32) {
        let is_member = |draft: &Draft| {
            let is_p2p = |facts: &Facts| matches!(facts.role, Role::Op(kind) if kind.is_p2p());
            let mut layers = draft.layers.iter().flatten().map(|at| &self.facts[at.get() as usize - 1]);
            draft.span.thread == span.thread && !draft.has(Layer::Annotation) && layers.any(is_p2p)
        };
        let mut members: Vec<_> = self.drafts.iter_mut().rev().take_while(|draft| is_member(draft)).collect();
        for (index, draft) in members.iter_mut().rev().enumerate() {
            draft.batch = if index == 0 { Batch::First } else { Batch::Next };
            draft.set(Layer::Annotation, id);
        }
        if let Some(last) = self.drafts.last_mut().filter(|last| last.span.thread == span.thread) {
            last.sequel = Some(Box::new(span));
        }
    }
}
