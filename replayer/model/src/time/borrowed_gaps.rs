//! Gives the calls of untimed steps the stream gaps of timed ones. Their host gaps are their own.

use std::cell::LazyCell;

use rustc_hash::FxHashMap;

use super::gaps::{Gap, measured_gaps};
use super::samples::{Place, Places, Samples};
use crate::{CallId, History, Job, Moment, Seen};

/// The recorder times a kind of step at least once in so many.
const LOOK_BACK: usize = 128;

/// A timed call's gap, and how many calls come before that call.
type Sample = (Gap, usize);

enum Found<'a> {
    /// It has nothing to do with a stream.
    Apart(Moment<'a>, Gap),
    Timed(Moment<'a>, Gap, Place),
    Untimed(Moment<'a>, Gap, Place),
}

/// The gap before each of a rank's moments, at least from so many marks on. `arrivals` is its share of
/// [`super::last_arrivals`].
pub(crate) fn gaps<'a>(
    job: &'a Job,
    history: &'a History,
    arrivals: &'a FxHashMap<CallId, u64>,
    marks: usize,
) -> Box<dyn Iterator<Item = (Moment<'a>, Gap)> + 'a> {
    if !history.may_be_sampled() {
        return Box::new(measured_gaps(job, history, arrivals, marks));
    }
    // For a call that no timed one like it comes before.
    let first = LazyCell::new(move || {
        let mut first = Samples::default();
        for found in sort_out(job, history, arrivals, 0) {
            if let Found::Timed(moment, gap, place) = found {
                first.fill(&place.keys_of_gap(), place.step_ns, (gap, history.place_in_order(moment).0));
            }
        }
        first
    });
    let mut latest = Samples::<Sample>::default();
    Box::new(sort_out(job, history, arrivals, marks.saturating_sub(LOOK_BACK)).map(move |found| match found {
        Found::Apart(moment, gap) => (moment, gap),
        Found::Timed(moment, gap, place) => {
            latest.set(&place.keys_of_gap(), place.step_ns, (gap, history.place_in_order(moment).0));
            (moment, gap)
        }
        Found::Untimed(moment, gap, place) => {
            let keys = place.keys_of_gap();
            let sample = latest.get(&keys, place.step_ns).or_else(|| first.get(&keys, place.step_ns));
            (moment, sample.map_or(gap, |sample| borrow(gap, history.place_in_order(moment).0, sample)))
        }
    }))
}

/// A gap is timed if the calls at both its ends are.
fn sort_out<'a>(
    job: &'a Job,
    history: &'a History,
    arrivals: &'a FxHashMap<CallId, u64>,
    marks: usize,
) -> impl Iterator<Item = Found<'a>> + 'a {
    let (mut places, mut is_timing, mut is_at_mark) = (Places::default(), true, false);
    measured_gaps(job, history, arrivals, marks).map(move |(moment, gap)| {
        let had_time = is_timing || is_at_mark;
        let place = match moment {
            Moment::Call(call) if call.continues_graph() || job.is_on_host(call) => return Found::Apart(moment, gap),
            Moment::Call(call) => {
                (is_timing, is_at_mark) = (history.shows_timing(job, call).unwrap_or(is_timing), false);
                places.of_call(history, call)
            }
            Moment::Step(index) => {
                is_at_mark = history.steps[index].seen != Seen::Never;
                places.of_mark()
            }
        };
        if had_time && is_timing { Found::Timed(moment, gap, place) } else { Found::Untimed(moment, gap, place) }
    })
}

/// `calls` come before the call whose gap `own` is.
fn borrow(own: Gap, calls: usize, (timed, timed_calls): Sample) -> Gap {
    let gap = Gap { queued: timed.queued, left: timed.left, ..own };
    // Where the driver stopped the host, its time tells nothing, here or there.
    let moved = |(ns, call): (u64, CallId)| Some((ns, CallId::new(calls.checked_sub(timed_calls - call.index())?)));
    timed.stop.and_then(moved).map_or(gap, |stop| Gap {
        stop: Some(stop),
        host_ns: timed.host_ns,
        timing_ns: timed.timing_ns,
        ..gap
    })
}
