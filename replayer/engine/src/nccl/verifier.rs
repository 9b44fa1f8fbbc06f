//! Fills inputs and checks outputs on the device, in each op's own stream, so that `--verify` adds no sync.

use std::ffi::CStr;

use commtrace_plan::LaunchId;

use super::cuda::{Buffer, Context, Kernel, Result, Stream, ptx};
use crate::WrongData;
use crate::data::{PERIOD, Patterns, Pool, Span};
use crate::script::Script;

const PTX: &CStr = ptx(concat!(include_str!("verify.ptx"), "\0"));

/// The verdict while no element has been wrong.
const CLEAN: u64 = u64::MAX;

pub(super) struct Verifier<'a> {
    script: &'a Script,
    patterns: Patterns,
    tables: Buffer,
    /// The first wrong byte, as an offset into all the rank's outputs laid end to end in the order of launch.
    verdict: Buffer,
    /// For each launch, where its outputs begin in that order.
    starts: Vec<u64>,
    fill: Kernel,
    check: Kernel,
}

impl<'a> Verifier<'a> {
    pub fn new(context: &Context, script: &'a Script, seed: u64, stream: Stream) -> Result<Self> {
        let (patterns, [fill, check]) = (Patterns::new(seed, script), context.load(PTX, [c"fill", c"check"])?);
        let sizes = script.launches.iter().map(|batch| batch.items.iter().map(|item| item.out_bytes()).sum::<u64>());
        let starts = sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
        let (tables, verdict) = (Buffer::with(&patterns.bytes, stream)?, Buffer::with(&CLEAN.to_le_bytes(), stream)?);
        Ok(Self { script, patterns, tables, verdict, starts, fill, check })
    }

    /// `base` is the address of `pool`.
    pub fn fill(&self, launch: LaunchId, round: u32, pool: &Pool, base: u64, stream: Stream) -> Result<()> {
        let mut result = Ok(());
        for (item, &place) in self.script.batch(launch).items.iter().zip(pool.places(launch)) {
            self.patterns.fills(item, place, round, |span| {
                // SAFETY: these are the kernel's arguments, and a span lies within the op's buffers.
                result =
                    result.clone().and(unsafe { self.fill.launch(span.count, self.arguments(span, base), stream) });
            });
        }
        result
    }

    pub fn check(&self, launch: LaunchId, round: u32, pool: &Pool, base: u64, stream: Stream) -> Result<()> {
        let (mut result, mut start) = (Ok(()), self.starts[launch.index()]);
        for (item, &place) in self.script.batch(launch).items.iter().zip(pool.places(launch)) {
            self.patterns.checks(item, place, round, |span| {
                let [address, count, size, table, phase, period] = self.arguments(span, base);
                let label = start + span.offset - place.output;
                let arguments =
                    [address, count, size, table, phase, period, span.tolerance, self.verdict.address, label];
                // SAFETY: these are the kernel's arguments, and a span lies within the op's buffers.
                result = result.clone().and(unsafe { self.check.launch(count, arguments, stream) });
            });
            start += item.out_bytes();
        }
        result
    }

    /// The first wrong element among the checks that have run.
    pub fn verdict(&self, round: u32, stream: Stream) -> Result<Option<WrongData>> {
        let verdict = u64::from_le_bytes(self.verdict.read(stream)?);
        if verdict == CLEAN {
            return Ok(None);
        }
        let launch = LaunchId::new(self.starts.partition_point(|&start| start <= verdict) - 1);
        let mut offset = verdict - self.starts[launch.index()];
        for item in &self.script.batch(launch).items {
            match offset.checked_sub(item.out_bytes()) {
                Some(rest) => offset = rest,
                None => return Ok(Some(WrongData::at(self.script, launch, round, item, offset))),
            }
        }
        Err("the device's verdict on the data was overwritten".to_owned())
    }

    fn arguments(&self, span: Span, base: u64) -> [u64; 6] {
        [base + span.offset, span.count, span.size, self.tables.address + span.table, span.phase, PERIOD]
    }
}
