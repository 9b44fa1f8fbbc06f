//! Makes the n-th ops of all ranks meet, where their files begin at different ones.
//!
//! Collectives are lined up by torch's own numbers where there are any. Messages have no numbers that both ends share.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::align::Shift;
use commtrace_schemas::OpKind;

use super::world::{Sequence, Side, World};
use crate::capture::{Call, Form, Format, State, intern};

/// How many ops apart two files without numbers may begin.
const FARTHEST: usize = 256;
const BY_STATES: &str = "the dumps begin in mid-job; messages are paired from the last that both ends completed";
const BY_SIZES: &str = "the files seem to begin at different ops, and are lined up where their ops agree";
const STOOD_IN: &str = "ops that it had completed before its dump begins are copied from a rank that is still in them";

/// Copies of partners' calls for each rank, each with the number of the rank's own calls that come before it.
type StandIns = BTreeMap<u32, Vec<(u32, Call, Form)>>;

pub fn line_up(world: &mut World) {
    let (sequences, mut stand_ins) = (world.sequences(), StandIns::new());
    let with_messages = BTreeSet::from_iter(sequences.iter().filter(|it| it.is_of_messages).map(|it| it.group));
    for sequence in sequences.iter().filter(|sequence| sequence.sides.len() > 1) {
        let captures = || sequence.sides.iter().map(|side| &world.ranks[&side.rank]);
        if captures().all(|capture| capture.from_start) || world.groups[sequence.group].is_guessed {
            continue;
        }
        let has_messages = with_messages.contains(&sequence.group);
        let is_numbered = |side: &Side| {
            let numbers = world.calls(side).map(|(call, _)| call.seq);
            let counts_apart = !has_messages || side.calls.is_empty() || world.ranks[&side.rank].counts_p2p_apart;
            counts_apart && numbers.clone().all(|seq| seq.is_some()) && numbers.is_sorted()
        };
        let first_steps = BTreeSet::from_iter(captures().map(|capture| capture.first_step));
        if !sequence.is_of_messages && sequence.sides.iter().all(is_numbered) {
            by_numbers(world, sequence, has_messages, &mut stand_ins);
        } else if world.format == Format::FlightRecorder && !captures().any(|capture| capture.is_cut_off) {
            by_states(world, sequence);
        } else if first_steps.len() > 1 || first_steps.contains(&None) {
            let sides = Vec::from_iter(sequence.sides.iter().map(|side| (side.rank, &side.calls[..])));
            by_sizes(world, &sides);
        }
    }
    for (rank, mut copies) in stand_ins {
        let capture = world.capture(rank);
        capture.note(STOOD_IN);
        copies.sort_by_key(|(place, call, _)| (*place, call.group, call.seq));
        for (place, call, form) in copies.into_iter().rev() {
            let form = intern(&mut capture.forms, form);
            capture.insert(place as usize, Call { form, ..call });
        }
    }
    for capture in world.ranks.values_mut().filter(|capture| capture.calls.iter().any(|call| call.is_dropped)) {
        capture.note("ops from before a partner's file begins are left out");
    }
}

/// An op that a rank has issued, and that its file lacks, is dropped on all ranks. If one of them is still in it, that is
/// evidence, so the others get a copy instead.
fn by_numbers(world: &mut World, sequence: &Sequence, has_messages: bool, stand_ins: &mut StandIns) {
    let number = |world: &World, rank, index| world.call(rank, index).seq.map_or(0, |seq| seq.get());
    // By number, how many ranks have it, and the calls of one that is still in it.
    let mut ops = BTreeMap::<u64, (usize, Option<(u32, &[u32])>)>::new();
    for &Side { rank, ref calls } in &sequence.sides {
        let all = &world.ranks[&rank].calls;
        for batch in calls.chunk_by(|&a, &b| all[a as usize].seq == all[b as usize].seq) {
            let first = &all[batch[0] as usize];
            let (holders, pending) = ops.entry(first.seq.map_or(0, |seq| seq.get())).or_default();
            *holders += 1;
            *pending = pending.or((first.state == State::Pending).then_some((rank, batch)));
        }
    }
    let highest = ops.last_key_value().map_or(0, |(&seq, _)| seq);
    // The number of the last op that a rank is known to have issued.
    let reach = |side: &Side| {
        let capture = &world.ranks[&side.rank];
        let listing = capture.listings.iter().find(|it| Some(&it.name) == world.groups[sequence.group].name.as_ref());
        // A status has the number of the last op of either counter.
        let status = listing.and_then(|it| it.last_issued).filter(|&seq| seq <= highest && !has_messages);
        let is_whole = capture.from_start || capture.is_cut_off || world.format != Format::FlightRecorder;
        side.calls.last().map(|&index| number(world, side.rank, index)).or(is_whole.then_some(0)).or(status)
    };
    let reaches = Vec::from_iter(sequence.sides.iter().map(reach));
    let mut sorted = reaches.clone();
    sorted.sort_unstable();
    ops.retain(|&seq, &mut (holders, pending)| {
        let issuers = sorted.len() - sorted.partition_point(|&reach| reach < Some(seq));
        issuers > holders || (sorted[0].is_none() && pending.is_none())
    });
    for (&Side { rank, ref calls }, reach) in sequence.sides.iter().zip(reaches) {
        for (&seq, &(_, pending)) in &ops {
            let start = calls.partition_point(|&index| number(world, rank, index) < seq);
            let own = &calls[start..calls.partition_point(|&index| number(world, rank, index) <= seq)];
            let Some((holder, batch)) = pending else {
                drop_calls(world, rank, own);
                continue;
            };
            let place = start.checked_sub(1).map_or(0, |before| calls[before] + 1);
            for &index in batch.iter().filter(|_| own.is_empty() && reach >= Some(seq)) {
                let &Call { seq, group, batch, .. } = world.call(holder, index);
                let call = Call { seq, group, batch, state: State::Done, is_async: true, ..Call::default() };
                let mut form = Form { seems_root: false, ..world.form(holder, index).clone() };
                // Only in an all-to-all do the ranks' sizes differ.
                if form.kind == OpKind::AllToAll {
                    (form.in_count, form.out_count, form.splits) = (None, None, None);
                }
                stand_ins.entry(rank).or_default().push((place, call, form));
            }
        }
    }
}

/// The last ops that the ranks completed are the same one, unless their sizes say otherwise.
fn by_states(world: &mut World, sequence: &Sequence) {
    let completed = |&Side { rank, ref calls }: &Side| {
        calls.iter().take_while(|&&index| world.call(rank, index).state != State::Pending).count()
    };
    let counts = Vec::from_iter(sequence.sides.iter().map(completed));
    let (least, mut rests) = (counts.iter().copied().min().unwrap_or(0), Vec::new());
    for (side, count) in sequence.sides.iter().zip(counts) {
        drop_calls(world, side.rank, &side.calls[..count - least]);
        rests.push((side.rank, &side.calls[count - least..]));
        world.capture(side.rank).note(BY_STATES);
    }
    // Ops that completed did agree. They are a message apart where one end's batch also waits for a third rank.
    if !(0..least).all(|at| world.agree(&Vec::from_iter(rests.iter().map(|&(rank, calls)| (rank, calls[at]))))) {
        let shifts = shifts(world, &rests).unwrap_or_else(|| vec![least; rests.len()]);
        rests
            .into_iter()
            .zip(shifts)
            .for_each(|((rank, calls), shift)| drop_calls(world, rank, &calls[..shift.min(calls.len())]));
    }
}

/// The files are taken to begin together. Where that makes ranks disagree and another beginning does not, the
/// disagreement would rest on the assumption, so the other beginning is taken.
fn by_sizes(world: &mut World, sides: &[(u32, &[u32])]) {
    for (&(rank, calls), shift) in sides.iter().zip(shifts(world, sides).unwrap_or_default()).filter(|it| it.1 > 0) {
        drop_calls(world, rank, &calls[..shift.min(calls.len())]);
        world.capture(rank).note(BY_SIZES);
    }
}

/// The fewest first calls to drop from each side so that all agree, if there are such.
fn shifts(world: &World, sides: &[(u32, &[u32])]) -> Option<Vec<usize>> {
    let &(pivot, ours) = sides.iter().max_by_key(|(_, calls)| calls.len())?;
    let lead = |&(rank, theirs): &(u32, &[u32])| {
        let agree = |shift: &Shift| shift.pairs(ours, theirs).all(|(&a, &b)| world.agree(&[(pivot, a), (rank, b)]));
        Shift::up_to((theirs.len() / 2).min(FARTHEST)).find(agree)
    };
    let leads = sides.iter().map(lead).collect::<Option<Vec<_>>>()?;
    let latest = leads.iter().copied().max()?;
    Some(leads.into_iter().map(|lead| latest.0.abs_diff(lead.0)).collect())
}

fn drop_calls(world: &mut World, rank: u32, calls: &[u32]) {
    let capture = world.capture(rank);
    calls.iter().for_each(|&index| capture.calls[index as usize].is_dropped = true);
}
