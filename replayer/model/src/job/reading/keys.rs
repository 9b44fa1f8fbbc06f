//! Finds the latest call that issued a key, and the waits for it that have no `waited` record yet.

use std::collections::VecDeque;

use commtrace_schemas::{OpKey, PgId};
use rustc_hash::FxHashMap;

/// One of a group's two counters, as a place in [`Keys`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Counter(u32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub counter: Counter,
    pub seq: u64,
}

const NONE: u32 = u32::MAX;

/// Rows of calls.
#[derive(Clone, Copy)]
struct Slot {
    issue: u32,
    first_wait: u32,
}

const EMPTY: Slot = Slot { issue: NONE, first_wait: NONE };

/// Keys count up, so a vector holds most of them, and stays in the processor's cache where a large map would not.
#[derive(Default)]
pub(super) struct Keys {
    counters: FxHashMap<(PgId, bool), Counter>,
    /// By counter, the first number that it had, and the slots from that number on.
    in_turn: Vec<(u64, Vec<Slot>)>,
    out_of_turn: FxHashMap<Key, Slot>,
    later_waits: FxHashMap<Key, VecDeque<u32>>,
}

impl Keys {
    pub fn counter(&mut self, key: OpKey) -> Counter {
        *self.counters.entry((key.pg_id, key.is_p2p)).or_insert_with(|| {
            self.in_turn.push((0, Vec::new()));
            Counter(self.in_turn.len() as u32 - 1)
        })
    }

    pub fn key(&mut self, key: OpKey) -> Key {
        Key { counter: self.counter(key), seq: key.seq }
    }

    #[inline(always)]
    pub fn add_issue(&mut self, key: Key, row: u32) {
        let (first, slots) = &mut self.in_turn[key.counter.0 as usize];
        if slots.is_empty() {
            *first = key.seq;
        }
        if key.seq.wrapping_sub(*first) == slots.len() as u64 {
            slots.push(Slot { issue: row, ..EMPTY });
        } else {
            self.slot(key).issue = row;
        }
    }

    #[inline(always)]
    pub fn issue(&self, key: Key) -> Option<u32> {
        let (first, slots) = &self.in_turn[key.counter.0 as usize];
        let slot = slots.get(key.seq.wrapping_sub(*first) as usize).or_else(|| look_up(&self.out_of_turn, key))?;
        Some(slot.issue).filter(|&row| row != NONE)
    }

    #[inline(always)]
    pub fn add_wait(&mut self, key: Key, row: u32) {
        match &mut self.slot(key).first_wait {
            first @ &mut NONE => *first = row,
            _ => self.add_later_wait(key, row),
        }
    }

    /// Takes out the earliest.
    #[inline(always)]
    pub fn take_wait(&mut self, key: Key) -> Option<u32> {
        let next = if self.later_waits.is_empty() { None } else { self.take_later_wait(key) };
        Some(std::mem::replace(&mut self.slot(key).first_wait, next.unwrap_or(NONE))).filter(|&row| row != NONE)
    }

    #[cold]
    fn add_later_wait(&mut self, key: Key, row: u32) {
        self.later_waits.entry(key).or_default().push_back(row);
    }

    #[cold]
    fn take_later_wait(&mut self, key: Key) -> Option<u32> {
        let waits = self.later_waits.get_mut(&key)?;
        let next = waits.pop_front();
        if waits.is_empty() {
            self.later_waits.remove(&key);
        }
        next
    }

    #[inline(always)]
    fn slot(&mut self, key: Key) -> &mut Slot {
        let (first, slots) = &mut self.in_turn[key.counter.0 as usize];
        slots
            .get_mut(key.seq.wrapping_sub(*first) as usize)
            .unwrap_or_else(|| look_up_or_add(&mut self.out_of_turn, key))
    }
}

#[cold]
fn look_up(slots: &FxHashMap<Key, Slot>, key: Key) -> Option<&Slot> {
    slots.get(&key)
}

#[cold]
fn look_up_or_add(slots: &mut FxHashMap<Key, Slot>, key: Key) -> &mut Slot {
    slots.entry(key).or_insert(EMPTY)
}
