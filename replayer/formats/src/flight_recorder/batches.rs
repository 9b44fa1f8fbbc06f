//! Batches. On NCCL their members have the sizes and share a number, and never change their state. A closing entry has
//! the state. torch's newer backends on NCCL mark no batch at all: each message has a number and a state of its own.

use super::Trail;
use super::entry::Caller;
use crate::capture::{Batch, Call, Capture, State, Timing};

/// Gives the calls before a closing entry its state. False if there are none, as old releases have none of collectives.
pub fn close(capture: &mut Capture, closing: &Call, timing: Timing) -> bool {
    let Some(&last) = capture.calls.last() else { return !capture.from_start };
    let is_p2p = capture.form(&last).kind.is_p2p();
    let is_member =
        |call: &&Call| (call.group, call.seq, capture.form(call).kind.is_p2p()) == (closing.group, last.seq, is_p2p);
    // torch 2.4 and 2.5 give a batch of messages no number of its own.
    let is_open = |call: &&Call| !is_p2p || (call.batch == Batch::Alone && call.state == State::Pending);
    let count = capture.calls.iter().rev().take_while(|call| is_member(call) && is_open(call)).count();
    if count == 0 || (!is_p2p && last.seq != closing.seq) {
        return false;
    }
    let first = capture.calls.len() - count;
    // A ring may have lost the first members, and collectives meet by their places.
    let is_dropped = first == 0 && !capture.from_start && !is_p2p;
    for index in first..capture.calls.len() {
        let batch = if index == first { Batch::First } else { Batch::Next };
        capture.calls[index] = Call { batch, is_dropped, state: closing.state, ..capture.calls[index] };
        capture.set_timing(index, timing);
    }
    true
}

/// A dump of only the unfinished entries keeps the members of a finished batch, and lacks its closing entry.
///
/// `is_idle` says whether a group has no op under way, and `has_batches` whether any closing entry was seen.
pub fn close_the_rest(capture: &mut Capture, trails: &[Trail], is_idle: impl Fn(u32) -> bool, has_batches: bool) {
    let key = |trail: &Trail| {
        let call = &capture.calls[trail.call as usize];
        let is_open = call.batch == Batch::Alone && call.state == State::Pending && call.seq.is_some();
        is_open.then(|| (call.group, call.seq, capture.form(call).kind.is_p2p()))
    };
    let runs = trails.chunk_by(|a, b| key(a).is_some() && key(a) == key(b));
    let runs: Vec<_> = runs.filter_map(|run| Some((run, key(&run[0])?))).collect();
    let has_batches = has_batches || runs.iter().any(|(run, _)| run.len() > 1);
    for (run, (group, _, is_p2p)) in runs {
        let is_batch = run.len() > 1;
        let last = &run[run.len() - 1];
        // A batch that was captured in a graph has no closing entry either.
        let is_followed = trails.last().is_some_and(|latest| latest.call > last.call);
        let lacks_closing =
            if is_batch { last.precedes_gap || is_followed } else { last.precedes_gap && is_p2p && has_batches };
        let is_over = lacks_closing || ((is_batch || is_p2p) && is_idle(group));
        for (index, trail) in run.iter().enumerate().filter(|_| is_batch || is_over) {
            let call = &mut capture.calls[trail.call as usize];
            call.batch = if index == 0 { Batch::First } else { Batch::Next };
            call.state = if is_over { State::Done } else { call.state };
        }
    }
}

/// Takes adjacent messages that may have come from one call for a batch. If they were none, that frees them of an order
/// in which they ran, and harms nothing. The opposite mistake would make a deadlock of every exchange.
pub fn join_unmarked(capture: &mut Capture, trails: &[Trail], callers: &[(usize, Caller)]) {
    let mut has_joined = false;
    for (&(place, caller), &following) in callers.iter().zip(callers.iter().skip(1)) {
        let [last, next] = [place, following.0].map(|at| trails[at].call as usize);
        let may_be_one_call = following == (place + 1, caller);
        if may_be_one_call && capture.calls[last].group == capture.calls[next].group {
            if capture.calls[last].batch == Batch::Alone {
                capture.calls[last].batch = Batch::First;
            }
            (capture.calls[next].batch, has_joined) = (Batch::Next, true);
        }
    }
    if has_joined {
        capture.note("this torch's dumps do not mark batches, so adjacent sends and receives are taken to be one");
    }
}
