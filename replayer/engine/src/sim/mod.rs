//! The `sim` backend: the model in virtual time. It moves no data, and writes a trace like any other.

mod bandwidth;
mod transfers;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_analysis::replay::Simulated;
use commtrace_model::network::Network;
use commtrace_model::sim::{Nodes, Scenario};
use commtrace_model::{Job, Plan, Transfers};
use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Entry, Rank, Trace};
use rayon::prelude::*;
use transfers::Estimates;
pub use transfers::add_trace;

use crate::journal::VirtualJournal;
use crate::script::Scripts;
use crate::{Ending, Error, RunConfig, Snapshot, Watcher};

/// Where transfer times come from. By default they are the trace's own.
#[derive(Clone, Default)]
pub struct SimBackend {
    pub bandwidth_scale: Option<f64>,
    pub network: Option<Arc<Network>>,
    /// Whether that was made from the job's own trace, before it was resized.
    pub is_own_network: bool,
    /// Whether the job's ranks are others than were recorded, so that their hosts mean nothing.
    pub has_new_ranks: bool,
}

impl SimBackend {
    pub(crate) fn run(
        &self,
        job: &Job,
        plan: &Plan,
        scripts: &Scripts<'_>,
        config: RunConfig,
        watcher: &Watcher<'_>,
    ) -> Result<(Snapshot, Simulated), Error> {
        let fill = self
            .network
            .as_ref()
            .filter(|_| self.has_new_ranks || job.ranks.iter().all(|it| it.process.host.is_none()));
        let nodes =
            fill.map_or_else(|| Nodes::of_job(job), |network| Nodes::filled(job.ranks.len(), network.ranks_per_node));
        let Estimates { likely, bounds, shares_links, extrapolations } = Estimates::of(self, job, plan, &nodes)?;
        let scenario =
            |transfers| Scenario { plan, transfers, gaps: None, nodes: shares_links.then_some(&nodes), starts: None };
        let journal = |rank: Rank| {
            let host = if fill.is_some() {
                Some(format!("node{}", nodes.0[rank.index()]))
            } else {
                job.rank(rank).process.host.clone()
            };
            VirtualJournal::new(scripts.script(rank, None), host)
        };
        let mut journals = Vec::from_par_iter(job.ranks.par_iter().map(|history| journal(history.rank)));
        let (first_ns, mut passed_ns, mut ending) = (now_ns(), 0u64, Ending::Completed);
        let (cancelled, rounds) = (watcher.cancelled, config.rounds);
        let run_rounds = || {
            for round in 0..rounds {
                let (start_ns, is_last) = (first_ns.saturating_add(passed_ns), round + 1 == rounds);
                let run = scenario(&likely).run(|t_ns, rank, it| {
                    journals[rank.index()].note(start_ns.saturating_add(t_ns), it, round, is_last)
                });
                passed_ns = passed_ns.saturating_add(run.end_ns);
                if !run.completed || cancelled.load(Relaxed) {
                    return ending = if run.completed { Ending::Cancelled } else { Ending::Hung };
                }
            }
        };
        let end_ns = |transfers: &Transfers| {
            Scenario { transfers, ..scenario(&likely) }.run(|_, _, _| {}).end_ns as f64 * f64::from(rounds)
        };
        let ((), (low_ns, high_ns)) =
            rayon::join(run_rounds, || rayon::join(|| end_ns(&bounds[0]), || end_ns(&bounds[1])));
        let records =
            Vec::from_iter(journals.into_iter().map(|journal| journal.end(first_ns.saturating_add(passed_ns))));
        let ops_completed = records.iter().map(|rank| rank.ops_completed).sum();
        let read = move |rank: Rank, visit: &mut dyn FnMut(Entry)| records[rank.index()].for_each(visit);
        let trace = Trace::streamed(scripts.run().clone(), scripts.groups().collect(), read);
        let simulated = Simulated {
            transfers: if self.network.is_some() && !self.is_own_network { "network" } else { "trace" },
            bandwidth_scale: self.bandwidth_scale.unwrap_or(1.0),
            extrapolated: !extrapolations.is_empty(),
            extrapolations,
            margins_s: [low_ns, high_ns].map(|ns| (ns - passed_ns as f64) / 1e9),
            ..Simulated::default()
        };
        Ok((Snapshot { ending, trace, ops_completed }, simulated))
    }
}
