//! The trace that a job would leave: each rank's records as far as the model lets its host come.

use std::collections::HashSet;

use commtrace_model::{CallId, Job, Options, Plan, Selection, simulate};
use commtrace_schemas::{End, EndState, Entry, Frame, Record, Stall, ThreadId, ThreadStack};

use crate::plant::{PLANTED_LINE, Planted};
use crate::records::Records;

const WAITED_NS: u64 = 3_600_000_000_000;

/// Also returns whether it hangs.
pub fn where_ranks_would(mut records: Records, planted: &Planted) -> (Job, bool) {
    let job = records.job();
    let plan = Plan::for_simulation_of(&job, &Options::default(), Selection::default());
    let outcome = simulate(&plan);
    if outcome.completed && !planted.stalls {
        return (job, false);
    }
    let (complete, now_ns) = (HashSet::<_>::from_iter(&outcome.order), job.run.started_ns.unwrap_or(0) + WAITED_NS);
    for (history, own) in job.ranks.iter().zip(&mut records.ranks) {
        assert_eq!(history.calls.len(), own.calls.len());
        let is_open = |at: usize| {
            plan.matched_ops_of(history.rank, history.call(CallId::new(at))).any(|(it, _)| !complete.contains(&it.id))
        };
        let open = Vec::from_iter((0..own.calls.len()).filter(|&at| is_open(at)));
        // Destroying a group waits for its ops.
        let destroys = || own.calls.iter().position(|call| matches!(call.entries[0].record, Record::DestroyGroup(_)));
        let stop = outcome.stops.iter().find(|(rank, _)| *rank == history.rank).map(|(_, call)| call.index());
        let (stop, stalls) =
            (stop.or_else(|| open.first().and(destroys())), planted.stalls && planted.rank == history.rank);
        if stop.is_none() && !stalls {
            continue;
        }
        own.calls.truncate(stop.map_or(usize::MAX, |stop| stop + 1));
        for (at, call) in own.calls.iter_mut().enumerate().skip(open.first().copied().or(stop).unwrap_or(usize::MAX)) {
            call.entries.retain(|entry| match entry.record {
                Record::Done(_) => open.binary_search(&at).is_err(),
                Record::Waited(_) | Record::Reached(_) => false,
                Record::Return(_) | Record::Step(_) => Some(at) != stop,
                _ => true,
            });
        }
        let frames = match stop {
            Some(stop) => history.frames(history.call(CallId::new(stop)).stack()).to_vec(),
            None => vec![Frame::from_site(PLANTED_LINE)],
        };
        let threads = vec![ThreadStack { frames, thread: Some(ThreadId(0)), name: None }].into();
        let stall = Stall { since_ns: now_ns - WAITED_NS / 2, threads, early: false };
        own.end = [stall.into(), End::new(EndState::Stalled).into()]
            .map(|record| Entry { t_ns: Some(now_ns), record })
            .into();
    }
    (records.job(), true)
}
