//! What a group is for, by the code that calls it, its description and its traffic.

use commtrace_schemas::{Op, OpKind, Stack};
use rustc_hash::FxHashSet;

use super::collective::Shares;
use super::survey::{Survey, Usage};

const DATA_WORDS: &[&str] = &["dp", "ddp", "edp", "fsdp", "hsdp", "data", "batch", "replicate", "shard", "zero"];
const MODEL_WORDS: &[&str] =
    &["tp", "etp", "pp", "cp", "sp", "tensor", "pipeline", "model", "context", "sequence", "embedding"];

/// The part of a framework that made a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Code {
    Ddp,
    /// FSDP, or an optimizer that shards its state.
    Sharding,
    Tensor,
    Pipeline,
    /// DTensor, which serves any axis.
    DTensor,
}

const PATHS: &[(&str, Code)] = &[
    ("/nn/parallel/distributed.py", Code::Ddp),
    ("/ddp_comm_hooks/", Code::Ddp),
    ("/distributed/fsdp/", Code::Sharding),
    ("/param_and_grad_buffer.py", Code::Sharding),
    ("/distributed/tensor/parallel/", Code::Tensor),
    ("/tensor_parallel/", Code::Tensor),
    ("/distributed/pipelining/", Code::Pipeline),
    ("/pipeline_parallel/", Code::Pipeline),
];

impl Code {
    /// Only the frames inside the job's own count: further out, one wrapper holds all that a model does.
    pub fn of(stack: &Stack) -> Option<Self> {
        let own = stack.frames.iter().position(|frame| !frame.internal).map_or(stack.frames.len(), |at| at + 1);
        let frames = stack.frames[..own].iter().take_while(|frame| {
            !frame.function.contains("_object") && !frame.file.contains("/torch/autograd/__init__.py")
        });
        let mut files = frames.map(|frame| frame.file.as_str());
        let known = files.clone().find_map(|file| PATHS.iter().find(|(path, _)| file.contains(path)));
        known
            .map(|&(_, code)| code)
            .or(files.any(|file| file.contains("/distributed/tensor/")).then_some(Self::DTensor))
    }
}

/// What a group's ops give away.
#[derive(Default)]
pub(super) struct Signs {
    pub has_futures: bool,
    codes: Vec<Code>,
    has_async_reductions: bool,
    /// The kinds and totals of the ops that a framework made on a sharded tensor.
    sharded: FxHashSet<(OpKind, u64)>,
    scattered: FxHashSet<u64>,
    gathered_in_place: FxHashSet<u64>,
}

impl Signs {
    pub fn observe(&mut self, op: &Op, code: Option<Code>, size: usize) {
        // A pipeline's stage runs the model, and so calls every other group too.
        let code = code.filter(|&code| (code == Code::Pipeline) == op.kind.is_p2p());
        self.codes.extend(code.filter(|code| !self.codes.contains(code)));
        self.has_async_reductions |= op.kind == OpKind::AllReduce && op.is_async;
        let counts = [op.in_count, op.out_count].map(|count| count.unwrap_or(0));
        let total = counts[0].max(counts[1]).max(counts[0].min(counts[1]).saturating_mul(size as u64));
        if matches!(code, Some(Code::Sharding | Code::DTensor)) {
            self.sharded.insert((op.kind, total));
        }
        match op.kind {
            OpKind::ReduceScatter => _ = self.scattered.insert(total),
            OpKind::AllGather if op.in_place => _ = self.gathered_in_place.insert(total),
            _ => {}
        }
    }

    /// Whether an op with this total puts a sharded tensor together, or deals one out.
    pub fn is_sharded(&self, kind: OpKind, total: u64) -> bool {
        let like_weights = !self.scattered.is_empty() && self.gathered_in_place.contains(&total);
        self.sharded.contains(&(kind, total))
            || (kind == OpKind::AllGather && (like_weights || self.scattered.contains(&total)))
    }

    pub fn shards(&self) -> bool {
        !self.scattered.is_empty() || self.codes.contains(&Code::Sharding)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Role {
    /// Above 0 for a data-parallel group, and below for one that holds parts of one model.
    pub score: i8,
    /// Follows "since".
    pub reason: &'static str,
}

impl Role {
    /// A score from which the role is more than a hint.
    pub const SURE: i8 = 2;

    pub fn of(usage: &Usage, survey: &Survey) -> Self {
        let (signs, description) = (&usage.signs, usage.group.description.as_deref().unwrap_or("").to_lowercase());
        let says = |words: &[&str]| description.split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word));
        let of_kind = |kind| usage.collectives.iter().filter(move |it| it.kind == kind);
        let count = |kind| of_kind(kind).count();
        let weights = of_kind(OpKind::AllGather).filter(|it| signs.is_sharded(it.kind, it.total(usage.size()))).count();
        // Sequence parallelism has the same pair of ops, but gathers each tensor once, and not in place.
        let gathers_weights =
            weights > 0 && (weights * 2 >= count(OpKind::ReduceScatter) * 3 || !signs.gathered_in_place.is_empty());
        let steps = usage.group.ranks.iter().map(|rank| survey.ranks[rank.index()].steps).max().unwrap_or(0);
        let mut reduced = of_kind(OpKind::AllReduce).map(|it| &it.shares);
        let one_size = reduced.next().is_some_and(|first| *first != Shares::Even(1) && reduced.all(|it| it == first));
        let reduces_layers = one_size && steps > 0 && count(OpKind::AllReduce) >= 2 * steps;
        let passes_on = !usage.links.is_empty() && !usage.is_ring;
        let reduces = usage.collectives.iter().any(|it| it.kind.reduces());
        let rules = [
            (signs.codes.contains(&Code::Sharding), 3, "FSDP or a sharded optimizer calls it"),
            (signs.codes.contains(&Code::Ddp), 3, "DDP calls it"),
            (signs.codes.contains(&Code::Tensor), -3, "tensor-parallel code calls it"),
            (signs.codes.contains(&Code::Pipeline) && !reduces, -3, "a pipeline's schedule calls it"),
            (says(DATA_WORDS), 2, "its description says so"),
            (says(MODEL_WORDS), -2, "its description says so"),
            (signs.has_futures, 2, "its ops are waited for through futures, as DDP's are"),
            (passes_on && !reduces, -2, "its ranks pass messages on, as a pipeline's do"),
            (gathers_weights, 1, "it gathers and scatters shards, as FSDP does"),
            (signs.has_async_reductions, 1, "its all-reduces run in the background, as those of gradients do"),
            (reduces_layers, -1, "it reduces one size several times a step, as tensor parallelism does"),
            (count(OpKind::AllToAll) > 0, -1, "it has all-to-alls, as experts do"),
        ];
        let found = rules.into_iter().find(|&(holds, ..)| holds);
        found.map_or(Self { score: 0, reason: "" }, |(_, score, reason)| Self { score, reason })
    }
}
