//! Checks a long job from its end, so that the time to its culprit does not grow with its length.
//!
//! A tail's errors are the job's if nothing before the tail can have caused them, or be an error of its own. The
//! ranks' counts and digests at the cut vouch for that, and their steps or call sites for there being no old skip. A
//! tail that they do not vouch for is widened, in the end to the whole trace.

mod hang;

use commtrace_model::{History, Job};
use commtrace_schemas::{EndState, OpKey, Rank, Trace};
use commtrace_transform::slim::slim;
use commtrace_transform::tail::{self, LeftOut, Part};
pub use hang::hang;

use crate::findings::{CheckOptions, Column, Diagnosis, Finding, Kind, check};

/// How many of the busiest rank's ops the first tail has.
pub const FIRST_TAIL: u64 = 1000;
const WIDENING: u64 = 4;
/// A tail is worth trying if it passes over so many bytes for each of its ops, which is some ten times its own.
const BYTES_SPARED_AN_OP: u64 = 256;

pub struct Checked {
    pub job: Job,
    pub diagnosis: Diagnosis,
    /// What lies before the part that was checked.
    pub left_out: Option<LeftOut>,
    /// Whether the trace holds some of that.
    pub is_tail: bool,
}

/// Checks all that the ranks have in common.
pub fn check_whole(stored: &Trace, options: &CheckOptions) -> Checked {
    check_part(tail::aligned(stored), options, false)
}

/// Gives the errors that [`check_whole`] would. If there are any, its warnings are of the tail alone.
pub fn check_tails_first(stored: &Trace, options: &CheckOptions, first_tail: u64) -> Checked {
    let tail = conclusive_tail(stored, options, first_tail).filter(|tail| tail.diagnosis.has_error());
    tail.unwrap_or_else(|| check_whole(stored, options))
}

/// Checks the last ops alone, in a time that does not grow with the job. Unless that [`is_conclusive`], an error may
/// have an earlier cause, which [`check_tails_first`] finds.
pub fn check_last(stored: &Trace, options: &CheckOptions, ops: u64) -> Checked {
    tail::last(stored, ops).map_or_else(|| check_whole(stored, options), |tail| check_part(tail, options, true))
}

/// The last ops of a trace, if it is so long that reading just those saves much.
fn tail_if_long(stored: &Trace, ops: u64) -> Option<Part> {
    is_long(stored, ops).then(|| tail::last(stored, ops))?
}

fn is_long(stored: &Trace, ops: u64) -> bool {
    stored.skippable_bytes() / BYTES_SPARED_AN_OP >= ops
}

fn check_part(Part { job, left_out }: Part, options: &CheckOptions, is_tail: bool) -> Checked {
    Checked { diagnosis: check(&job, options), job, left_out, is_tail }
}

/// The shortest tail that has all the errors of a job that did not finish.
fn conclusive_tail(stored: &Trace, options: &CheckOptions, mut ops: u64) -> Option<Checked> {
    // Where these have finished, all but certainly the rest have. If not, reading everything is only slower.
    let samples = [0, stored.run.world_size / 2, stored.run.world_size.saturating_sub(1)].map(Rank);
    // The digests of format 1 vouch for nothing.
    if stored.format_version == 1
        || !is_long(stored, ops)
        || samples.into_iter().all(|rank| stored.end_of(rank).state == EndState::Finished)
    {
        return None;
    }
    loop {
        // No digest vouches for the values before a tail.
        let is_enough = |tail: &Part| !(tail.job.finished() || options.data && tail.job.has_values());
        let tail = tail_if_long(stored, ops).filter(is_enough)?;
        if tail.left_out.as_ref().is_some_and(|left_out| left_out.is_settled) {
            let checked = check_part(tail, options, true);
            if is_conclusive(&checked) {
                return Some(checked);
            }
        }
        ops = ops.checked_mul(WIDENING)?;
    }
}

/// Whether nothing before a tail can have caused its errors, or be an error of its own.
pub fn is_conclusive(checked: &Checked) -> bool {
    let Some(left_out) = checked.left_out.as_ref().filter(|left_out| left_out.is_settled) else { return false };
    let shows_habit = |column: &Column| shows_habit(checked.job.rank(column.ranks[0]), left_out, column);
    let stands = |error: &Finding| match error.kind {
        Kind::RankDied | Kind::RankStalled => !left_out.shows_skip,
        // It is what is left when no cause is found, and the cause may be a deadlock that the hosts ran past.
        Kind::UnexplainedHang => left_out.shows_completion,
        _ => left_out.is_in_step(error.key) && error.columns.iter().all(shows_habit),
    };
    let has_last_op = |&rank: &Rank| {
        let history = checked.job.rank(rank);
        history.op_count() > 0 || history.before.groups.is_empty()
    };
    errors(&checked.diagnosis).all(|error| error.culprits.iter().all(has_last_op) && stands(error))
}

/// Whether a tail has earlier rounds of the call at which some ranks parted from the others, if the job has any. They
/// tell a skipped op from a swapped or a new one.
fn shows_habit(history: &History, left_out: &LeftOut, column: &Column) -> bool {
    const ROUNDS: usize = 2;
    let Some(key) = column.after.first().and_then(|cell| cell.key) else { return true };
    let eager = || history.calls.like(|call| call.issue().is_some() && !call.is_in_graph());
    eager().find(|call| call.key() == Some(key)).is_none_or(|call| {
        let rounds = eager().take_while(|other| other.id < call.id).filter(|other| other.stack() == call.stack());
        rounds.take(ROUNDS).count() == ROUNDS
            || call.stack().is_none_or(|stack| left_out.is_new_stack(history.rank, stack))
    })
}

fn errors(diagnosis: &Diagnosis) -> impl Iterator<Item = &Finding> {
    diagnosis.findings.iter().filter(|finding| finding.is_error())
}

/// What must not depend on how much of a trace is read: each error's kind, culprits, line and op.
pub type Verdict = Vec<(Kind, Vec<Rank>, Option<String>, Option<OpKey>)>;

pub fn verdict(diagnosis: &Diagnosis) -> Verdict {
    errors(diagnosis).map(|error| (error.kind, error.culprits.clone(), error.line(), error.key)).collect()
}

/// The end of a job, as a job of its own.
pub struct Excerpt {
    pub job: Job,
    /// About how many ops of the busiest rank it has.
    pub ops: u64,
}

/// The last `ops` ops of the busiest rank and what the others did meanwhile, or more if it takes more to give the same
/// errors. If that is the whole trace, the error is how many ops it came to.
pub fn excerpt(stored: &Trace, mut ops: u64, first_tail: u64) -> Result<Excerpt, u64> {
    let (options, mut wanted) = (CheckOptions::default(), None);
    loop {
        let tail = tail::last(stored, ops).ok_or(ops)?.job;
        let (wanted, notes) = wanted.get_or_insert_with(|| {
            let checked = conclusive_tail(stored, &options, first_tail);
            let diagnosis = checked.unwrap_or_else(|| check_whole(stored, &options)).diagnosis;
            (verdict(&diagnosis), diagnosis.notes.len())
        });
        let job = slim(tail, wanted.iter().any(|error| error.0 == Kind::GroupMismatch));
        let diagnosis = check(&job, &options);
        // A further note would say that the cut has taken an op for which ranks wait.
        if verdict(&diagnosis) == *wanted && diagnosis.notes.len() <= *notes {
            return Ok(Excerpt { job, ops });
        }
        ops = ops.saturating_mul(2);
    }
}
