//! A cut through all ranks, after which their ops line up.
//!
//! Collectives meet by their place in their group's order, and messages by theirs in their channel's. Call each of those
//! a *sequence*. Ranks that have dropped their oldest records, or of which only a tail is read, begin at different
//! places in each. Their `counts` records say where.
//!
//! Let each rank pick a *point* in its calls, and let a sequence's *threshold* be the most ops of it that any rank has
//! before its point. Dropping every op below its threshold then leaves whole matched ops, whatever the points were, and a
//! job cannot hang for the loss of whole matched ops. An op that is dropped after its rank's point is a *hole*. So the
//! points are only a matter of taste: `choose` prefers ones at the same step mark, and ones without holes. It settles for
//! less in a pipeline that is never empty, or where a rank has skipped an op.
//!
//! `cursor` counts a rank's ops up to a point, `ledger` says what the rank loses, and `review` whether that can have
//! mattered.

mod choose;
mod cursor;
mod ledger;
mod review;

use commtrace_model::Job;
use commtrace_schemas::Trace;
use cursor::Cursor;
use rayon::prelude::*;
pub use review::LeftOut;

/// A job from some point on.
pub struct Part {
    pub job: Job,
    /// What lies before that, unless it is the job's beginning.
    pub left_out: Option<LeftOut>,
}

/// A trace from the first point that all its ranks have. A rank whose recording was limited to some steps has finished.
pub fn aligned(stored: &Trace) -> Part {
    let job = Job::of(&stored.cleaned());
    let begins_late = job.ranks.iter().any(|history| history.is_resumed() || history.before.launches > 0);
    if begins_late { cut(job, None) } else { Part { job, left_out: None } }
}

/// The same as a trace, which is only read if a rank may have lost its oldest records.
pub fn aligned_trace(stored: &Trace) -> (Trace, Option<LeftOut>) {
    match stored.may_begin_late().then(|| aligned(stored)) {
        Some(Part { job, left_out: left_out @ Some(_) }) => (job.into_trace(), left_out),
        _ => (stored.cleaned(), None),
    }
}

/// From a point after which no rank has much more than `ops` ops. What is stored before that is not read, if the store
/// allows it. `None` if no rank has more than that in all.
pub fn last(stored: &Trace, ops: u64) -> Option<Part> {
    let (job, has_more) = Job::of_tails(&stored.cleaned(), ops);
    has_more.then(|| cut(job, Some(ops)))
}

fn cut(mut job: Job, most_ops: Option<u64>) -> Part {
    let mut cursors: Vec<_> = job.ranks.par_iter().map(|history| Cursor::new(&job, history, most_ops)).collect();
    let mut cuts = choose::points(&job, &mut cursors);
    let left_out = Some(review::review(&job, &cursors, &mut cuts));
    drop(cursors);
    let ranks = std::mem::take(&mut job.ranks).into_par_iter().zip(cuts);
    Part {
        job: Job::build(job.run, job.groups.values(), ranks, |builder, (it, cut)| builder.select(&it, &cut.kept)),
        left_out,
    }
}
