//! Gives calls the times of their kernels.
//!
//! Kernels are never counted as ops: their names can be generic, and an empty op has none. A kernel belongs to the call
//! within which the host launched it.

use rustc_hash::FxHashMap;

use crate::capture::{Batch, Capture, State};
use crate::sources::values::Whole;
use crate::torch::layers::Span;
use crate::torch::profile::Launching;

/// A kernel that starts this soon after the one before it on its stream was waiting for that.
const HANDOVER_NS: u64 = 10_000;
/// How many calls of other threads may have begun within a call.
const REACH: usize = 16;

#[derive(Default)]
pub struct Kernels {
    kernels: Vec<Kernel>,
    /// The correlation id, time and thread of every launch, since any of them may be a collective's.
    launches: Vec<(i64, u64, u32)>,
}

struct Kernel {
    correlation: i64,
    start: u64,
    end: u64,
    stream: u32,
}

impl Kernels {
    pub fn is_empty(&self) -> bool {
        self.kernels.is_empty()
    }

    pub fn add_kernel(&mut self, Whole(id): Whole, Span { start, end, thread, .. }: Span) {
        self.kernels.extend(id.map(|correlation| Kernel { correlation, start, end, stream: thread }));
    }

    pub fn add_launch(&mut self, Whole(id): Whole, span: Span) {
        self.launches.extend(id.map(|id| (id, span.start, span.thread)));
    }

    pub fn time_calls(mut self, mut spans: Vec<Launching>, capture: &mut Capture) {
        spans.sort_unstable_by_key(|span| span.start);
        self.launches.sort_unstable();
        self.kernels.sort_unstable_by_key(|kernel| kernel.start);
        let mut stream_ends = FxHashMap::default();
        for kernel in self.kernels {
            let previous_end = stream_ends.insert(kernel.stream, kernel.end).unwrap_or(0);
            let Ok(at) = self.launches.binary_search_by_key(&kernel.correlation, |launch| launch.0) else { continue };
            let (_, launched, thread) = self.launches[at];
            let mut begun = spans[..spans.partition_point(|span| span.start <= launched)].iter().rev().take(REACH);
            let Some(member) =
                begun.find(|span| span.thread == thread && launched <= span.end).map(|span| span.call as usize)
            else {
                continue;
            };
            let first = (0..=member).rev().find(|&at| capture.calls[at].batch != Batch::Next).unwrap_or(member);
            let was_done = std::mem::replace(&mut capture.calls[first].state, State::Done) == State::Done;
            let mut timing = capture.timing(first);
            let start =
                timing.done_ns.zip(timing.duration_ns).map_or(kernel.start, |(end, length)| end.get() - length.get());
            timing.began_at_once |= !was_done && kernel.start > previous_end.saturating_add(HANDOVER_NS);
            (timing.done_ns, timing.duration_ns) =
                (kernel.end.try_into().ok(), kernel.end.saturating_sub(start).try_into().ok());
            capture.set_timing(first, timing);
        }
    }
}
