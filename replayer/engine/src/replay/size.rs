//! How many ranks a replay has, and how large its messages are.

use commtrace_analysis::findings::{CheckOptions, Finding, check};
use commtrace_analysis::{count, fold_ranks};
use commtrace_model::Job;
use commtrace_schemas::text::plain;
use commtrace_schemas::{EndState, Rank, Trace};
use commtrace_transform::rescale::{self, DataParallel, Keep, Resize};

use super::Log;
use crate::Error;

/// Each field is the flag of its name. What is left out is as the trace suggests.
#[derive(Clone, Default)]
pub struct Size {
    pub ranks: Option<u32>,
    pub data_parallel: Option<DataParallel>,
    pub keep_shape: Vec<String>,
    pub keep_size: Option<Keep>,
    pub missing_ranks: Option<MissingRanks>,
    pub scale_sizes: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum MissingRanks {
    /// Fill them in by symmetry
    Copy,
    /// Leave them missing
    Absent,
}

impl Size {
    /// The job to replay, and what was assumed in making it. `read` is [`Job::of`], with whatever shows its progress.
    pub fn apply(
        &self,
        trace: Trace,
        read: impl FnOnce(&Trace) -> Job,
        log: &dyn Log,
    ) -> Result<(Job, Vec<String>), Error> {
        let mut assumptions = Vec::new();
        let trace = self.complete(trace, &mut assumptions, log)?;
        let mut job = read(&self.resize(trace, &mut assumptions)?);
        let factor = self.scale_sizes.filter(|&factor| factor != 1.0);
        assumptions.extend(factor.map(|factor| rescale::scale_sizes(&mut job, factor)));
        Ok((job, assumptions))
    }

    /// Whether ops get other sizes or other ranks than they had.
    pub fn changes_ops(&self, trace: &Trace) -> bool {
        self.ranks.is_some_and(|ranks| ranks != trace.run.world_size) || self.scale_sizes.is_some_and(|it| it != 1.0)
    }

    fn complete(&self, trace: Trace, assumptions: &mut Vec<String>, log: &dyn Log) -> Result<Trace, Error> {
        if self.missing_ranks == Some(MissingRanks::Absent) {
            return Ok(trace);
        }
        let missing = rescale::missing_ranks(&trace, self.ranks.is_some() || self.missing_ranks.is_some());
        if missing.is_empty() || missing.len() == trace.run.world_size as usize {
            return Ok(trace);
        }
        let lack = format!(
            "the trace holds nothing of rank{} {}",
            if missing.len() > 1 { "s" } else { "" },
            fold_ranks(&missing)
        );
        let job = Job::of(&trace);
        let ended_well =
            |rank: Rank| missing.binary_search(&rank).is_ok() || job.rank(rank).end.state == EndState::Finished;
        let has_finished = trace.ranks().all(ended_well);
        let is_faulty = !has_finished && fault(&job).is_some();
        drop(job);
        let doubt = format!("{lack}, and the job hung or died, so the cause may lie there");
        if is_faulty && self.missing_ranks.is_none() {
            log.warn(&format!("{doubt}. Nothing is filled in; pass --missing-ranks copy to do so all the same"));
            return Ok(trace);
        }
        let symmetric = "the job is taken to be symmetric; else pass --missing-ranks absent";
        assumptions.push(match (is_faulty, has_finished) {
            (true, _) => {
                format!("{doubt}; with copies of other ranks in their place, this replay says nothing of that")
            }
            (_, true) => format!("{lack}, so {symmetric}"),
            (_, false) => {
                format!("{lack}; the others are not known to have finished, but show no hang, so {symmetric}")
            }
        });
        let refused = |why: &str| Error::Refused(format!("{lack}, and {}. Add the trace of such a rank", plain(why)));
        let whole = rescale::complete(trace, &missing).map_err(|why| refused(&why))?.noted_in(assumptions);
        // A hang of the copies' making must not pass for the job's.
        let is_new = |found: &Finding| found.culprits.iter().any(|rank| missing.binary_search(rank).is_ok());
        match (!is_faulty).then(|| fault(&Job::of(&whole))).flatten().filter(is_new) {
            Some(found) => Err(refused(&format!("copies of the other ranks do not fit there ({})", found.kind.name()))),
            None => Ok(whole),
        }
    }

    fn resize(&self, trace: Trace, assumptions: &mut Vec<String>) -> Result<Trace, Error> {
        let size = trace.run.world_size;
        let Some(ranks) = self.ranks.filter(|&ranks| ranks != size) else { return Ok(trace) };
        let refusal = format!("cannot rescale from {} to {ranks}", count(size as usize, "rank"));
        let job = Job::of(&trace);
        if let Some(Finding { kind, .. }) = fault(&job) {
            refuse!(
                "{refusal}: the job is at fault ({}), and copying or dropping its culprit would make another fault, or \
                 none. See `commtrace check`, and pass --ranks {size}; --scale-sizes makes that fit a smaller machine",
                kind.name()
            );
        } else if job.run.thinned {
            refuse!("{refusal}: the trace was minimized, so its ranks are not alike; pass --ranks {size}");
        }
        drop(job);
        let keep = self.keep_size;
        let to = Resize { ranks, data_parallel: self.data_parallel.clone(), keep_shape: self.keep_shape.clone(), keep };
        Ok(rescale::resize(trace, &to)
            .map_err(|why| Error::Refused(format!("{refusal}: {}", plain(&why))))?
            .noted_in(assumptions))
    }
}

/// The first error that `check` finds.
fn fault(job: &Job) -> Option<Finding> {
    check(job, &CheckOptions::default()).findings.into_iter().find(Finding::is_error)
}
