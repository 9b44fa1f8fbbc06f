//! Moves and reduces the data of one matched op.
//!
//! While a matched op runs, each of its launches is at the head of its queue, so nothing else touches its buffers. The
//! work goes in phases, one after another, and the tasks of a phase write to parts of those buffers that do not
//! overlap. Inputs and outputs never overlap on this backend. That is what makes every slice below sound.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::cast_slice_mut;
use commtrace_model::{LaunchId, MatchedOpId};
use commtrace_schemas::{OpKind, Rank};

use super::blocks::{BLOCK_BYTES, Parts, blocks};
use super::{RankState, reduce};
use crate::WrongData;
use crate::data::{Place, Wire, in_shares, out_shares};
use crate::script::Item;

/// Less work than this is not worth waking a thread for. A copy counts as at least `COPY_BYTES`.
const SMALL_BYTES: u64 = 128 << 10;
const COPY_BYTES: u64 = 256;
/// Less data than this is not worth waking a second thread for.
const PARALLEL_BYTES: u64 = 512 << 10;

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
    pub matched: MatchedOpId,
    /// By position.
    participants: Vec<Participant<'a>>,
    round: u32,
    /// Whether it takes less time than handing it to another thread would.
    pub is_small: bool,
    pieces: usize,
    pieces_done: AtomicUsize,
}

struct Participant<'a> {
    rank: &'a RankState<'a>,
    launch: LaunchId,
    /// Its place in that launch.
    index: usize,
    item: Cow<'a, Item>,
    place: Place,
}

impl<'a> Exchange<'a> {
    pub fn new(
        ranks: &'a [RankState<'a>],
        matched: MatchedOpId,
        ready: &[(Rank, LaunchId)],
        round: u32,
        movers: usize,
    ) -> Self {
        let mut participants = Vec::with_capacity(ready.len());
        for &(rank, launch) in ready {
            let rank = &ranks[rank.index()];
            let items = rank.script.batch(launch).items.iter().zip(rank.memory.pool.places(launch));
            for (index, (item, &place)) in items.enumerate().filter(|(_, (item, _))| item.matched == matched) {
                let checks = item.split_bounds.and(rank.memory.checks.as_ref());
                let varied = checks.and_then(|checks| checks.read().inputs.varied.get(&(launch, index)).cloned());
                participants.push(Participant {
                    rank,
                    launch,
                    index,
                    item: varied.map_or(Cow::Borrowed(item), Cow::Owned),
                    place,
                });
            }
        }
        participants.sort_by_key(|participant| participant.item.transfer.position);
        participants.dedup_by_key(|participant| participant.item.transfer.position); // a batch may send to its own rank
        let (ranks, first) = (participants.len() as u64, &participants[0]);
        let copies = if first.item.transfer.kind == OpKind::AllToAll { ranks * ranks } else { ranks };
        let work = participants
            .iter()
            .map(|participant| participant.item.bytes())
            .fold(copies * COPY_BYTES, u64::saturating_add);
        let is_small = work < SMALL_BYTES;
        let pieces = if work < PARALLEL_BYTES { 1 } else { movers };
        Self { matched, participants, round, is_small, pieces, pieces_done: AtomicUsize::new(0) }
    }

    /// Does all of a small exchange.
    pub fn run_whole(&self) -> Result<(), WrongData> {
        let mut tasks =
            std::iter::successors(self.tasks_after(None).next(), |&last| self.tasks_after(Some(last)).next());
        tasks.try_for_each(|task| self.run(task).map(drop))
    }

    /// The tasks of the phase after that of `last`, or of the first one.
    pub fn tasks_after(&self, last: Option<Task>) -> impl Iterator<Item = Task> + use<> {
        let phase = match (last.map(|task| task.phase), self.participants[0].rank.memory.checks.is_some()) {
            (None, true) => Some(Phase::Fill),
            (None, false) | (Some(Phase::Fill), _) => Some(Phase::Move),
            (Some(Phase::Move), true) => Some(Phase::Check),
            _ => None,
        };
        (0..self.pieces).filter_map(move |piece| Some(Task { phase: phase?, piece }))
    }

    /// Does a task, and says whether it was the last of its phase.
    pub fn run(&self, Task { phase, piece }: Task) -> Result<bool, WrongData> {
        let mut participants = self.participants.iter().skip(piece).step_by(self.pieces);
        match phase {
            // SAFETY: see the top of this file. Each participant is in one piece.
            Phase::Fill => participants.for_each(|participant| unsafe {
                participant.rank.memory.fill(&participant.item, participant.place, self.round)
            }),
            Phase::Move => self.move_piece(piece),
            Phase::Check => participants.try_for_each(|participant| self.check(participant))?,
        }
        Ok((self.pieces_done.fetch_add(1, Ordering::AcqRel) + 1).is_multiple_of(self.pieces))
    }

    fn move_piece(&self, piece: usize) {
        let first = &self.participants[0].item.transfer;
        let (root, size) = (&self.participants[first.root], first.element_bytes());
        let cut = |count: u64| {
            let bound = |piece: usize| (u128::from(count) * piece as u128 / self.pieces as u128) as u64 * size;
            bound(piece)..bound(piece + 1)
        };
        match first.kind {
            OpKind::Barrier => {}
            OpKind::AllReduce => self.reduce(cut(first.in_count), &self.participants),
            OpKind::Reduce => self.reduce(cut(first.in_count), std::slice::from_ref(root)),
            OpKind::ReduceScatter => self.reduce_scatter(cut(first.in_count), &Parts::new(in_shares(first), size)),
            OpKind::Broadcast => spread(root, root.place.input, &self.participants, cut(first.in_count)),
            OpKind::Send | OpKind::Recv => spread(root, root.place.input, &self.participants[1..], cut(first.in_count)),
            OpKind::AllGather | OpKind::Gather => {
                let to = if first.kind == OpKind::Gather { std::slice::from_ref(root) } else { &self.participants };
                let whole = &root.item.transfer;
                self.gather(cut(whole.out_count), &Parts::new(out_shares(whole), size), to);
            }
            OpKind::Scatter => {
                for (to, (start, count)) in self.participants.iter().zip(in_shares(&root.item.transfer)) {
                    copy(root, root.place.input + start * size, to, to.place.output, cut(count));
                }
            }
            _ => self.all_to_all(piece, size),
        }
    }

    /// Each piece is some of the receivers, of every sender's parts.
    fn all_to_all(&self, piece: usize, size: u64) {
        let receivers =
            self.participants.len() * piece / self.pieces..self.participants.len() * (piece + 1) / self.pieces;
        let mut targets: Vec<_> = self.participants[receivers.clone()].iter().map(|to| (to, to.place.output)).collect();
        for from in &self.participants {
            let shares = in_shares(&from.item.transfer).skip(receivers.start);
            for ((to, target), (start, count)) in targets.iter_mut().zip(shares) {
                copy(from, from.place.input + start * size, to, *target, 0..count * size);
                *target += count * size;
            }
        }
    }

    /// Puts these bytes of the whole together in the first output of `to`, from where the others get them at one go.
    fn gather(&self, bytes: Range<u64>, parts: &Parts, to: &[Participant<'_>]) {
        let first = &to[0];
        for block in blocks(bytes) {
            for (position, start, bytes) in parts.within(&block) {
                let from = &self.participants[position];
                copy(from, from.place.input, first, first.place.output + start, bytes);
            }
            spread(first, first.place.output, &to[1..], block);
        }
    }

    /// Reduces these bytes of the inputs into the outputs of `to`.
    fn reduce(&self, bytes: Range<u64>, to: &[Participant<'_>]) {
        let first = &to[0];
        for block in blocks(bytes) {
            // SAFETY: see the top of this file.
            self.reduce_block(block.start, unsafe {
                first.rank.memory.write(first.place.output + block.start, block.end - block.start)
            });
            spread(first, first.place.output, &to[1..], block);
        }
    }

    /// A block is reduced at one go, however many ranks have a part in it.
    fn reduce_scatter(&self, bytes: Range<u64>, parts: &Parts) {
        let mut aligned = vec![0u64; BLOCK_BYTES.min(bytes.end - bytes.start).div_ceil(8) as usize];
        for block in blocks(bytes) {
            let sums = &mut cast_slice_mut(&mut aligned)[..(block.end - block.start) as usize];
            self.reduce_block(block.start, sums);
            for (position, start, bytes) in parts.within(&block) {
                let (to, len) = (&self.participants[position], bytes.end - bytes.start);
                let sums = &sums[(start + bytes.start - block.start) as usize..][..len as usize];
                // SAFETY: see the top of this file.
                unsafe { to.rank.memory.write(to.place.output + bytes.start, len) }.copy_from_slice(sums);
            }
        }
    }

    fn reduce_block(&self, start: u64, output: &mut [u8]) {
        let len = output.len() as u64;
        // SAFETY: see the top of this file.
        let inputs =
            self.participants.iter().map(|from| unsafe { from.rank.memory.read(from.place.input + start, len) });
        reduce::reduce(Wire::of(&self.participants[0].item.transfer), inputs, output);
    }

    fn check(&self, &Participant { rank, launch, index, ref item, place }: &Participant<'_>) -> Result<(), WrongData> {
        // SAFETY: see the top of this file. In this phase a participant's output is touched here alone.
        let found = unsafe {
            (index == 0).then(|| rank.memory.damage(launch));
            rank.memory.first_wrong_byte(item, place, self.round)
        };
        let Some(offset) = found else { return Ok(()) };
        let wrong = WrongData::at(rank.script, launch, self.round, item, offset - place.output);
        let Some(mut first) = rank.wrong.as_ref().map(|first| first.lock()) else { return Err(wrong) };
        if first.as_ref().is_none_or(|&(earliest, _)| launch < earliest) {
            *first = Some((launch, wrong));
        }
        Ok(())
    }
}

/// Copies the same bytes to each output of `to`.
fn spread(from: &Participant<'_>, source: u64, to: &[Participant<'_>], bytes: Range<u64>) {
    // One long copy goes past the cache, which gains more than a second reading of the source costs.
    if to.len() <= 2 {
        return to.iter().for_each(|to| copy(from, source, to, to.place.output, bytes.clone()));
    }
    for block in blocks(bytes) {
        to.iter().for_each(|to| copy(from, source, to, to.place.output, block.clone()));
    }
}

fn copy(from: &Participant<'_>, source: u64, to: &Participant<'_>, target: u64, bytes: Range<u64>) {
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
