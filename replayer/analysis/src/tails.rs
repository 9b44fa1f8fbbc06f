//! Checks a long job from its end, so that the time to its culprit does not grow with its length.
//!
//! A tail's errors are the job's if nothing before the tail can have caused them, or be an error of its own. The
//! ranks' counts and digests at the cut vouch for that, and their steps or call sites for there being no old skip. A
//! tail that they do not vouch for is widened, in the end to the whole trace.

use commtrace_plan::Job;
use commtrace_schemas::{Entry, Group, LeftOut, OpKey, Rank, Record, Stack, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::findings::{CheckOptions, Column, Diagnosis, Finding, Kind, check};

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
    let job = Job::of(trace);
    Checked { diagnosis: check(&job, options), job, left_out: trace.left_out().cloned(), is_tail }
}

/// The shortest tail that has all the errors of a job that did not finish.
fn conclusive_tail(stored: &Trace, options: &CheckOptions, mut ops: u64) -> Option<Checked> {
    loop {
        let tail = tail_if_long(stored, ops)?;
        let left_out = tail.left_out().filter(|left_out| !left_out.finished)?;
        if left_out.is_settled {
            let checked = check_part(&tail, options, true);
            let stands = |error: &Finding| match error.kind {
                Kind::RankDied | Kind::RankStalled => true,
                // It is what is left when no cause is found, and the cause may be a deadlock that the hosts ran past.
                Kind::UnexplainedHang => left_out.shows_completion,
                _ => left_out.is_in_step(error.key) && error.columns.iter().all(|column| shows_habit(&tail, column)),
            };
            let has_last_op = |&rank: &Rank| {
                let history = checked.job.rank(rank);
                history.op_count() > 0 || history.before.groups.is_empty()
            };
            if errors(&checked.diagnosis).all(|error| error.culprits.iter().all(has_last_op) && stands(error)) {
                return Some(checked);
            }
        }
        ops = ops.checked_mul(WIDENING)?;
    }
}

/// Whether a tail has earlier rounds of the call at which some ranks parted from the others, if the job has any. They
/// tell a skipped op from a swapped or a new one.
fn shows_habit(tail: &Trace, column: &Column) -> bool {
    const ROUNDS: usize = 2;
    let Some(key) = column.after.first().and_then(|cell| cell.key) else { return true };
    // For each stack from before the tail, how many ops have had it since.
    let (mut older, mut has_begun, mut rounds) = (FxHashMap::default(), false, None);
    tail.for_each_record(column.ranks[0], |entry| match entry.record {
        Record::Stack(stack) if !has_begun => drop(older.insert(stack.id, 0)),
        Record::Op(op) if op.graph.is_none() => {
            has_begun = true;
            if let Some(uses) = op.stack.and_then(|id| older.get_mut(&id)) {
                rounds = rounds.or((op.key == key).then_some(*uses));
                *uses += 1;
            }
        }
        Record::GraphLaunch(_) => has_begun = true,
        _ => {}
    });
    rounds.is_none_or(|rounds| rounds >= ROUNDS)
}

fn errors(diagnosis: &Diagnosis) -> impl Iterator<Item = &Finding> {
    diagnosis.findings.iter().filter(|finding| finding.is_error())
}

/// What must not depend on how much of a trace is read: each error's kind, culprits, line and op.
pub type Verdict = Vec<(Kind, Vec<Rank>, Option<String>, Option<OpKey>)>;

pub fn verdict(diagnosis: &Diagnosis) -> Verdict {
    errors(diagnosis).map(|error| (error.kind, error.culprits.clone(), error.line(), error.key)).collect()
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
        let (wanted, notes) = wanted.get_or_insert_with(|| {
            let checked = conclusive_tail(stored, &options, first_tail);
            let diagnosis = checked.unwrap_or_else(|| check_whole(stored, &options)).diagnosis;
            (verdict(&diagnosis), diagnosis.notes.len())
        });
        let keeps_bystanders = wanted.iter().any(|error| error.0 == Kind::GroupMismatch);
        let (run, groups, mut bytes) = (tail.run.clone(), tail.groups.clone(), Vec::new());
        Trace::from_fn(run, groups, move |rank| slim(&tail, rank, keeps_bystanders))
            .write(&mut bytes)
            .expect("writing to a Vec cannot fail");
        let trace = Trace::from_bytes(bytes).expect("it has just been written");
        let diagnosis = check_whole(&trace, &options).diagnosis;
        // A further note would say that the cut has taken an op for which ranks wait.
        if verdict(&diagnosis) == *wanted && diagnosis.notes.len() <= *notes {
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
