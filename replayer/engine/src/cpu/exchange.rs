//! Moves and reduces the data of one meeting.
//!
//! While a meeting runs, each of its launches is at the head of its queue, so nothing else touches its buffers. The
//! work goes in phases, one after another, and the tasks of a phase write to parts of those buffers that do not
//! overlap. Inputs and outputs never overlap on this backend. That is what makes every slice below sound.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use commtrace_plan::{LaunchId, MeetingId};
use commtrace_schemas::{OpKind, Rank};

use super::{RankState, reduce};
use crate::WrongData;
use crate::data::{Place, Wire};
use crate::script::Item;

/// Less data than this is not worth waking a second thread for.
const PARALLEL_BYTES: u64 = 512 << 10;
/// A reduction goes in blocks of this size, which stay in the cache.
const BLOCK_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Fill,
    Move,
    Check,
}

#[derive(Clone, Copy)]
pub(super) struct Task {
    phase: Phase,
    piece: usize,
}

pub(super) struct Exchange<'a> {
    pub meeting: MeetingId,
    /// By position.
    seats: Vec<Seat<'a>>,
    round: u32,
    pieces: usize,
    pieces_done: AtomicUsize,
}

struct Seat<'a> {
    rank: &'a RankState<'a>,
    launch: LaunchId,
    item: &'a Item,
    place: Place,
}

impl<'a> Exchange<'a> {
    pub fn new(
        ranks: &'a [RankState<'a>],
        meeting: MeetingId,
        ready: &[(Rank, LaunchId)],
        round: u32,
        movers: usize,
    ) -> Self {
        let mut seats = Vec::with_capacity(ready.len());
        for &(rank, launch) in ready {
            let rank = &ranks[rank.index()];
            let items = rank.script.batch(launch).items.iter().zip(rank.memory.pool.places(launch));
            seats.extend(items.filter(|(item, _)| item.meeting == meeting).map(|(item, &place)| Seat {
                rank,
                launch,
                item,
                place,
            }));
        }
        seats.sort_by_key(|seat| seat.item.transfer.position);
        seats.dedup_by_key(|seat| seat.item.transfer.position); // a batch may send to its own rank
        let bytes: u64 = seats.iter().map(|seat| seat.item.out_bytes()).sum();
        Self {
            meeting,
            seats,
            round,
            pieces: if bytes < PARALLEL_BYTES { 1 } else { movers },
            pieces_done: AtomicUsize::new(0),
        }
    }

    /// The tasks of the phase after that of `last`, or of the first one.
    pub fn tasks_after(&self, last: Option<Task>) -> impl Iterator<Item = Task> + use<> {
        let phase = match (last.map(|task| task.phase), self.seats[0].rank.memory.patterns.is_some()) {
            (None, true) => Some(Phase::Fill),
            (None, false) | (Some(Phase::Fill), _) => Some(Phase::Move),
            (Some(Phase::Move), true) => Some(Phase::Check),
            _ => None,
        };
        (0..self.pieces).filter_map(move |piece| Some(Task { phase: phase?, piece }))
    }

    /// Does a task, and says whether it was the last of its phase.
    pub fn run(&self, Task { phase, piece }: Task) -> Result<bool, WrongData> {
        let mut seats = self.seats.iter().skip(piece).step_by(self.pieces);
        match phase {
            // SAFETY: see the top of this file. Each seat is in one piece.
            Phase::Fill => seats.for_each(|seat| unsafe { seat.rank.memory.fill(seat.item, seat.place, self.round) }),
            Phase::Move => self.seats.iter().for_each(|seat| self.receive(seat, piece)),
            Phase::Check => seats.try_for_each(|seat| self.check(seat))?,
        }
        Ok((self.pieces_done.fetch_add(1, Ordering::AcqRel) + 1).is_multiple_of(self.pieces))
    }

    /// Writes one piece of each stretch of a seat's output.
    fn receive(&self, to: &Seat<'_>, piece: usize) {
        let (transfer, me) = (&to.item.transfer, to.item.transfer.position);
        let size = transfer.element_bytes();
        let share = |count: u64| {
            let bound = |piece: usize| (u128::from(count) * piece as u128 / self.pieces as u128) as u64 * size;
            bound(piece)..bound(piece + 1)
        };
        let source = |from: &Seat<'_>| from.place.input + from.item.transfer.in_offset(me) * size;
        if transfer.kind == OpKind::AllReduce && me > 0 {
            // This thread has just reduced the same piece for the first rank.
            copy(&self.seats[0], self.seats[0].place.output, to, to.place.output, share(transfer.out_count));
        } else if transfer.kind.reduces() {
            let bytes = share(transfer.received_from(me));
            for start in bytes.clone().step_by(BLOCK_BYTES as usize) {
                let len = BLOCK_BYTES.min(bytes.end - start);
                // SAFETY: see the top of this file.
                let inputs = self.seats.iter().map(|from| unsafe { from.rank.memory.read(source(from) + start, len) });
                // SAFETY: likewise.
                reduce::reduce(Wire::of(transfer), inputs, unsafe {
                    to.rank.memory.write(to.place.output + start, len)
                });
            }
        } else {
            for (position, from) in self.seats.iter().enumerate() {
                let target = to.place.output + transfer.out_offset(position) * size;
                copy(from, source(from), to, target, share(transfer.received_from(position)));
            }
        }
    }

    fn check(&self, &Seat { rank, launch, item, place }: &Seat<'_>) -> Result<(), WrongData> {
        // SAFETY: see the top of this file. Nothing is written in this phase.
        match unsafe { rank.memory.first_wrong_byte(item, place, self.round) } {
            Some(offset) => Err(WrongData::at(rank.script, launch, self.round, item, offset - place.output)),
            None => Ok(()),
        }
    }
}

fn copy(from: &Seat<'_>, source: u64, to: &Seat<'_>, target: u64, bytes: Range<u64>) {
    let len = bytes.end - bytes.start;
    if len > 0 {
        // SAFETY: see the top of this file.
        unsafe {
            to.rank
                .memory
                .write(target + bytes.start, len)
                .copy_from_slice(from.rank.memory.read(source + bytes.start, len))
        }
    }
}
