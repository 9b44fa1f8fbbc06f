//! Fills inputs and checks outputs on the device, in each op's own stream, so that `--verify` adds no sync.

use commtrace_model::LaunchId;
use parking_lot::RwLock;

use super::cuda::{Buffer, Kernel, Result, Stream};
use crate::WrongData;
use crate::data::{Checks, PERIOD, Pool, Span};
use crate::script::Script;
use crate::soak::RoundInputs;

/// The verdict while no element has been wrong.
const CLEAN: u64 = u64::MAX;

pub(super) struct Verifier<'a> {
    checks: RwLock<Checks<'a>>,
    tables: Buffer,
    /// The label of the first wrong byte.
    verdict: Buffer,
    fill: Kernel,
    check: Kernel,
}

impl<'a> Verifier<'a> {
    pub fn new(script: &'a Script, inputs: RoundInputs, stream: Stream) -> Result<Self> {
        let (checks, [fill, check]) = (Checks::new(script, inputs), Kernel::load_verify()?);
        let tables = Buffer::with(&checks.patterns.bytes, stream)?;
        let verdict = Buffer::with(&CLEAN.to_le_bytes(), stream)?;
        Ok(Self { checks: RwLock::new(checks), tables, verdict, fill, check })
    }

    /// Takes on other data. No kernel that reads the tables may be running or queued.
    pub fn replace(&self, inputs: RoundInputs, stream: Stream) -> Result<()> {
        let checks = self.checks.read().next(inputs);
        self.tables.write(&checks.patterns.bytes, stream)?;
        *self.checks.write() = checks;
        Ok(())
    }

    /// `base` is the address of `pool`.
    pub fn fill(&self, launch: LaunchId, round: u32, pool: &Pool, base: u64, stream: Stream) -> Result<()> {
        self.checks.read().before(launch, round, pool, |span| self.write(span, base, stream))
    }

    pub fn check(&self, launch: LaunchId, round: u32, pool: &Pool, base: u64, stream: Stream) -> Result<()> {
        let checks = self.checks.read();
        checks.damage(launch, pool).map_or(Ok(()), |span| self.write(span, base, stream))?;
        checks.after(launch, round, pool, |span, label| {
            let [address, count, size, table, phase, period] = self.arguments(span, base);
            let arguments = [address, count, size, table, phase, period, span.tolerance, self.verdict.address, label];
            // SAFETY: these are the kernel's arguments, and a span lies within the op's buffers.
            unsafe { self.check.launch(count, arguments, stream.raw()) }
        })
    }

    /// The first wrong element among the checks that have run.
    pub fn verdict(&self, round: u32, stream: Stream) -> Result<Option<WrongData>> {
        let verdict = u64::from_le_bytes(self.verdict.read(stream)?);
        (verdict != CLEAN).then(|| self.checks.read().wrong(verdict, round)).transpose()
    }

    fn write(&self, span: Span, base: u64, stream: Stream) -> Result<()> {
        // SAFETY: these are the kernel's arguments, and a span lies within the op's buffers.
        unsafe { self.fill.launch(span.count, self.arguments(span, base), stream.raw()) }
    }

    fn arguments(&self, span: Span, base: u64) -> [u64; 6] {
        [base + span.offset, span.count, span.size, self.tables.address + span.table, span.phase, PERIOD]
    }
}
