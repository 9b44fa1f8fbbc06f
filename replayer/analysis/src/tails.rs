//! Checks a long job from its end, so that the time to its culprit does not grow with its length.
//!
//! A tail's errors are the job's if nothing before the tail can have caused them, or be an error of its own. The
//! ranks' counts and digests at the cut vouch for that, and their steps or call sites for there being no old skip. A
//! tail that they do not vouch for is widened, in the end to the whole trace.

use commtrace_plan::Job;
use commtrace_schemas::{Entry, Group, LeftOut, OpKey, Rank, Record, Stack, Trace};
use rustc_hash::FxHashSet;

use crate::findings::{CheckOptions, Diagnosis, Finding, Kind, check};

/// How many of the busiest rank's ops the first tail has.
pub const FIRST_TAIL: u64 = 1000;
const WIDENING: u64 = 4;
/// A tail is worth trying if it passes over so many bytes for each of its ops, which is some ten times its own.
const BYTES_SPARED_AN_OP: u64 = 512;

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
    check_part(&stored.aligned(), options, false)
}

/// Gives the errors that [`check_whole`] would. If there are any, its warnings are of the tail alone.
pub fn check_tails_first(stored: &Trace, options: &CheckOptions, first_tail: u64) -> Checked {
    let tail = conclusive_tail(stored, options, first_tail).filter(|tail| tail.diagnosis.has_error());
    tail.unwrap_or_else(|| check_whole(stored, options))
}

/// The last ops of a trace, if it is so long that reading just those saves much.
pub fn tail_if_long(stored: &Trace, ops: u64) -> Option<Trace> {
    (stored.skippable_bytes() / BYTES_SPARED_AN_OP >= ops).then(|| stored.tail(ops))?
}

fn check_part(trace: &Trace, options: &CheckOptions, is_tail: bool) -> Checked {
    let job = Job::abridged(trace);
    Checked { diagnosis: check(&job, options), job, left_out: trace.left_out().cloned(), is_tail }
}

/// The shortest tail that has all the errors of a job that did not finish.
fn conclusive_tail(stored: &Trace, options: &CheckOptions, mut ops: u64) -> Option<Checked> {
    loop {
        let tail = tail_if_long(stored, ops)?;
        let left_out = tail.left_out().filter(|left_out| !left_out.finished)?;
        if left_out.is_settled {
            let checked = check_part(&tail, options, true);
            // Which rank died or stopped does not depend on whether the ranks were in step.
            let stands = |error: &Finding| {
                matches!(error.kind, Kind::RankDied | Kind::RankStalled | Kind::UnexplainedHang)
                    || left_out.is_in_step(error.key)
            };
            if errors(&checked.diagnosis).all(stands) {
                return Some(checked);
            }
        }
        ops = ops.checked_mul(WIDENING)?;
    }
}

fn errors(diagnosis: &Diagnosis) -> impl Iterator<Item = &Finding> {
    diagnosis.findings.iter().filter(|finding| finding.is_error())
}

/// What must not depend on how much of a trace is read: each error's kind, culprits, line and op.
pub type Verdict = Vec<(Kind, Vec<Rank>, Option<String>, Option<OpKey>)>;

pub fn verdict(diagnosis: &Diagnosis) -> Verdict {
    errors(diagnosis).map(|error| (error.kind, error.culprits.clone(), error.site.clone(), error.key)).collect()
}

/// The end of a trace, as a trace of its own.
pub struct Excerpt {
    pub trace: Trace,
    /// About how many ops of the busiest rank it has.
    pub ops: u64,
}

/// The last `ops` ops of the busiest rank and what the others did meanwhile, or more if it takes more to give the same
/// errors. If that is the whole trace, the error is how many ops it came to.
pub fn excerpt(stored: &Trace, mut ops: u64, first_tail: u64) -> Result<Excerpt, u64> {
    let (options, mut wanted) = (CheckOptions::default(), None);
    loop {
        let tail = stored.tail(ops).ok_or(ops)?;
        let wanted = wanted.get_or_insert_with(|| {
            let checked = conclusive_tail(stored, &options, first_tail);
            verdict(&checked.unwrap_or_else(|| check_whole(stored, &options)).diagnosis)
        });
        let keeps_bystanders = wanted.iter().any(|error| error.0 == Kind::GroupMismatch);
        let (run, groups, mut bytes) = (tail.run.clone(), tail.groups.clone(), Vec::new());
        Trace::from_fn(run, groups, move |rank| slim(&tail, rank, keeps_bystanders))
            .write(&mut bytes)
            .expect("writing to a Vec cannot fail");
        let trace = Trace::from_bytes(bytes).expect("it has just been written");
        if verdict(&check_whole(&trace, &options).diagnosis) == *wanted {
            return Ok(Excerpt { trace, ops });
        }
        ops = ops.saturating_mul(2);
    }
}

/// A rank's records without what would be most of an excerpt's bytes: stacks that nothing names, most of torch's own
/// frames, and old calls that created other ranks' groups.
fn slim(tail: &Trace, rank: Rank, keeps_bystanders: bool) -> Vec<Entry> {
    let is_member = |group: &Group| group.ranks.contains(&rank);
    let (mut entries, mut named, mut is_in_dropped_call) = (Vec::new(), FxHashSet::default(), false);
    tail.for_each_record(rank, |mut entry| {
        let was_in_dropped_call = std::mem::take(&mut is_in_dropped_call);
        match &mut entry.record {
            Record::NewGroup(call) if entry.t_ns.is_none() && !keeps_bystanders => {
                is_in_dropped_call = !tail.group(call.pg_id).is_none_or(is_member);
            }
            Record::Return(_) if was_in_dropped_call => return,
            Record::Stack(stack) => drop_inner_frames(stack),
            _ => {}
        }
        if !is_in_dropped_call {
            named.extend(entry.record.stack_mut().and_then(|stack| *stack));
            entries.push(entry);
        }
    });
    entries.retain(|entry| !matches!(&entry.record, Record::Stack(stack) if !named.contains(&stack.id)));
    entries
}

/// Keeps the job's own frames, and one for each file that the call went through after the last of them.
fn drop_inner_frames(Stack { frames, .. }: &mut Stack) {
    let Some(site) = frames.iter().position(|frame| !frame.internal) else { return };
    let (mut files, mut at) = (FxHashSet::default(), 0..);
    frames.retain(|frame| at.next() < Some(site) && files.insert(frame.file.clone()) || !frame.internal);
}
