//! Says what a rank's file does not give.

use std::collections::BTreeSet;
use std::path::Path;

use commtrace_analysis::findings::telling::UNREADABLE_FILE;
use commtrace_analysis::list;
use commtrace_schemas::{Dtype, OpKind, ReduceOp};

use super::gather::{self, LeftOut, THE_REST_OF};
use super::ranks::without_numbers;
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

/// Tells a rank that nobody profiled from one whose file is there and unreadable: that file is named like the others,
/// or is in an archive that is named like theirs or breaks off.
pub fn note_unreadable(world: &mut World, left_out: &[LeftOut]) {
    if world.is_size_known && world.ranks.len() == world.size as usize {
        return;
    }
    let names = world.ranks.values().flat_map(|capture| Path::new(&capture.name).ancestors());
    let patterns = BTreeSet::from_iter(names.filter_map(Path::to_str).map(without_numbers));
    let is_a_ranks = |file: &&LeftOut| {
        patterns.contains(&without_numbers(file.name.strip_prefix(THE_REST_OF).unwrap_or(&file.name)))
    };
    for line in gather::describe(&Vec::from_iter(left_out.iter().filter(is_a_ranks).cloned())) {
        world.ranks.values_mut().for_each(|capture| capture.note(format!("{UNREADABLE_FILE}: {line}")));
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
