//! How each rank stood when its file was written. Only the Flight Recorder can show a hang.
//!
//! A dump does not say when it was taken, and a file's date changes with every copy. So all goes by the entries.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{End, EndState, OpKind};

use super::world::{Sequence, Side, World};
use crate::capture::{Call, Capture, Format, State};

/// Dumps that one request brings about are taken within this time of each other.
const ONE_ROUND_NS: u64 = 10_000_000_000;
const HUNG: &str = "the dumps have unfinished ops, and are taken to be of a job that hung; else pass --job running";
const RUNNING: &str = "ranks went on after their dumps were written, so those are taken to be of a running job; else \
                       pass --job hung";
const CUT_OFF: &str = "its file is cut off or damaged, and was read as far as it is whole";
const HIDDEN: &str = "it may be in a send or a receive, which its dump leaves out";
const OUTDATED: &str = "its dump is older than the others, which completed later ops with it";

pub fn settle(world: &mut World, has_hung: Option<bool>) -> BTreeMap<u32, End> {
    let mut went_on = BTreeSet::new();
    if world.format == Format::FlightRecorder {
        world.sequences().iter().for_each(|sequence| settle_states(world, sequence, &mut went_on));
    }
    let waiting = BTreeSet::from_iter(world.ranks.iter().filter(|(_, it)| has_pending(it)).map(|(&rank, _)| rank));
    let newest_ns = world.ranks.values().filter_map(last_ns).max().unwrap_or(0);
    let is_recent = |rank: &u32| last_ns(&world.ranks[rank]).is_some_and(|t_ns| newest_ns - t_ns < ONE_ROUND_NS);
    let is_hung = has_hung.unwrap_or_else(|| went_on.is_empty() || !went_on.iter().all(is_recent));
    let idle = BTreeSet::from_iter(world.ranks.keys().copied().filter(|rank| !waiting.contains(rank)));
    let end = |(&rank, capture): (&u32, &mut Capture)| {
        if has_hung.is_none() && !waiting.is_empty() {
            capture.note(if is_hung { HUNG } else { RUNNING });
        }
        let may_hide = capture.device.is_none() && capture.calls.iter().any(|call| call.state == State::Retired);
        capture
            .notes
            .extend((is_hung && may_hide && !waiting.is_empty() && idle.contains(&rank)).then(|| HIDDEN.to_owned()));
        let end = match () {
            () if capture.is_cut_off => End::unknown(CUT_OFF),
            () if waiting.is_empty() => End::of_window(),
            () if !is_hung => End::new(EndState::Running),
            () if has_hung.is_none() && went_on.contains(&rank) => End::unknown(OUTDATED),
            // If all others are in ops, the rank is where their waits end, whatever it does.
            () if capture.hides_p2p && idle.contains(&rank) && idle.len() > 1 => End::unknown(HIDDEN),
            () => End::new(EndState::Stalled),
        };
        (rank, end)
    };
    world.ranks.iter_mut().map(end).collect()
}

fn has_pending(capture: &Capture) -> bool {
    capture.calls.iter().any(|call| call.state == State::Pending && !call.is_dropped)
}

fn last_ns(capture: &Capture) -> Option<u64> {
    capture.calls.iter().filter_map(|call| Some(call.t_ns?.get())).max()
}

/// Whether a rank is known to have completed an op that cannot complete before all its members have issued it.
fn proves_all_came(world: &World, (rank, index): (u32, u32)) -> bool {
    let (call, form) = (world.call(rank, index), world.form(rank, index));
    let moves_data = matches!(form.kind, OpKind::AllReduce | OpKind::AllGather | OpKind::ReduceScatter)
        && form.in_count.is_some_and(|count| count > 0);
    // A copy that stands in for an op has no time.
    call.state == State::Done && call.t_ns.is_some() && (moves_data || form.kind == OpKind::Barrier)
}

/// Reads each op's state in the light of its partners'. `went_on` gains the ranks that issued more than their dumps have.
fn settle_states(world: &mut World, sequence: &Sequence, went_on: &mut BTreeSet<u32>) {
    let on_host = world.groups[sequence.group].runs_on_host();
    // Where an op that failed can pass for one that is over, as on gloo, no state proves anything.
    let (is_certain, mut is_in_step) = (!on_host && !world.groups[sequence.group].is_guessed, true);
    // Ops that all ranks agree on and have completed leave nothing to settle.
    let settled = |side: &Side| {
        let pairs = world.calls(side).zip(world.calls(&sequence.sides[0]));
        pairs
            .take_while(|((call, ours), (_, theirs))| call.state == State::Done && ours.shape() == theirs.shape())
            .count()
    };
    let first = sequence.sides.iter().map(settled).min().unwrap_or(0);
    for (at, matched) in (first..).zip(sequence.matched_ops_from(first)) {
        let calls = || matched.iter().map(|&(rank, index)| world.call(rank, index));
        is_in_step &= world.agree(&matched);
        let absent = sequence.sides.iter().filter(|side| side.calls.len() <= at).map(|side| side.rank);
        let all_came = absent.clone().count() == 0 && is_in_step;
        // A dump that is cut off, or older than the op, does not show that its rank stayed away.
        let mut absent = absent.filter(|rank| !world.ranks[rank].is_cut_off);
        if is_in_step && is_certain && matched.iter().any(|&participant| proves_all_came(world, participant)) {
            went_on.extend(absent.by_ref());
        }
        let stayed_away = absent.next().is_some();
        let is_pending = |call: &Call| call.state == State::Pending;
        let (old, new) = if stayed_away || !is_in_step {
            // gloo retires an op that has failed as it does any other.
            (State::Retired, State::Pending)
        } else if on_host && all_came && matched.len() > 1 && !calls().all(is_pending) {
            // It does so a moment after the op's caller has gone on.
            (State::Pending, State::Done)
        } else {
            // Such an op may wait for a member that no file shows.
            let is_in_doubt = all_came && calls().any(is_pending);
            let group = &mut world.groups[sequence.group];
            group.is_guessed |= is_in_doubt && group.may_be_larger;
            continue;
        };
        for &(rank, index) in &matched {
            let call = &mut world.capture(rank).calls[index as usize];
            call.state = if call.state == old { new } else { call.state };
        }
    }
}
