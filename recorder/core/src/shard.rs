//! One of the process's open shards, and which records go into it.

use std::fs::File;
use std::io;
use std::sync::{Arc, OnceLock};

use commtrace_schemas::shard::{ShardWriter, now_ns};
use commtrace_schemas::{End, Note, Rank, Record, Step};

use crate::Steps;
use crate::copier::Copier;
use crate::log::warn;
use crate::range::Phase;

pub(crate) struct Shard {
    pub writer: ShardWriter,
    pub copier: Option<Arc<Copier>>,
    /// Of a shard that has no copier, so that it can still be read if it is removed.
    pub file: Option<File>,
    /// Set once that has happened: what copies it back, if that could be started.
    pub restorer: OnceLock<Option<Arc<Copier>>>,
    pub phase: Phase,
    pub world_size: u32,
    steps: Steps,
    /// How many marks the latest step has had so far, and how many the one before it had.
    marks: usize,
    last_marks: usize,
}

impl Shard {
    pub fn new(
        mut writer: ShardWriter,
        copier: Option<Arc<Copier>>,
        world_size: u32,
        steps: Steps,
    ) -> io::Result<Self> {
        let phase = steps.phase(0);
        if phase == Phase::Before {
            writer.append(None, &not_reached(steps))?;
        }
        let file = copier.is_none().then(|| File::open(writer.path())).and_then(Result::ok);
        Ok(Self { writer, copier, file, restorer: OnceLock::new(), phase, world_size, steps, marks: 0, last_marks: 0 })
    }

    #[inline]
    pub fn write(&mut self, t_ns: Option<u64>, record: &Record) -> io::Result<()> {
        match (self.phase, record) {
            (_, Record::Step(step)) if self.steps != Steps::default() => self.mark(t_ns, step),
            (Phase::Inside, _) => self.writer.append(t_ns, record),
            (Phase::Before, _) if record.is_lasting() => self.writer.append(t_ns, record),
            (Phase::Before, _) => {
                self.writer.skip(t_ns, record);
                Ok(())
            }
            // The device is behind the host, and these are made only for calls in the range.
            (
                Phase::After,
                Record::Done(_) | Record::Waited(_) | Record::Reached(_) | Record::Data(_) | Record::Parameters(_),
            ) => self.writer.append(t_ns, record),
            (Phase::After, _) => Ok(()),
        }
    }

    /// Takes a step mark, which may begin or end the range. The marks at both of its ends are written.
    fn mark(&mut self, t_ns: Option<u64>, step: &Step) -> io::Result<()> {
        let (before, mut step) = (self.phase, step.clone());
        if before == Phase::After {
            return Ok(());
        }
        // The job's first mark of its own starts the count anew, so the range may turn out not to have begun.
        if let Some(number) = self.writer.tally().steps_after(&step) {
            if step.same_step != Some(true) {
                self.last_marks = std::mem::take(&mut self.marks);
            }
            self.marks += 1;
            // The last step is taken to have as many marks as the one before it.
            let expects_more =
                Some(number) == self.steps.end && self.marks < self.last_marks && before == Phase::Inside;
            self.phase = if expects_more { before } else { self.steps.phase(number) };
            if number > 0 && (number == self.steps.start || (before, self.phase) == (Phase::Inside, Phase::Before)) {
                self.writer.restart(number - 1)?;
                // The step's earlier marks are gone.
                if step.same_step == Some(true) {
                    self.writer.reopen_step(step.source);
                    step.same_step = Some(false);
                }
            }
        }
        let record = Record::from(step);
        match (before, self.phase) {
            (Phase::Before, Phase::Before) => self.writer.skip(t_ns, &record),
            (_, Phase::Before) => {
                self.writer.skip(t_ns, &record);
                self.writer.append(None, &not_reached(self.steps))?;
            }
            (_, Phase::Inside) => self.writer.append(t_ns, &record)?,
            (_, Phase::After) => {
                self.writer.append(t_ns, &record)?;
                self.writer.append(t_ns, &self.steps.end_record("").into())?;
            }
        }
        Ok(())
    }

    /// Writes how the rank ended, which outside the range is not the trace's business.
    pub fn end(&mut self, rank: Rank, end: End) -> io::Result<()> {
        let end = match self.phase {
            Phase::Inside => end,
            Phase::After => self.steps.end_record(""),
            Phase::Before => {
                let why = match self.writer.tally().steps() {
                    0 => "the job marked no step; it needs an optimizer, or to call commtrace.step()".to_owned(),
                    steps => format!("the job ended after {steps} step(s)"),
                };
                let text = format!("no op was recorded: steps {} were asked for, and {why}", self.steps);
                if rank == Rank(0) {
                    warn(&text);
                }
                self.writer.append(None, &Note { text }.into())?;
                return self.writer.append(None, &not_reached(self.steps));
            }
        };
        self.writer.append(Some(now_ns()), &end.into())
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        // Nobody will clear this later, and a supervisor would take it for a hang.
        self.writer.status().set_stuck_since(None);
        self.writer.status().set_quiet_since(None);
        self.copier.as_ref().or(self.restorer.get().and_then(Option::as_ref)).map(|copier| copier.close());
    }
}

/// It stands in the shard until the range begins, in case the rank is killed before.
fn not_reached(steps: Steps) -> Record {
    steps.end_record(", which the job did not reach").into()
}
