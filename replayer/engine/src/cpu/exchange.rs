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
use crate::data::{Place, Wire, in_shares, out_shares};
use crate::script::Item;

/// Less work than this is not worth waking a thread for. A copy counts as at least `COPY_BYTES`.
const SMALL_BYTES: u64 = 128 << 10;
const COPY_BYTES: u64 = 256;
/// Less data than this is not worth waking a second thread for.
const PARALLEL_BYTES: u64 = 512 << 10;
/// Data goes in blocks of this size, which stay in the cache from their first use to their last.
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
    /// Whether it takes less time than handing it to another thread would.
    pub is_small: bool,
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
        let (ranks, first) = (seats.len() as u64, &seats[0]);
        let all_pairs =
            matches!(first.item.transfer.kind, OpKind::AllGather | OpKind::ReduceScatter | OpKind::AllToAll);
        let bytes = seats.iter().map(|Seat { item: Item { transfer, .. }, .. }| {
            transfer.in_count.max(transfer.out_count) * transfer.element_bytes()
        });
        let work = bytes.fold(ranks * COPY_BYTES * if all_pairs { ranks } else { 1 }, u64::saturating_add);
        let is_small = work < SMALL_BYTES && first.rank.memory.patterns.is_none();
        let pieces = if work < PARALLEL_BYTES { 1 } else { movers };
        Self { meeting, seats, round, is_small, pieces, pieces_done: AtomicUsize::new(0) }
    }

    /// Does all of a small exchange.
    pub fn run_whole(&self) {
        self.move_piece(0);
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
            Phase::Move => self.move_piece(piece),
            Phase::Check => seats.try_for_each(|seat| self.check(seat))?,
        }
        Ok((self.pieces_done.fetch_add(1, Ordering::AcqRel) + 1).is_multiple_of(self.pieces))
    }

    fn move_piece(&self, piece: usize) {
        let first = &self.seats[0].item.transfer;
        let (root, size) = (&self.seats[first.root], first.element_bytes());
        let cut = |count: u64| {
            let bound = |piece: usize| (u128::from(count) * piece as u128 / self.pieces as u128) as u64 * size;
            bound(piece)..bound(piece + 1)
        };
        match first.kind {
            OpKind::Barrier => {}
            OpKind::AllReduce => self.reduce(0, cut(first.in_count), &self.seats),
            OpKind::Reduce => self.reduce(0, cut(first.in_count), std::slice::from_ref(root)),
            OpKind::ReduceScatter => {
                for (to, (start, count)) in self.seats.chunks(1).zip(in_shares(first)) {
                    self.reduce(start * size, cut(count), to);
                }
            }
            OpKind::Broadcast => spread(root, root.place.input, &self.seats, 0, cut(first.in_count)),
            OpKind::Send | OpKind::Recv => spread(root, root.place.input, &self.seats[1..], 0, cut(first.in_count)),
            OpKind::AllGather | OpKind::Gather => {
                let to = if first.kind == OpKind::Gather { std::slice::from_ref(root) } else { &self.seats };
                for (from, (start, count)) in self.seats.iter().zip(out_shares(&root.item.transfer)) {
                    spread(from, from.place.input, to, start * size, cut(count));
                }
            }
            OpKind::Scatter => {
                for (to, (start, count)) in self.seats.iter().zip(in_shares(&root.item.transfer)) {
                    copy(root, root.place.input + start * size, to, to.place.output, cut(count));
                }
            }
            _ => self.all_to_all(piece, size),
        }
    }

    /// Each piece is some of the receivers, of every sender's parts.
    fn all_to_all(&self, piece: usize, size: u64) {
        let receivers = self.seats.len() * piece / self.pieces..self.seats.len() * (piece + 1) / self.pieces;
        let mut targets: Vec<_> = self.seats[receivers.clone()].iter().map(|to| (to, to.place.output)).collect();
        for from in &self.seats {
            let shares = in_shares(&from.item.transfer).skip(receivers.start);
            for ((to, target), (start, count)) in targets.iter_mut().zip(shares) {
                copy(from, from.place.input + start * size, to, *target, 0..count * size);
                *target += count * size;
            }
        }
    }

    /// Reduces these bytes of what lies at `source` in every input, into the outputs of `to`.
    fn reduce(&self, source: u64, bytes: Range<u64>, to: &[Seat<'_>]) {
        let (first, wire) = (&to[0], Wire::of(&to[0].item.transfer));
        for block in blocks(bytes) {
            let (start, len) = (block.start, block.end - block.start);
            // SAFETY: see the top of this file.
            let read = |from: &'_ Seat<'a>| unsafe { from.rank.memory.read(from.place.input + source + start, len) };
            // SAFETY: likewise.
            let output = unsafe { first.rank.memory.write(first.place.output + start, len) };
            reduce::reduce(wire, self.seats.iter().map(read), output);
            spread(first, first.place.output, &to[1..], 0, block);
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

fn blocks(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    bytes.clone().step_by(BLOCK_BYTES as usize).map(move |start| start..bytes.end.min(start + BLOCK_BYTES))
}

/// Copies the same bytes to `target` in each output of `to`.
fn spread(from: &Seat<'_>, source: u64, to: &[Seat<'_>], target: u64, bytes: Range<u64>) {
    for block in blocks(bytes) {
        to.iter().for_each(|to| copy(from, source, to, to.place.output + target, block.clone()));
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
