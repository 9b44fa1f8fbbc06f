//! The options that change how many ranks a replay has, and how large its messages are.

use anyhow::{anyhow, bail};
use commtrace_analysis::findings::{CheckOptions, Finding, check};
use commtrace_analysis::fold_ranks;
use commtrace_plan::Job;
use commtrace_plan::rescale::{self, DataParallel, Keep, Resize};
use commtrace_report::plain;
use commtrace_report::units::count;
use commtrace_schemas::{EndState, MAX_RANKS, Rank, Trace};

use crate::output::warn;

#[derive(clap::Args)]
#[command(next_help_heading = "Size")]
#[group(id = "size")]
pub struct Args {
    /// How many ranks to run. If that is not the trace's number, its data-parallel groups grow or shrink
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    ranks: Option<u32>,
    /// One of the groups that are to grow or shrink, by id or description, or `none` [default: as the trace suggests]
    #[arg(long, value_name = "GROUP", requires = "ranks", value_parser = data_parallel)]
    data_parallel: Option<DataParallel>,
    /// A group that is not to grow or shrink, by id or description
    #[arg(long, value_name = "GROUP", requires = "ranks", value_delimiter = ',')]
    keep_shape: Vec<String>,
    /// What an all_gather, reduce_scatter, all_to_all, gather or scatter keeps then [default: as the trace suggests]
    #[arg(long, value_enum, requires = "ranks", ignore_case = true)]
    keep_size: Option<KeepChoice>,
    /// What to do about ranks of which the trace holds nothing [default: copy, unless the job hung or died]
    #[arg(long, value_enum, ignore_case = true)]
    missing_ranks: Option<MissingChoice>,
    /// Multiply the size of every message: 0.1, 1/16 or 25%
    #[arg(long, value_name = "FACTOR", value_parser = factor)]
    scale_sizes: Option<f64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum KeepChoice {
    /// The sum of the ranks' parts, as for a sharded tensor
    Total,
    /// Each rank's part
    Share,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum MissingChoice {
    /// Fill them in by symmetry
    Copy,
    /// Leave them missing
    Absent,
}

fn data_parallel(text: &str) -> Result<DataParallel, &'static str> {
    match text.trim() {
        "" => Err("needed a group's id or description, such as 1 or mesh_dp, or `none`"),
        none if none.eq_ignore_ascii_case("none") => Ok(DataParallel::None),
        group => Ok(DataParallel::Group(group.to_owned())),
    }
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let (above, below) =
        text.trim().strip_suffix('%').map(|it| (it, "100")).or(text.split_once('/')).unwrap_or((text, "1"));
    let [above, below] = [above, below].map(|it| it.trim().parse::<f64>().ok());
    let factor = above.zip(below).map(|(above, below)| above / below).filter(|&it| it > 0.0 && it <= 1e6);
    factor.ok_or("needed a factor above 0 and up to a million, such as 0.1, 1/16 or 25%")
}

impl Args {
    /// The trace to replay, and what was assumed in making it.
    pub fn apply(&self, trace: Trace) -> anyhow::Result<(Trace, Vec<String>)> {
        let mut assumptions = Vec::new();
        let trace = self.complete(trace, &mut assumptions)?;
        let mut trace = self.resize(trace, &mut assumptions)?;
        if let Some(factor) = self.scale_sizes.filter(|&factor| factor != 1.0) {
            trace = rescale::scale_sizes(trace, factor).noted_in(&mut assumptions);
        }
        Ok((trace, assumptions))
    }

    fn complete(&self, trace: Trace, assumptions: &mut Vec<String>) -> anyhow::Result<Trace> {
        if self.missing_ranks == Some(MissingChoice::Absent) {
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
            warn(format_args!("{doubt}. Nothing is filled in; pass --missing-ranks copy to do so all the same"));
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
        let refused = |why: &str| anyhow!("{lack}, and {}. Add the trace of such a rank", plain(why));
        let whole = rescale::complete(trace, &missing).map_err(|why| refused(&why))?.noted_in(assumptions);
        // A hang of the copies' making must not pass for the job's.
        let is_new = |found: &Finding| found.culprits.iter().any(|rank| missing.binary_search(rank).is_ok());
        match (!is_faulty).then(|| fault(&Job::of(&whole))).flatten().filter(is_new) {
            Some(found) => Err(refused(&format!("copies of the other ranks do not fit there ({})", found.kind.name()))),
            None => Ok(whole),
        }
    }

    fn resize(&self, trace: Trace, assumptions: &mut Vec<String>) -> anyhow::Result<Trace> {
        let size = trace.run.world_size;
        let Some(ranks) = self.ranks.filter(|&ranks| ranks != size) else { return Ok(trace) };
        let refusal = format!("cannot rescale from {} to {ranks}", count(size as usize, "rank"));
        let job = Job::of(&trace);
        if let Some(Finding { kind, .. }) = fault(&job) {
            bail!(
                "{refusal}: the job is at fault ({}), and copying or dropping its culprit would make another fault, or \
                 none. See `commtrace check`, and pass --ranks {size}; --scale-sizes makes that fit a smaller machine",
                kind.name()
            );
        } else if job.run.thinned {
            bail!("{refusal}: the trace was minimized, so its ranks are not alike; pass --ranks {size}");
        }
        drop(job);
        let keep = self.keep_size.map(|keep| if matches!(keep, KeepChoice::Total) { Keep::Total } else { Keep::Share });
        let to = Resize { ranks, data_parallel: self.data_parallel.clone(), keep_shape: self.keep_shape.clone(), keep };
        Ok(rescale::resize(trace, &to).map_err(|why| anyhow!("{refusal}: {}", plain(&why)))?.noted_in(assumptions))
    }
}

/// The first error that `check` finds.
fn fault(job: &Job) -> Option<Finding> {
    check(job, &CheckOptions::default()).findings.into_iter().find(Finding::is_error)
}
