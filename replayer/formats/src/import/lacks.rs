//! Says what a rank's file does not give.

use commtrace_analysis::list;
use commtrace_schemas::{Dtype, OpKind, ReduceOp};

use super::world::World;
use crate::capture::{Capture, Event, Form, Format};

pub fn note(world: &mut World) {
    for capture in world.ranks.values_mut().filter(|capture| !capture.calls.is_empty()) {
        let lacks = lacks(capture);
        capture.note(format!("{} lack {}", capture.format.title(), list(&lacks)));
        if lacks.contains(&"sizes") && capture.format == Format::Kineto {
            capture.note("ops without sizes cannot be replayed; profile with record_shapes=True");
        }
        if capture.hides_p2p {
            capture.note("it made sends or receives, which this torch leaves out of gloo's dumps");
        }
    }
}

/// Each with what stands in for it in a replay.
fn lacks(capture: &Capture) -> Vec<&'static str> {
    let any = |test: fn(&Form) -> bool| capture.forms.iter().any(test);
    let has_waits = capture.marks.iter().any(|mark| matches!(mark.event, Event::Wait { .. }));
    let may_wait = capture.format == Format::FlightRecorder || capture.calls.iter().any(|call| call.is_async);
    let lacks = [
        ("streams (one is assumed)", true),
        ("waits", may_wait && !has_waits),
        ("times", capture.calls.iter().all(|call| call.t_ns.is_none())),
        ("sizes", any(|form| form.in_count.is_none() && form.out_count.is_none())),
        ("dtypes", any(|form| form.dtype == Dtype::Unknown && !matches!(form.kind, OpKind::Barrier | OpKind::Scatter))),
        ("peers", any(|form| form.kind.is_p2p() && form.other.is_none())),
        ("splits", any(|form| form.kind == OpKind::AllToAll && form.splits.is_none())),
        (
            "roots (a group's first rank is assumed)",
            any(|form| matches!(form.kind, OpKind::Broadcast | OpKind::Reduce) && form.other.is_none()),
        ),
        ("reduce ops (sum is assumed)", any(|form| form.kind.reduces() && form.reduce_op == ReduceOp::Unknown)),
    ];
    lacks.into_iter().filter_map(|(what, is_lacking)| is_lacking.then_some(what)).collect()
}
