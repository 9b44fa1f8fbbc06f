//! What comes before a run: how the job is cut and planned, on what, and whether it is worth starting.

use std::time::Duration;

use commtrace_analysis::replay::{missing_gaps, skip_reasons, waits};
use commtrace_analysis::{count, idle};
use commtrace_model::{Job, Options, Plan, simulate};
use commtrace_transform::polls::without_polls;

use super::hardware::{Needs, check_custom_op};
use super::{BackendChoice, Log, Request, Trimmed, trim};
use crate::cluster::Cluster;
use crate::{Backend, Error, RunConfig};

/// A replay that is ready to run.
pub struct Prepared<'a> {
    pub(super) request: &'a Request,
    pub(super) job: Job,
    pub(super) assumptions: Vec<String>,
    pub(super) options: Options,
    pub(super) plan: Plan,
    /// How many processes a launcher started, or 1.
    pub(super) nodes: usize,
    pub(super) fell_back_to_cpu: bool,
    pub backend: Backend<'a>,
    pub config: RunConfig,
}

impl<'a> Prepared<'a> {
    /// `job` and `assumptions` are those of [`super::Size::apply`].
    pub fn new(
        request: &'a Request,
        mut job: Job,
        assumptions: Vec<String>,
        cluster: &'a Cluster,
        log: &dyn Log,
    ) -> Result<Self, Error> {
        let &Request { ref hardware, ref timing, soak, init, serialize_groups, hang_timeout, .. } = request;
        if job.ranks.iter().all(|history| history.calls.is_empty()) {
            return Err(Error::Empty);
        }
        job = without_polls(&job).unwrap_or(job);
        let mut backend = hardware.backend(cluster, log)?;
        let (is_cpu, is_sim) = (matches!(backend, Backend::Cpu), matches!(backend, Backend::Sim(_)));
        if is_sim && (soak.is_some() || request.verify.is_some()) {
            refuse!("a simulation moves no data, so --verify and --soak have nothing to check; use another backend");
        }
        let fell_back_to_cpu = is_cpu && hardware.backend == BackendChoice::Auto;
        if fell_back_to_cpu && request.strict {
            refuse!("--strict does not let a replay fall back to the CPU; check the GPUs, or pass --backend cpu");
        }
        let options = Options { init, serialize_groups, refuses: Some(backend.refuses()), ..Options::default() };
        if let Some(Trimmed { reason, ops }) = trim(&mut job, timing.steps, Some(&options)) {
            log.warn(&format!("{reason}, so it is replayed up to its last whole point, without {}", count(ops, "op")));
        }
        let options = Options { steps: timing.steps, ..options };
        if soak.is_some() && !job.finished() {
            refuse!(
                "a soak repeats a job that finished, and this one did not; choose whole steps before its end with \
                 --steps, or replay it once without a soak"
            );
        }
        // The CPU runs a job that hangs as it does any other, so it need not know beforehand.
        let may_hang =
            !(is_cpu || is_sim || (job.finished() && simulate(&Plan::for_simulation(&job, &options)).completed));
        let verify = soak.map(|soak| soak.seed).or(request.verify);
        // A graph's kernels are fixed at capture, and those of --verify differ from launch to launch.
        let graphs = request.graphs != Some(false) && verify.is_none() && !serialize_groups;
        let needs = Needs {
            may_hang,
            changes_init: init.is_some(),
            is_resized: !assumptions.is_empty(),
            has_graphs: graphs && job.ranks.iter().any(|history| history.calls.has_launches()),
            asks_for_graphs: request.graphs.is_some(),
        };
        hardware.choose_sharing(&mut backend, &job, needs, log)?;
        let options = Options { pace: timing.pace(&job, log)?, graphs: graphs && backend.has_graphs(), ..options };
        // A rank that stops short never gets to a second round.
        let rounds = if job.finished() { request.rounds } else { 1 };
        if rounds < request.rounds {
            log.warn("the job did not finish, so it is replayed once");
        }
        timing.check_steps(&job, rounds)?;
        // Where a hang is to be expected, it matters which op was the last to complete.
        let config = RunConfig { rounds, verify, time_every_op: request.time_every_op || may_hang, hang_timeout, soak };
        let (mut plan, nodes) = (Plan::new(&job, &options), cluster.nodes());
        idle::leave_out(&job, &mut plan, &options);
        let this = Self { request, job, assumptions, options, plan, nodes, fell_back_to_cpu, backend, config };
        this.check_plan(log).map(|()| this)
    }

    /// Over all ranks.
    pub fn ops_per_round(&self) -> u64 {
        let launches = self.plan.programs.iter().flat_map(|program| &program.launches);
        launches.map(|launch| launch.parts.len() as u64).sum()
    }

    /// The longest time for which a host or a stream is kept busy between ops.
    pub fn longest_gap(&self) -> Duration {
        let lines = self.plan.programs.iter().flat_map(|program| program.lanes.iter().flatten());
        Duration::from_nanos(lines.filter_map(|line| line.instr.gap_ns()).max().unwrap_or(0))
    }

    /// Says what will not run as recorded, and refuses a run that is known to fail.
    fn check_plan(&self, log: &dyn Log) -> Result<(), Error> {
        let Self { request, job, plan, .. } = self;
        skip_reasons(job, plan).iter().for_each(|reason| log.warn(reason));
        if self.ops_per_round() == 0 && job.finished() {
            refuse!("the trace holds no ops that can be replayed");
        }
        let disputed = plan.matched_ops.iter().filter(|matched| matched.difference.is_some()).count();
        if disputed > 0 {
            let ops = count(disputed, "op");
            log.warn(&format!("the ranks disagree on {ops}, which each will run as it did in the job"));
        }
        request.hardware.tools.custom_ops.keys().try_for_each(|name| check_custom_op(name, job, plan))?;
        // A soak would run for hours first.
        if request.soak.is_some() {
            let has_lone_waits = job.run.imported_from.is_none() && waits(job, self.options.steps, false) > 0;
            if !request.allow_skips && (has_lone_waits || !plan.skips.is_empty()) {
                refuse!(
                    "part of the trace cannot be replayed, so this soak would fail at its end; pass --allow-skips if \
                     that is acceptable"
                );
            }
            if request.strict && matches!(&self.backend, Backend::Nccl(nccl) if nccl.shares_gpus(job)) {
                refuse!("ranks share a GPU, so with --strict this soak would fail at its end");
            }
        }
        // A simulation on the trace's own times gives a graph launch the time that it had.
        let keeps_graphs = matches!(&self.backend, Backend::Sim(sim) if sim.network.is_none() || sim.is_own_network);
        self.options
            .pace
            .as_ref()
            .filter(|_| !keeps_graphs)
            .and_then(|_| missing_gaps(job))
            .inspect(|text| log.note(text));
        Ok(())
    }
}
