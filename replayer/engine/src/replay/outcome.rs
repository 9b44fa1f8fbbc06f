//! Runs a prepared replay, and judges it by its own trace.

use commtrace_analysis::compare::{Profile, unfit};
use commtrace_analysis::conditions::REGISTERED;
use commtrace_analysis::findings::{CheckOptions, Diagnosis, check};
use commtrace_analysis::replay::{Report, Setup, Status};
use commtrace_analysis::soak as summary;
use commtrace_model::Job;
use commtrace_schemas::{Run, Trace, credentials};

use super::Prepared;
use crate::cluster::cores::Crowd;
use crate::soak::{Soak, Soaked};
use crate::{Backend, Ending, Error, Replay, Watcher, WrongData};

/// What came of a replay.
pub struct Outcome {
    /// A soak's fault lacks the file of its trace and the command that repeats it, which only the caller knows.
    pub report: Report,
    /// The run's own trace, as it was read back.
    pub run: Job,
    /// Of a run that hung.
    pub diagnosis: Option<Diagnosis>,
    replay: Replay,
}

impl Outcome {
    pub fn ending(&self) -> &Ending {
        &self.replay.ending
    }

    pub fn trace(&self) -> &Trace {
        &self.replay.trace
    }

    /// The figures by which it is compared with other runs.
    pub fn profile(&self) -> Profile {
        profile(&self.run)
    }
}

impl Prepared<'_> {
    /// A run that hangs, fails or gives wrong data is an outcome. An error means that it could not start.
    pub fn run(self, watcher: &Watcher<'_>) -> Result<Outcome, Error> {
        let Self { request, job, plan, options, config, .. } = &self;
        let crowd = self.crowd();
        if let Some(Crowd { warning, .. }) = &crowd {
            if request.strict && config.soak.is_some() {
                refuse!("with --strict this soak would fail at its end: {warning}");
            }
            (watcher.on_warning)(warning);
        }
        let mut replay = self.backend.replay(job, plan, options, *config, watcher)?;
        let (rounds, warm_up) = (replay.soaked.as_ref().map_or(config.rounds, |it| it.rounds), request.timing.warmup);
        let mut run = Job::of(&replay.trace);
        let mut report = Report::new(&Setup { job, plan, options, rounds, warm_up }, &run, replay.ops_completed);
        if report.differences.iter().any(|it| it.what == REGISTERED) {
            (watcher.on_warning)("memory is not registered with NCCL as in the job, so ops may run on other kernels");
        }
        report.assumptions.clone_from(&self.assumptions);
        report.name_functions(&request.hardware.tools.custom_ops);
        replay.simulated.take().into_iter().for_each(|simulated| report.add_simulation(simulated, &run));
        // A profiler's window has waits for ops from before it.
        let waits_skipped = if job.run.imported_from.is_some() { 0 } else { report.waits_unmatched };
        run.run = Run {
            ops_skipped: report.ops_skipped + waits_skipped,
            fell_back: self.fell_back_to_cpu,
            crowded_ranks: crowd.map_or(0, |crowd| crowd.ranks as u32),
            failure: failure(&replay.ending),
            warm_up_steps: warm_up.try_into().unwrap_or(u32::MAX),
            replay_options: request.as_written.clone(),
            ..replay.trace.run
        };
        if let Some(soak) = config.soak {
            let implied = [("verify", true.to_string()), ("jitter", format!("{}us", soak.jitter.as_micros()))];
            run.run.replay_options.extend(implied.map(|(flag, value)| (flag.to_owned(), value)));
        }
        credentials::strip_run(&mut run.run);
        replay.trace.run = run.run.clone();
        let (status, problem) = self.judge(&replay.ending, &run);
        let diagnosis = (status == Status::Hung).then(|| check(&run, &CheckOptions::default()));
        report.conclude(status, problem, config.verify.is_some(), diagnosis.as_ref());
        if let Some((soak, soaked)) = config.soak.zip(replay.soaked.as_ref()) {
            let summary = self.summarize(soak, soaked, &replay.ending, &report);
            report.add_soak(summary, u64::from(rounds - 1), job, plan, options.steps);
        }
        Ok(Outcome { report, run, diagnosis, replay })
    }

    /// The `cpu` backend has a thread for each core, however many ranks there are.
    fn crowd(&self) -> Option<Crowd> {
        let cluster = match &self.backend {
            Backend::Nccl(nccl) => nccl.cluster,
            Backend::Torch(torch) => torch.cluster,
            Backend::Cpu | Backend::Sim(_) => return None,
        };
        Crowd::of(&cluster.seats(&self.job), |node| (cluster.host(node), cluster.cores(node)))
    }

    /// The status, and what went wrong if the status does not say.
    fn judge(&self, ending: &Ending, run: &Job) -> (Status, Option<String>) {
        let flaws = if self.request.strict { unfit(&profile(run)) } else { Vec::new() };
        let failed = |problem: String| (Status::Failed, Some(problem));
        match ending {
            Ending::Completed if !flaws.is_empty() => {
                failed(format!("--strict fails a replay that {}", flaws.join(", and ")))
            }
            Ending::Completed if run.run.ops_skipped > 0 && !self.request.allow_skips => {
                failed("part of the trace was not replayed; pass --allow-skips if that is acceptable".to_owned())
            }
            Ending::Completed => (Status::Completed, None),
            Ending::Hung => (Status::Hung, None),
            Ending::WrongData(_) => (Status::WrongData, failure(ending)),
            Ending::Failed(_) => (Status::Failed, failure(ending)),
            Ending::Cancelled => failed("interrupted".to_owned()),
        }
    }

    /// What to say of a soak whose last round has this concluded report.
    fn summarize(&self, soak: Soak, soaked: &Soaked, ending: &Ending, report: &Report) -> summary::Soak {
        let wrong = |WrongData { rank, key, kind, name, element, offset, sender }| summary::Wrong {
            rank,
            key,
            op: kind,
            name,
            element,
            offset,
            sender,
        };
        let fault = (!matches!(ending, Ending::Completed | Ending::Cancelled)).then(|| {
            let (round, wrong) = (soak.number(soaked.rounds - 1), soaked.wrong.iter().cloned().map(wrong).collect());
            summary::Fault::new(report, round, soak.seed_of(round), wrong)
        });
        summary::Soak {
            seed: soak.seed,
            rounds: soaked.meter.rounds(),
            elapsed_s: soaked.elapsed.as_secs_f64(),
            jitter_s: soak.jitter.as_secs_f64(),
            vary_splits: soak.vary_splits,
            launched: self.nodes,
            interrupted: *ending == Ending::Cancelled,
            bandwidth: soaked.meter.bandwidth(),
            fault,
        }
    }
}

fn profile(run: &Job) -> Profile {
    Profile::of(run, "the replay", None)
}

/// What went wrong that the ranks' own records do not show.
fn failure(ending: &Ending) -> Option<String> {
    match ending {
        Ending::WrongData(wrong) => Some(wrong.to_string()),
        Ending::Failed(error) => Some(error.clone()),
        Ending::Completed | Ending::Hung | Ending::Cancelled => None,
    }
}
