//! One rank's pool in host memory, and the filling and checking of it.

use std::{io, slice};

use commtrace_model::LaunchId;
use memmap2::{Advice, MmapOptions, MmapRaw};
use parking_lot::RwLock;
use sysinfo::System;

use crate::data::{Checks, PERIOD, Patterns, Place, Pool, Span};
use crate::script::Item;

const PAGE_BYTES: usize = 4096;

pub(super) struct Memory<'a> {
    pub pool: Pool,
    /// Set if outputs are to be checked.
    pub checks: Option<RwLock<Checks<'a>>>,
    mapping: MmapRaw,
}

impl<'a> Memory<'a> {
    pub fn new(pool: Pool, checks: Option<Checks<'a>>) -> io::Result<Self> {
        let mut mapping = MmapOptions::new().len(pool.bytes as usize).map_anon()?;
        // Where the kernel has no huge pages, small ones do. Each is touched now, so that no op waits for it.
        let _ = mapping.advise(Advice::HugePage);
        mapping.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = std::hint::black_box(0));
        let mapping = mapping.into();
        Ok(Self { pool, checks: checks.map(RwLock::new), mapping })
    }

    /// # Safety
    /// Nothing may write to the range while the slice lives.
    pub unsafe fn read(&self, offset: u64, len: u64) -> &[u8] {
        // SAFETY: `start` checks the range, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.start(offset, len), len as usize) }
    }

    /// # Safety
    /// Nothing else may touch the range while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "threads share the pool, each writing to its own part")]
    pub unsafe fn write(&self, offset: u64, len: u64) -> &mut [u8] {
        // SAFETY: `start` checks the range, and the caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.start(offset, len), len as usize) }
    }

    /// # Safety
    /// Nothing else may touch the op's buffers meanwhile.
    pub unsafe fn fill(&self, item: &Item, place: Place, round: u32) {
        let Some(checks) = self.checks.as_ref().map(RwLock::read) else { return };
        // SAFETY: a span lies within the op's buffers.
        checks.fills(item, place, round, |span| unsafe { self.fill_span(&checks.patterns, span) });
    }

    /// Does what a test does to the first output of a launch, if anything.
    ///
    /// # Safety
    /// Nothing else may touch that output meanwhile.
    pub unsafe fn damage(&self, launch: LaunchId) {
        let Some(checks) = self.checks.as_ref().map(RwLock::read) else { return };
        // SAFETY: the span lies within that output.
        checks.damage(launch, &self.pool).inspect(|&span| unsafe { self.fill_span(&checks.patterns, span) });
    }

    /// # Safety
    /// Nothing else may touch the span meanwhile.
    unsafe fn fill_span(&self, patterns: &Patterns, span: Span) {
        for (offset, expected) in runs(patterns, span) {
            // SAFETY: the caller vouches for the span.
            unsafe { self.write(offset, expected.len() as u64) }.copy_from_slice(expected);
        }
    }

    /// Where in the pool the first wrong element of an op's output is.
    ///
    /// # Safety
    /// Nothing may write to the op's buffers meanwhile.
    pub unsafe fn first_wrong_byte(&self, item: &Item, place: Place, round: u32) -> Option<u64> {
        let (checks, mut first) = (self.checks.as_ref()?.read(), None);
        checks.checks(item, place, round, |span| {
            // SAFETY: a span lies within the op's buffers.
            let found = |offset, len: usize| unsafe { self.read(offset, len as u64) };
            let wrong = |(offset, expected): (u64, &[u8])| {
                Some(offset + first_wrong(found(offset, expected.len()), expected, span)?)
            };
            first = first.or_else(|| runs(&checks.patterns, span).find_map(wrong));
        });
        first
    }

    fn start(&self, offset: u64, len: u64) -> *mut u8 {
        assert!(
            offset.checked_add(len).is_some_and(|end| end <= self.mapping.len() as u64),
            "a buffer is outside the pool"
        );
        self.mapping.as_mut_ptr().wrapping_add(offset as usize)
    }
}

/// A span as stretches of its table: where each goes in the pool, and its bytes.
fn runs(patterns: &Patterns, span: Span) -> impl Iterator<Item = (u64, &[u8])> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (offset, index) = (span.offset + done * span.size, (span.phase + done) % PERIOD);
        let count = (PERIOD - index).min(span.count - done);
        done += count;
        let table = &patterns.bytes[(span.table + index * span.size) as usize..];
        (count > 0).then(|| (offset, &table[..(count * span.size) as usize]))
    })
}

/// The offset of the first element that is further from the expected one than the span allows.
fn first_wrong(found: &[u8], expected: &[u8], span: Span) -> Option<u64> {
    if found == expected {
        return None;
    }
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0u64, |number, &byte| number << 8 | u64::from(byte));
    let mut pairs = found.chunks(span.size as usize).zip(expected.chunks(span.size as usize));
    Some(pairs.position(|(a, b)| number(a).abs_diff(number(b)) > span.tolerance)? as u64 * span.size)
}

/// How much more this process can take: what the machine has free, within what its container has left. The page
/// cache does not count as in use, since the kernel gives it up.
pub(super) fn free_bytes() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    if system.total_memory() == 0 {
        return u64::MAX;
    }
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    in_container.min(system.available_memory())
}

#[cfg(test)]
mod tests {
    use commtrace_model::{Job, Options, Plan};
    use commtrace_schemas::{Dtype, Entry, Group, Op, OpKind, Rank, Run};

    use super::*;
    use crate::script::Scripts;
    use crate::soak::RoundInputs;

    /// On one rank, every op's right output is its input.
    #[test]
    fn an_unwritten_stale_or_damaged_output_is_found() {
        for kind in [OpKind::AllReduce, OpKind::AllToAll] {
            let op = Op { kind, dtype: Dtype::Float32, in_count: Some(9000), out_count: Some(9000), ..Op::default() };
            let group = Group { ranks: vec![Rank(0)], ..Group::default() };
            let job = Job::new(Run::default(), vec![group], std::iter::once(vec![Entry::untimed(op)]));
            let (plan, options) = (Plan::new(&job, &Options::default()), Options::default());
            let script = Scripts::new(&job, &plan, &options, "cpu", false).all().remove(0);
            let memory =
                Memory::new(Pool::new(&script, false), Some(Checks::new(&script, RoundInputs::fixed(7)))).unwrap();
            let (item, place) = (&script.launches[0].items[0], memory.pool.places(LaunchId(0))[0]);
            // SAFETY: there is one thread, and the input and output do not overlap.
            unsafe {
                let wrong = |round| memory.first_wrong_byte(item, place, round).map(|offset| offset - place.output);
                memory.fill(item, place, 0);
                assert_eq!(wrong(0), Some(0));
                memory.write(place.output, 36_000).copy_from_slice(memory.read(place.input, 36_000));
                assert_eq!((wrong(0), wrong(1)), (None, Some(0)));
                memory.write(place.output + 35_001, 1)[0] ^= 1;
                assert_eq!(wrong(0), Some(35_000));

                // In a soak, the data follows from the round's seed, whatever came before.
                let inputs = |seed| {
                    let mut checks = memory.checks.as_ref().unwrap().write();
                    *checks = checks.next(RoundInputs { round_seed: Some(seed), ..RoundInputs::fixed(7) });
                };
                inputs(1);
                memory.fill(item, place, 0);
                memory.write(place.output, 36_000).copy_from_slice(memory.read(place.input, 36_000));
                inputs(2);
                assert_eq!(wrong(0), Some(0));
                inputs(1);
                assert_eq!(wrong(5), None);
            }
        }
    }
}
