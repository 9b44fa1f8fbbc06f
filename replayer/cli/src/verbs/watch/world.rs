//! One world that is followed.

use std::time::{Duration, Instant};

use commtrace_report::watch::{Event, Progress, State, Status};
use commtrace_schemas::Run;
use commtrace_schemas::folder::World;

use super::pulse::Pulse;
use super::steps::Steps;
use super::verdicts::Verdicts;

/// The pauses between `progress` events double from the one to the other.
const PROGRESS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];
const CHARTED_STEPS: usize = 40;

/// An event, with the world that it is of.
pub(super) struct Told {
    pub world: String,
    pub job_id: Option<String>,
    /// Whether that world had ended before it was first seen.
    pub is_old: bool,
    pub event: Event,
}

pub(super) struct Followed {
    pub run: Run,
    pub pulse: Pulse,
    steps: Steps,
    verdicts: Verdicts,
    /// Whether it had no running process when the watch began.
    was_over: bool,
    /// When it last had a `started` or `progress` event, and the pause until the next.
    reported: Option<(Instant, Duration)>,
    /// Whether a restart has taken the place of one of its ranks.
    pub is_replaced: bool,
}

impl Followed {
    pub fn new(world: &World, hang_timeout: Option<Duration>, was_over: bool) -> Self {
        let (mut pulse, steps, verdicts) = (Pulse::new(), Steps::new(), Verdicts::new(hang_timeout));
        pulse.add(world);
        Self { run: world.run.clone(), pulse, steps, verdicts, was_over, reported: None, is_replaced: false }
    }

    pub fn replaced(self) -> Self {
        Self { is_replaced: true, ..self }
    }

    pub fn is_old(&self) -> bool {
        self.was_over && !self.pulse.has_moved()
    }

    pub fn is_announced(&self) -> bool {
        self.reported.is_some()
    }

    pub fn ending(&self) -> Option<State> {
        self.verdicts.ending
    }

    pub fn poll(&mut self) {
        self.pulse.poll();
        self.steps.poll(&self.pulse);
    }

    /// `worlds` are followed at present.
    pub fn judge(&mut self, worlds: u32, told: &mut Vec<Told>) {
        let events = self.events(worlds);
        let (Run { world, job_id, .. }, is_old) = (&self.run, self.is_old());
        told.extend(events.into_iter().map(|event| Told {
            world: world.clone(),
            job_id: job_id.clone(),
            is_old,
            event,
        }));
    }

    fn events(&mut self, worlds: u32) -> Vec<Event> {
        let Some((reported, pause)) = self.reported else {
            let Run { world_size, attempt, job_id, .. } = self.run.clone();
            self.reported = Some((Instant::now(), PROGRESS[0]));
            return vec![Event::Started { world_size, attempt, job_id }];
        };
        let mut events = Vec::new();
        if !self.is_old() {
            events.extend(self.steps.judge(&self.pulse));
        }
        self.verdicts.fit_tails(self.run.world_size, self.steps.ops_a_step);
        events.extend(self.verdicts.judge(&self.pulse, worlds, self.is_replaced));
        if let Some(state) = self.ending() {
            events.push(Event::Finished { state, steps: self.steps.pace().map(|pace| pace.steps) });
        } else if reported.elapsed() >= pause && !self.is_old() && !self.verdicts.is_hung() {
            self.reported = Some((Instant::now(), PROGRESS[1].min(2 * pause)));
            events.push(Event::Progress(self.status().progress));
        }
        events
    }

    pub fn status(&self) -> Status {
        let (still, ranks) = (self.pulse.standstill(), self.pulse.paths().len());
        let (holdup, slowdown) = (self.verdicts.holdup.clone(), self.steps.slowdown());
        let state = self.ending().unwrap_or(match still {
            _ if self.verdicts.is_hung() => State::Hung,
            _ if self.pulse.is_silent() => State::Silent,
            still if still.idle > 0 && holdup.is_none() && still.idle + still.stuck + still.silent >= ranks => {
                State::Idle
            }
            still if still.stuck > 0 => State::Waiting,
            _ => State::Running,
        });
        let slow_ranks = || Some(slowdown.as_ref()?.first()?.ranks.clone());
        let waited_for = holdup.as_ref().map(|it| it.culprits.clone()).or_else(slow_ranks).unwrap_or_default();
        let waited = if state == State::Idle { Duration::ZERO } else { still.waited };
        let mut pace = self.steps.pace();
        pace.iter_mut().filter(|_| state.is_over()).for_each(|pace| pace.steps_per_s = 0.0);
        let (ops, stuck_ranks, silent_ranks) = (self.pulse.ops(), still.stuck, still.silent);
        let waited_s = waited.as_secs_f64();
        Status {
            world: self.run.world.clone(),
            world_size: self.run.world_size,
            attempt: self.run.attempt,
            job_id: self.run.job_id.clone(),
            progress: Progress { state, ranks, ops, stuck_ranks, silent_ranks, waited_s, waited_for, pace },
            history: self.steps.last_times(CHARTED_STEPS),
            slowdown,
            holdup,
        }
    }
}
