//! Lowers the gap before a call.

use commtrace_schemas::StreamId;

use super::Lowering;
use crate::time::Gap;
use crate::{Call, Instr, LaneId, Pace};

/// Less than this passes anyway.
const LEAST_NS: u64 = 1_000;

impl Lowering<'_> {
    pub(super) fn spend(&mut self, gap: Gap, pace: &Pace) {
        let rank = self.history.rank;
        let paced = |ns| Some(pace.apply(rank, ns)).filter(|&ns| ns >= LEAST_NS);
        let pause = |this: &mut Self, ns| paced(ns).into_iter().for_each(|ns| this.out.emit(Instr::Pause(ns)));
        let compute = |this: &mut Self, work: Option<(StreamId, u64)>| {
            if let Some((stream, Some(ns))) = work.map(|(stream, ns)| (stream, paced(ns))) {
                this.out.compute(stream, ns);
            }
        };
        if gap.follows_main {
            self.out.follow(LaneId(0));
        }
        compute(self, gap.queued);
        if let Some((before_ns, call)) = gap.stop {
            pause(self, before_ns);
            self.completions.of(call).iter().flatten().for_each(|&point| self.out.block(point));
        }
        pause(self, if pace.without_timing_cost { gap.host_ns - gap.timing_ns } else { gap.host_ns });
        compute(self, gap.left);
    }

    /// Spends what a graph computes before one of its calls, or after its last.
    #[inline]
    pub(super) fn compute_in_graph(&mut self, call: Call<'_>, is_after: bool) {
        let Some((run, pace)) = call.graph_run().zip(self.options.pace.as_ref()) else { return };
        let place = call.id.index() - call.segment.range().start + usize::from(is_after);
        let Some(ns) =
            self.graph_gaps.of_launch(self.history, call.segment).map(|gaps| gaps[place]).filter(|&ns| ns > 0)
        else {
            return;
        };
        // Whatever the pace, a graph's launches keep one shape.
        if pace.apply(self.history.rank, LEAST_NS * LEAST_NS) > 0 {
            let stream = call.action().stream().filter(|_| !is_after).unwrap_or(run.stream);
            self.out.compute(stream, pace.apply(self.history.rank, ns));
        }
    }
}
