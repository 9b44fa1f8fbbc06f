//! How each rank stood when its file was written. Only the Flight Recorder can show a hang.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{End, EndState};

use super::world::{Sequence, World};
use crate::capture::{Call, Capture, Format, State};

/// An op that was this young when its dump was written was merely under way.
const BRIEF_NS: u64 = 400_000_000;
const HUNG: &str = "the dumps have unfinished ops, and are taken to be of a job that hung; else pass --job running";
const RUNNING: &str = "the dumps were written just after their unfinished ops began, and so are taken to be of a \
                       running job; else pass --job hung";
const CUT_OFF: &str = "its file is cut off or damaged, and was read as far as it is whole";
const HIDDEN: &str = "it may be in a send or a receive, which its dump leaves out";

pub fn settle(world: &mut World, has_hung: Option<bool>) -> BTreeMap<u32, End> {
    if world.format == Format::FlightRecorder {
        world.sequences().iter().for_each(|sequence| settle_states(world, sequence));
    }
    let waiting = BTreeMap::from_iter(world.ranks.iter().filter_map(|(&rank, it)| Some((rank, first_pending(it)?))));
    let is_brief = |(rank, call): (&u32, &Call)| {
        call.t_ns
            .zip(world.ranks[rank].written_ns)
            .is_some_and(|(began, written)| written.abs_diff(began.get()) < BRIEF_NS)
    };
    let is_hung = has_hung.unwrap_or_else(|| !waiting.iter().all(is_brief));
    let idle = BTreeSet::from_iter(world.ranks.keys().copied().filter(|rank| !waiting.contains_key(rank)));
    let end = |(&rank, capture): (&u32, &mut Capture)| {
        if has_hung.is_none() && !waiting.is_empty() {
            capture.note(if is_hung { HUNG } else { RUNNING });
        }
        let may_hide = capture.calls.iter().any(|call| call.state == State::Retired);
        capture
            .notes
            .extend((is_hung && may_hide && !waiting.is_empty() && idle.contains(&rank)).then(|| HIDDEN.to_owned()));
        let end = match () {
            () if capture.is_cut_off => End::unknown(CUT_OFF),
            () if waiting.is_empty() => End::of_window(),
            () if !is_hung => End::new(EndState::Running),
            // If all others are in ops, the rank is where their waits end, whatever it does.
            () if capture.hides_p2p && idle.contains(&rank) && idle.len() > 1 => End::unknown(HIDDEN),
            () => End::new(EndState::Stalled),
        };
        (rank, end)
    };
    world.ranks.iter_mut().map(end).collect()
}

fn first_pending(capture: &Capture) -> Option<Call> {
    capture.calls.iter().find(|call| call.state == State::Pending && !call.is_dropped).copied()
}

/// Reads each op's state in the light of its partners'.
fn settle_states(world: &mut World, sequence: &Sequence) {
    let on_host = world.groups[sequence.group].runs_on_host();
    let mut is_in_step = true;
    for (at, meeting) in sequence.meetings().enumerate() {
        let calls = || meeting.iter().map(|&(rank, index)| world.call(rank, index));
        let began = calls().filter_map(|call| call.t_ns).min().map(|time| time.get());
        // A dump that is cut off, or older than the op, does not show that its rank stayed away.
        let absent = sequence.sides.iter().filter(|side| side.calls.len() <= at).map(|side| &world.ranks[&side.rank]);
        let stayed_away =
            absent.clone().any(|it| !it.is_cut_off && it.written_ns.is_none_or(|written| Some(written) > began));
        is_in_step &= world.agree(&meeting);
        let all_came = absent.count() == 0 && is_in_step;
        let is_pending = |call: &Call| call.state == State::Pending;
        let (old, new) = if stayed_away || !is_in_step {
            // gloo retires an op that has failed as it does any other.
            (State::Retired, State::Pending)
        } else if on_host && all_came && meeting.len() > 1 && !calls().all(is_pending) {
            // It does so a moment after the op's caller has gone on.
            (State::Pending, State::Done)
        } else {
            // Such an op may wait for a member that no file shows.
            let is_in_doubt = all_came && calls().any(is_pending);
            let group = &mut world.groups[sequence.group];
            group.is_guessed |= is_in_doubt && group.may_be_larger;
            continue;
        };
        for &(rank, index) in &meeting {
            let call = &mut world.capture(rank).calls[index as usize];
            call.state = if call.state == old { new } else { call.state };
        }
    }
}
