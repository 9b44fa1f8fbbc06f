//! One entry of a dump, in any version from 2.0 on.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hash};
use std::num::{NonZeroU32, NonZeroU64};

use commtrace_schemas::{Frame, OpKind};
use rustc_hash::FxBuildHasher;
use serde::Deserialize;
use smallvec::SmallVec;

use crate::capture::{Call, Capture, Hint, Maybe, State, Timing, intern};
use crate::sources::values::{Text, Whole};
use crate::torch::facts::{Facts, Layer, elements};
use crate::torch::names::{self, Role};

const MOST_FRAMES: usize = 128;

/// `F` stands for its frames, which are read only if they are new.
#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a, F: Default + Deserialize<'de>"))]
pub struct Entry<'a, F> {
    profiling_name: Text<'a>,
    #[serde(default)]
    pub record_id: Whole,
    #[serde(default)]
    pub pg_id: Whole,
    /// Its name and its description.
    #[serde(default)]
    process_group: SmallVec<[Text<'a>; 2]>,
    #[serde(default, alias = "seq_id")]
    collective_seq_id: Whole,
    #[serde(default)]
    p2p_seq_id: Whole,
    #[serde(default)]
    op_id: Whole,
    #[serde(default)]
    time_created_ns: Whole,
    #[serde(default)]
    time_discovered_completed_ns: Whole,
    duration_ms: Option<f64>,
    input_sizes: Option<SmallVec<[Elements; 2]>>,
    output_sizes: Option<SmallVec<[Elements; 2]>>,
    #[serde(default)]
    input_dtypes: SmallVec<[Text<'a>; 1]>,
    #[serde(default)]
    output_dtypes: SmallVec<[Text<'a>; 1]>,
    #[serde(default)]
    state: Text<'a>,
    #[serde(default)]
    retired: bool,
    #[serde(default)]
    pub frames: F,
}

#[derive(Hash, Deserialize)]
#[serde(from = "SmallVec<[u64; 6]>")]
struct Elements(u64);

impl From<SmallVec<[u64; 6]>> for Elements {
    fn from(shape: SmallVec<[u64; 6]>) -> Self {
        Self(elements(shape))
    }
}

/// What an entry's frames say.
#[derive(Clone, Copy)]
pub(super) struct Stack {
    pub place: Option<NonZeroU32>,
    /// `None` if it is known to be in no batch.
    pub caller: Option<Caller>,
}

#[derive(Hash, Deserialize)]
pub struct RawFrame<'a> {
    #[serde(default, borrow)]
    name: Cow<'a, str>,
    #[serde(default, borrow)]
    filename: Cow<'a, str>,
    #[serde(default)]
    line: Whole,
}

/// What the stack of a message says of the call that made it, where batches are not marked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caller {
    /// With a hash of the stack from which the batch was issued.
    Batch(u64),
    Unknown,
}

impl<F> Entry<'_, F> {
    fn library_and_op(&self) -> (&str, &str) {
        self.profiling_name.0.rsplit_once(':').unwrap_or(("nccl", &self.profiling_name.0))
    }

    /// Whether it is from one of the backends on NCCL that torch records from outside, by a hook on each call.
    pub(super) fn is_from_hook(&self) -> bool {
        self.library_and_op().0.strip_prefix("nccl").is_some_and(|rest| !rest.is_empty())
    }

    pub(super) fn is_eager(&self) -> bool {
        self.library_and_op().0 == "nccl2"
    }

    /// All that [`Self::facts`] reads.
    pub(super) fn repeated(&self) -> impl Hash {
        let tensors = (&self.input_sizes, &self.output_sizes, &self.input_dtypes, &self.output_dtypes);
        (&self.profiling_name, self.pg_id, &self.process_group, tensors)
    }

    /// With the rank's own position in the group, which a send's or a receive's name has.
    pub(super) fn facts(&self) -> (Facts, Option<u32>) {
        let (library, op) = self.library_and_op();
        let (op, own, position) = names::with_ends(op);
        let counts = |sizes: &SmallVec<[Elements; 2]>| sizes.iter().map(|&Elements(count)| count).collect();
        let text = |at: usize| self.process_group.get(at).map(|text| text.0.to_string());
        let group = Hint {
            name: text(0).or(self.pg_id.0.map(|id| id.to_string())),
            description: text(1),
            backend: Some(names::backend(library)),
            ..Hint::default()
        };
        let facts = Facts {
            inputs: self.input_sizes.as_ref().map(counts),
            outputs: self.output_sizes.as_ref().map(counts),
            dtypes: self.input_dtypes.iter().chain(&self.output_dtypes).map(|name| names::dtype(&name.0)).collect(),
            position,
            group,
            ..Facts::named(Layer::Annotation, op)
        };
        (facts, own)
    }

    pub(super) fn call(&self, facts: &Facts) -> Call {
        let is_p2p = matches!(facts.role, Role::Op(OpKind::Send | OpKind::Recv)) && self.counts_p2p_apart();
        Call {
            t_ns: positive(self.time_created_ns),
            seq: positive(if is_p2p { self.p2p_seq_id } else { self.collective_seq_id }),
            state: match (&*self.state.0, self.retired) {
                ("completed", _) => State::Done,
                (_, true) => State::Retired,
                (_, false) => State::Pending,
            },
            ..Call::default()
        }
    }

    pub(super) fn timing(&self, facts: &Facts) -> Timing {
        Timing {
            // On a device it is when a watchdog next looked, which can be 0.1 s later.
            done_ns: positive(self.time_discovered_completed_ns).filter(|_| facts.group.runs_on_host()),
            duration_ns: self.duration_ms.and_then(|duration| NonZeroU64::new((duration * 1e6) as u64)),
            ..Timing::default()
        }
    }

    pub(super) fn counts_p2p_apart(&self) -> bool {
        self.p2p_seq_id.0.is_some()
    }

    /// How many of the group's ops so far neither counter has counted.
    pub(super) fn unlisted_ops(&self) -> Option<u64> {
        self.op_id.get::<u64>()?.checked_sub(self.collective_seq_id.get()?)?.checked_sub(self.p2p_seq_id.get()?)
    }
}

fn positive(number: Whole) -> Maybe {
    number.get().and_then(NonZeroU64::new)
}

impl Stack {
    /// From the innermost frame on.
    pub fn new(frames: &[RawFrame<'_>], capture: &mut Capture) -> Self {
        let find = |names: &[&str]| {
            frames.iter().position(|it| it.filename.ends_with("distributed_c10d.py") && names.contains(&&*it.name))
        };
        let caller = match find(&["batch_isend_irecv"]) {
            Some(at) => {
                let outer = Vec::from_iter(frames[at + 1..].iter().map(|it| (&it.filename, it.line.0)));
                Some(Caller::Batch(FxBuildHasher.hash_one(outer)))
            }
            None => find(&["send", "recv"]).is_none().then_some(Caller::Unknown),
        };
        let mut folders = frames.iter().filter_map(|it| it.filename.strip_suffix("distributed/distributed_c10d.py"));
        let torch = folders.find(|folder| folder.ends_with("torch/"));
        let kept = Vec::from_iter(frames.iter().take(MOST_FRAMES).map(|it| it.frame(torch)));
        let id = (!kept.is_empty()).then(|| intern(&mut capture.stacks, kept.into()));
        Self { place: id.and_then(|id| NonZeroU32::new(id + 1)), caller }
    }
}

impl RawFrame<'_> {
    fn frame(&self, torch: Option<&str>) -> Frame {
        Frame::of_python(self.filename.to_string(), self.line.get(), self.name.to_string(), torch)
    }
}
