//! Leaves a job's waits for work out of a plan, so that a replay or a simulation spends no time on them.

use commtrace_model::{History, Instr, Job, Line, Options, Plan};
use rayon::prelude::*;

use crate::intervals::Intervals;
use crate::steps::StepEnds;

/// Shortens each of the host's gaps by the idle time in it. `options` are the plan's.
pub fn leave_out(job: &Job, plan: &mut Plan, options: &Options) {
    let Some(pace) = &options.pace else { return };
    plan.programs.par_iter_mut().for_each(|program| {
        let history = job.rank(program.rank);
        if let Some(lines) = program.lanes.get_mut(history.idle.lane.index()).filter(|_| history.idle.is_marked()) {
            let marks = history.window(options.steps).1;
            let idle = StepEnds::within(job, history, marks.clone()).own_idle(history);
            let marks = history.steps[marks].iter().filter(|mark| mark.lane == history.idle.lane);
            let scale = pace.scales.get(program.rank.index()).copied().unwrap_or(1.0);
            shorten(history, lines, marks.map(|mark| mark.t_ns), &idle, scale);
        }
    });
}

fn shorten(
    history: &History,
    lines: &mut [Line],
    mut marks_ns: impl Iterator<Item = Option<u64>>,
    idle: &Intervals,
    scale: f64,
) {
    let (mut call, mut idle_ns, mut from_ns, mut pauses) = (history.calls.cursor(), idle.cursor(), 0, Vec::new());
    for Line { call: id, instr } in lines {
        let (to_ns, resumed_ns) = match (instr, *id) {
            (Instr::Pause(ns), _) => {
                pauses.push(ns);
                continue;
            }
            (Instr::Step(_) | Instr::FirstStep(_), _) => (marks_ns.next().flatten(), None),
            (_, Some(id)) => (call(id).t_ns(), call(id).returned_ns()),
            _ => continue,
        };
        let Some(to_ns) = to_ns.map(|to_ns| to_ns.max(from_ns)) else { continue };
        let cut_ns = idle_ns(from_ns..to_ns);
        let mut left_ns = ((to_ns - from_ns - cut_ns) as f64 * scale) as u64;
        for ns in pauses.drain(..).filter(|_| cut_ns > 0) {
            *ns = left_ns.min(*ns);
            left_ns -= *ns;
        }
        from_ns = to_ns.max(resumed_ns.unwrap_or(0));
    }
}
