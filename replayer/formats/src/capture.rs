//! What one file says of one rank, whatever its format. A file of a gigabyte can have millions of calls, so those are
//! small, and share all that repeats.

use std::collections::BTreeSet;
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use commtrace_schemas::{Device, Dtype, Frame, OpKind, Process, ReduceOp};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use crate::members::Members;

pub type Table<T> = IndexSet<T, FxBuildHasher>;
/// A time or a number that is absent if 0.
pub type Maybe = Option<NonZeroU64>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    #[default]
    FlightRecorder,
    ExecutionTrace,
    Kineto,
}

#[derive(Default)]
pub struct Capture {
    pub format: Format,
    pub name: String,
    /// As the file's content has them.
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    pub process: Process,
    pub device: Option<Device>,
    /// The rank's groups, as far as the file lists them.
    pub listings: Vec<Listing>,
    pub hints: Table<Hint>,
    pub forms: Table<Form>,
    pub stacks: Table<Arc<[Frame]>>,
    pub calls: Vec<Call>,
    /// By call, as far as the last that has any. Most files have none.
    pub timings: Vec<Timing>,
    pub marks: Vec<Mark>,
    /// Whether it is known to begin with the job's first op.
    pub from_start: bool,
    /// The number of the profiler's first step.
    pub first_step: Option<u64>,
    /// Whether sends and receives leave the collectives' numbers alone, as they do from torch 2.4 on.
    pub counts_p2p_apart: bool,
    /// Whether the rank made sends or receives that the file leaves out.
    pub hides_p2p: bool,
    /// Whether its library creates each communicator with its group, and has none just for a pair.
    pub is_eager: bool,
    pub is_cut_off: bool,
    pub notes: BTreeSet<String>,
}

#[derive(Clone)]
pub struct Listing {
    pub name: String,
    pub description: Option<String>,
    pub members: Members,
    /// The library for each type of device, or none if the file does not say.
    pub backends: Vec<String>,
    pub handle: Option<u64>,
    /// The number of the last op that the rank had issued on it.
    pub last_issued: Option<u64>,
}

/// What a call says of its group.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Hint {
    pub name: Option<String>,
    pub description: Option<String>,
    /// An address, which stands for the group on this rank only.
    pub handle: Option<u64>,
    pub members: Option<Members>,
    pub size: Option<u32>,
    pub backend: Option<String>,
}

/// An op, but for what tells it from others like it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Form {
    pub kind: OpKind,
    pub dtype: Dtype,
    /// Of a gather or a scatter, both are the rank's own share.
    pub in_count: Option<u64>,
    pub out_count: Option<u64>,
    /// Those of the input and of the output, each empty for equal shares. `None` if the file does not say.
    pub splits: Option<Box<[Vec<u64>; 2]>>,
    /// The root or the peer, by its position in the group.
    pub other: Option<u32>,
    /// Whether it has buffers for all ranks, as the root of a gather or a scatter has.
    pub seems_root: bool,
    pub tag: i64,
    pub reduce_op: ReduceOp,
}

/// What all ranks of an op have alike: its kind, with a receive as a send, its dtype and a size.
pub type Shape = (OpKind, Dtype, Option<u64>);

#[derive(Clone, Copy, Default)]
pub struct Call {
    pub t_ns: Maybe,
    /// torch's own number for it.
    pub seq: Maybe,
    pub form: u32,
    /// Among the hints, and once those are resolved, among the world's groups.
    pub group: u32,
    /// Its place among the stacks, from 1.
    pub stack: Option<NonZeroU32>,
    pub batch: Batch,
    pub state: State,
    pub is_async: bool,
    /// Whether it is left out, because a partner's file begins after it.
    pub is_dropped: bool,
}

/// How a call ran on its device or on gloo's thread.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Timing {
    pub done_ns: Maybe,
    pub duration_ns: Maybe,
    /// Whether it began as soon as its caller's stream had come to it.
    pub began_at_once: bool,
    /// How many of the rank's gloo groups it cannot be on, oldest first.
    pub groups_ruled_out: u8,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Batch {
    #[default]
    Alone,
    First,
    Next,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Unknown,
    Pending,
    /// It is over, and may have failed.
    Retired,
    Done,
}

pub struct Mark {
    /// How many calls come before it.
    pub calls: usize,
    pub t_ns: Maybe,
    pub event: Event,
}

pub enum Event {
    /// `target` is the first call of the batch.
    Wait {
        target: Option<u32>,
        member: Option<u32>,
        blocks: bool,
    },
    Step {
        by_optimizer: bool,
    },
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::FlightRecorder => "flight-recorder",
            Self::ExecutionTrace => "execution-trace",
            Self::Kineto => "kineto",
        }
    }

    /// What people call its files.
    pub fn title(self) -> &'static str {
        match self {
            Self::FlightRecorder => "the dumps",
            Self::ExecutionTrace => "the Execution Traces",
            Self::Kineto => "the profiler's traces",
        }
    }
}

impl Capture {
    pub fn form(&self, call: &Call) -> &Form {
        &self.forms[call.form as usize]
    }

    pub fn intern_forms(&mut self, forms: Vec<Form>) -> Vec<u32> {
        forms.into_iter().map(|form| intern(&mut self.forms, form)).collect()
    }

    /// Appends the ops of one call of torch's. Several are a batch.
    pub fn push(&mut self, call: Call, timing: Timing, forms: &[u32]) {
        (self.calls.len()..).take(forms.len()).for_each(|index| self.set_timing(index, timing));
        let first = if forms.len() > 1 && call.batch == Batch::Alone { Batch::First } else { call.batch };
        let batches = std::iter::once(first).chain(std::iter::repeat(Batch::Next));
        self.calls.extend(forms.iter().zip(batches).map(|(&form, batch)| Call { form, batch, ..call }));
    }

    /// For a call that has no timing.
    pub fn insert(&mut self, index: usize, call: Call) {
        self.calls.insert(index, call);
        if index < self.timings.len() {
            self.timings.insert(index, Timing::default());
        }
    }

    pub fn timing(&self, call: usize) -> Timing {
        self.timings.get(call).copied().unwrap_or_default()
    }

    pub fn set_timing(&mut self, call: usize, timing: Timing) {
        if timing != self.timing(call) {
            self.timings.resize(self.timings.len().max(call + 1), Timing::default());
            self.timings[call] = timing;
        }
    }

    pub fn change_form(&mut self, call: usize, change: impl FnOnce(&mut Form)) {
        let mut form = self.form(&self.calls[call]).clone();
        change(&mut form);
        self.calls[call].form = intern(&mut self.forms, form);
    }

    pub fn listing(&self, hint: &Hint) -> Option<&Listing> {
        let has_handle = |listing: &Listing| hint.handle.is_some() && listing.handle == hint.handle;
        self.listings.iter().find(|listing| hint.name.as_ref() == Some(&listing.name) || has_handle(listing))
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.insert(text.into());
    }
}

impl Hint {
    pub fn runs_on_host(&self) -> bool {
        commtrace_schemas::Group::backend_runs_on_host(self.backend.as_deref())
    }
}

impl Form {
    pub fn shape(&self) -> Shape {
        use OpKind::*;
        let size = match self.kind {
            AllToAll => None,
            AllGather if self.splits.is_none() => self.in_count,
            ReduceScatter if self.splits.is_none() => self.out_count,
            _ => self.in_count.max(self.out_count),
        };
        // A profile of gloo has a scatter's dtype only at its root.
        let dtype = if self.kind == Scatter { Dtype::Unknown } else { self.dtype };
        (if self.kind == Recv { Send } else { self.kind }, dtype, size)
    }

    pub fn least_group_size(&self) -> Option<u32> {
        self.group_size().max(self.other.and_then(|position| crate::members::size(position.saturating_add(1))))
    }

    /// The size of the group, where the buffers give it away.
    pub fn group_size(&self) -> Option<u32> {
        let ratio = |whole: Option<u64>, part: Option<u64>| {
            whole.zip(part).filter(|&(whole, part)| part > 0 && whole.is_multiple_of(part)).map(|(a, b)| a / b)
        };
        let listed = self.splits.as_ref().map(|splits| splits[0].len().max(splits[1].len()) as u64);
        let size = listed.filter(|&size| size > 0).or_else(|| match self.kind {
            OpKind::AllGather => ratio(self.out_count, self.in_count),
            OpKind::ReduceScatter => ratio(self.in_count, self.out_count),
            _ => None,
        });
        size.and_then(crate::members::size)
    }
}

pub fn intern<T: std::hash::Hash + Eq>(table: &mut Table<T>, value: T) -> u32 {
    table.insert_full(value).0 as u32
}

/// The items in order. Unlike `into_iter`, it gives their memory back as it goes.
pub fn draining<T>(mut items: Vec<T>) -> impl Iterator<Item = T> {
    items.reverse();
    std::iter::from_fn(move || {
        if items.len() < items.capacity() - items.capacity() / 16 {
            items.shrink_to_fit();
        }
        items.pop()
    })
}
