//! `data_mismatch`: ranks that should have got the same from an op did not, or got other than was sent.

use commtrace_model::{MatchedOp, OpValues, Participant, custom};
use commtrace_schemas::{Fingerprint, OpKind, Rank, Signature};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::count;
use crate::findings::case::{Case, spot};
use crate::findings::{FaultIn, Finding, Kind, WrongOp, hazards, words};
use crate::origin::{Place, What};

const SHOWN_OPS: usize = 3;

/// How the wrong ranks of an op are known.
#[derive(Clone, Copy, PartialEq)]
enum Proof {
    /// Most ranks got the same.
    Vote,
    /// What they should have got follows from the inputs, and some rank did get it.
    Inputs,
    /// Likewise, but none did, so the fault may be at either end.
    InputsAlone,
    /// The outputs differ, and nothing says which is right.
    Tie,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Cause {
    /// The job wrote to a buffer in flight, where as a rule it does not.
    Write(Rank),
    /// It does so each time, as happens to the views of one flat buffer, with a write that may be elsewhere.
    HabitualWrite,
    OtherOp(Rank),
    Strided(Rank),
    Transport,
}

struct Mismatch<'a> {
    matched: MatchedOp<'a>,
    wrong: Vec<Participant>,
    proof: Proof,
}

/// How often the ops from one line were compared, differed, and had a buffer written to.
#[derive(Clone, Copy, Default)]
struct Habit {
    compared: usize,
    wrong: usize,
    touched: usize,
}

impl Habit {
    fn is_mostly_wrong(self) -> bool {
        2 * self.wrong >= self.compared
    }
}

pub(super) fn find(case: Case<'_>) -> Vec<Finding> {
    let judged = case.plan.matched_ops.par_iter().filter_map(|matched| Some((matched.id, compare(case, matched)?)));
    let (mut habits, mut mismatches) = (FxHashMap::<_, Habit>::default(), Vec::new());
    let line = |matched: MatchedOp<'_>| matched.participants().next().map(|it| (it.rank, case.shape(it).stack));
    for (id, mismatch) in Vec::from_par_iter(judged.map(|(id, it)| (id, it.map(Box::new)))) {
        let matched = case.plan.matched(id);
        let habit = habits.entry(line(matched)).or_default();
        habit.compared += 1;
        habit.wrong += usize::from(mismatch.is_some());
        habit.touched += usize::from(matched.participants().any(|it| is_touched(case, it)));
        mismatches.extend(mismatch);
    }
    let step = |it: &Mismatch<'_>| case.job.rank(it.wrong[0].rank).step_of(it.wrong[0].call);
    mismatches.sort_by_cached_key(|it| (step(it), case.moment(&[spot(it.wrong[0])])));
    let (mut findings, mut places) = (Vec::<Finding>::new(), FxHashMap::default());
    for mismatch in mismatches {
        let (habit, first) = (habits[&line(mismatch.matched)], mismatch.wrong[0]);
        // A library's own op is only like its kind. It may round on each rank in another order, or compress.
        if custom::is_custom(case.shape(first)) && habit.is_mostly_wrong() {
            continue;
        }
        let (cause, ranks) = (cause(case, &mismatch, habit), Vec::from_iter(mismatch.wrong.iter().map(|it| it.rank)));
        // A host goes wrong at any line, and a line of the code on any rank.
        let by_line = matches!(cause, Cause::Write(_) | Cause::OtherOp(_) | Cause::Strided(_));
        let same = if by_line { Err(case.site(spot(first)).map(|it| it.line)) } else { Ok((cause, ranks.clone())) };
        let at = *places.entry(same).or_insert_with(|| {
            findings.push(finding(case, &mismatch, cause));
            findings.len() - 1
        });
        let (key, site) = (case.key(spot(first)), case.site(spot(first)));
        findings[at].wrong_ops.push(WrongOp { ranks, key, step: step(&mismatch), site });
    }
    findings.iter_mut().for_each(list_later_ops);
    findings
}

/// `None` if there is nothing to compare.
fn compare<'a>(case: Case<'a>, matched: MatchedOp<'a>) -> Option<Option<Mismatch<'a>>> {
    let (job, first) = (case.job, matched.participants().next()?);
    let kind = case.shape(first).kind;
    let is_comparable = matched.message.is_some()
        || matches!(kind, OpKind::AllReduce | OpKind::AllGather | OpKind::Broadcast | OpKind::Gather);
    (is_comparable && matched.is_full()).then_some(())?;
    let all = Vec::from_iter(matched.participants().map(|it| (it, job.values(it))));
    let input = |values: Option<&'a OpValues>| values?.input.as_ref();
    let expected = match kind {
        OpKind::AllReduce => None,
        OpKind::AllGather | OpKind::Gather => {
            let (mut whole, mut offset) = (Fingerprint::default(), 0u64);
            let add = |&(it, values): &(Participant, _)| {
                whole.add(input(values)?, offset);
                let bytes = case.shape(it).dtype.size()?.checked_mul(job.rank(it.rank).ops.counts(it.op)[0]?)?;
                offset = offset.checked_add(bytes)?;
                Some(())
            };
            all.iter().try_for_each(add).map(|()| whole.hash)
        }
        _ => all.iter().find_map(|&(_, values)| input(values)).map(|it| it.hash),
    };
    let outputs = Vec::from_iter(all.iter().filter_map(|&(it, values)| Some((it, values?.output.as_ref()?.hash))));
    let reference = expected.or(outputs.get(1).map(|it| it.1)).filter(|_| !outputs.is_empty())?;
    if outputs.iter().all(|&(_, hash)| hash == reference) {
        return Some(None);
    }
    let signature = Signature::of(&case.op(first));
    let is_in_doubt = |&(it, _): &(Participant, _)| {
        let history = job.rank(it.rank);
        Signature::of(&case.op(it)).difference(&signature).is_some()
            || (matched.message.is_some() && history.has_guessed_sources)
            || super::may_be_aborted(history, it.call)
    };
    (!all.iter().any(is_in_doubt) && !job.groups[&case.group_of(matched)].guessed).then_some(())?;

    let mut votes = FxHashMap::<u64, usize>::default();
    outputs.iter().for_each(|&(_, hash)| *votes.entry(hash).or_default() += 1);
    let leader = votes.iter().max_by_key(|&(_, &count)| count).map(|(&hash, &count)| (hash, count));
    let majority =
        leader.filter(|&(hash, most)| most > 1 && votes.iter().all(|(&it, &count)| it == hash || count < most));
    let (right, proof) = match (expected, majority) {
        (Some(hash), _) if votes.contains_key(&hash) => (Some(hash), Proof::Inputs),
        (_, Some((hash, _))) if votes.len() > 1 => (Some(hash), Proof::Vote),
        (Some(_), _) => (None, Proof::InputsAlone),
        (None, _) => (None, Proof::Tie),
    };
    let wrong = outputs.iter().filter(|&&(_, hash)| Some(hash) != right).map(|&(it, _)| it).collect();
    Some(Some(Mismatch { matched, wrong, proof }))
}

fn is_touched(case: Case<'_>, participant: Participant) -> bool {
    case.job.values(participant).is_some_and(|values| values.touched)
}

fn cause(case: Case<'_>, &Mismatch { matched, ref wrong, proof }: &Mismatch<'_>, habit: Habit) -> Cause {
    let is_strided = |it: &Participant| {
        case.job
            .values(*it)
            .is_some_and(|values| [&values.input, &values.output].into_iter().flatten().any(|it| it.strided))
    };
    // Where most ranks got the right values, only the others' own buffers can be at fault.
    let suspects =
        if matches!(proof, Proof::Vote | Proof::Inputs) { wrong.clone() } else { matched.participants().collect() };
    let touched = suspects.iter().find(|it| is_touched(case, **it));
    let rival = suspects.iter().find(|it| hazards::shares_buffer(case, spot(**it)));
    // A layout that the library gets wrong, it gets wrong each time.
    let strided = suspects.iter().find(|it| is_strided(it)).filter(|_| habit.is_mostly_wrong());
    match (touched, rival, strided) {
        (Some(it), ..) if 2 * habit.touched <= habit.compared || habit.is_mostly_wrong() => Cause::Write(it.rank),
        (_, Some(it), _) => Cause::OtherOp(it.rank),
        (.., Some(it)) => Cause::Strided(it.rank),
        (Some(_), ..) => Cause::HabitualWrite,
        _ => Cause::Transport,
    }
}

fn finding(case: Case<'_>, &Mismatch { matched, ref wrong, proof }: &Mismatch<'_>, cause: Cause) -> Finding {
    let (job, first, mut culprits) = (case.job, wrong[0], Vec::from_iter(wrong.iter().map(|it| it.rank)));
    let (got, op) = (words::ranks(&culprits), case.what_and_where(spot(first)));
    let root = case.shape(first).root.filter(|_| case.shape(first).kind == OpKind::Broadcast);
    let sender = matched.message.map(|[sender, _]| sender).or(root);
    let sent = sender.map_or_else(|| "the ranks put in".to_owned(), |rank| format!("rank {rank} sent"));
    let step = job.rank(first.rank).step_of(first.call);
    let message = match proof {
        Proof::Vote => format!("In step {step}, {got} got other values from {op} than the other ranks did."),
        Proof::Inputs => {
            format!("In step {step}, {got} got other values from {op} than {sent}, while other ranks got them.")
        }
        Proof::InputsAlone => format!("In step {step}, {got} got other values from {op} than {sent}."),
        Proof::Tie => format!(
            "In step {step}, {got} got different values from {op}. Which are right does not show; `compare --data` \
             with a good run tells."
        ),
    };
    // Several receivers are hardly all wrong by themselves.
    if let Some(sender) = sender.filter(|_| proof == Proof::InputsAlone && wrong.len() > 1) {
        culprits = vec![sender];
    }
    let (why, fault_in, advice) = match cause {
        Cause::Write(rank) => (
            format!("Rank {rank} wrote to the op's buffer before it had waited for the op."),
            FaultIn::Code,
            "Call wait() before the buffer is written to again, or pass a copy.",
        ),
        Cause::OtherOp(rank) => (
            format!("On rank {rank}, another op used the same buffer at the same time."),
            FaultIn::Code,
            Kind::UnorderedGroups.advice(),
        ),
        Cause::Strided(rank) => (
            format!("Rank {rank} passed a tensor that is not contiguous, and the library moves memory as it lies."),
            FaultIn::Code,
            "Pass tensor.contiguous() on every rank.",
        ),
        Cause::HabitualWrite => (
            "The job writes to that buffer's tensor while such ops are in flight, perhaps to other parts of it."
                .to_owned(),
            FaultIn::Unknown,
            Kind::DataMismatch.advice(),
        ),
        Cause::Transport => (
            "The ranks agree on the op, and no other op or write of torch's touched its buffers. That leaves the \
             hardware or the library."
                .to_owned(),
            FaultIn::Host,
            Kind::DataMismatch.advice(),
        ),
    };
    if let Cause::Write(rank) | Cause::OtherOp(rank) | Cause::Strided(rank) = cause {
        culprits = vec![rank];
    }
    let is_proved =
        matches!(cause, Cause::Write(_)) || (cause == Cause::Transport && matches!(proof, Proof::Vote | Proof::Inputs));
    let finding =
        Finding { fault_in, advice, ..Finding::new(Kind::DataMismatch, culprits, format!("{message} {why}")) };
    let shown = matched.participants().find(|it| finding.culprits.contains(&it.rank)).unwrap_or(first);
    let at = job.values_at(shown).map(|at| (shown, at)).or(job.values_at(first).map(|at| (first, at)));
    let (shown, at) = at.expect("a wrong rank has an output");
    super::about(case, Place { rank: shown.rank, what: What::Output(at) }, finding.proved_if(is_proved))
}

fn list_later_ops(finding: &mut Finding) {
    let later = &finding.wrong_ops[1..];
    let line = |op: &WrongOp| {
        format!("again in step {}{}", op.step, op.site.as_ref().map_or_else(String::new, |it| format!(", at {it}")))
    };
    finding.details.extend(later.iter().take(SHOWN_OPS).map(line));
    let more = later.len().saturating_sub(SHOWN_OPS);
    finding.details.extend((more > 0).then(|| format!("and in {}, which --json lists", count(more, "more op"))));
}
