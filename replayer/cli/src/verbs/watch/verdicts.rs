//! When a world is checked, and what of a diagnosis is news.
//!
//! What is an error is for `check` to say, and whether the job has stopped at it for [`hang`]. This only waits until the
//! ranks have settled.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use commtrace_analysis::findings::live::blame_silent;
use commtrace_analysis::findings::{CheckOptions, Finding, Kind};
use commtrace_analysis::tails::{Checked, FIRST_TAIL, check_last, check_tails_first, hang, is_conclusive};
use commtrace_report::watch::{Event, State};
use commtrace_schemas::{EndState, Rank};

use super::cost::{Cost, measured};
use super::pulse::{Pulse, STILL, Standstill};

/// The shares of a core for checks of a job that stands still, and of one that moves.
const STANDING_SHARE: f64 = 0.08;
const MOVING_SHARE: f64 = 0.03;
const MOVING_PAUSE: Duration = Duration::from_secs(2);
const STANDING_PAUSE: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];
/// By then the ranks that were on their way have come, and a heartbeat that was only late. It is over the 5 s after
/// which `check` no longer takes a rank on another host to be alive.
const SETTLED: Duration = Duration::from_millis(5500);
/// Without a hang timeout, a world of which nothing is heard is given up after this long.
const LOST: Duration = Duration::from_secs(60);
/// By then a rank that has not joined its world has written a shard that says where it is.
const LATECOMERS: Duration = Duration::from_secs(13);
/// A large job's tails are shorter than `check`'s. They have so many ops over all ranks, or else so many steps.
const TAIL_OPS: u64 = 100_000;
const TAIL_STEPS: u64 = 8;
const MOST_REMEMBERED: usize = 1024;

/// What makes findings of two checks the same.
type Identity = (Kind, bool, Option<String>);

fn identity(finding: &Finding) -> Identity {
    (finding.kind, finding.is_error(), finding.line())
}

/// `check` cannot tell a host that has died from a shard that was copied early. Here its heartbeat was seen to stop.
fn name_silent_ranks(Checked { job, diagnosis, .. }: &mut Checked, pulse: &Pulse) {
    if diagnosis.findings.first().is_some_and(|it| it.kind == Kind::UnexplainedHang && it.culprits.is_empty()) {
        let silent = pulse.silent_ranks().filter_map(|rank| job.ranks.get(rank.index()));
        let unknown = silent.filter(|history| history.end.state == EndState::Unknown);
        blame_silent(job, diagnosis, &unknown.map(|history| (history.rank, history.process.host.clone())).collect());
    }
}

pub(super) struct Verdicts {
    options: CheckOptions,
    /// The one that the job has set for itself.
    recorded_timeout: Option<Duration>,
    /// How many of each rank's last ops are checked.
    tail_ops: u64,
    checked: (Instant, Cost),
    /// The standstill at the last check, and since when the present one has been as it is.
    at_check: Standstill,
    unchanged: (u64, Instant),
    /// What the last check found, and the job's completed ops by then.
    found: (HashSet<Identity>, u64),
    /// The errors that the ranks' last ops showed lately, and those for which more has been read.
    tail_errors: HashSet<Identity>,
    examined: HashSet<Identity>,
    /// What the job has run on with.
    told: HashSet<Identity>,
    /// The hang or the wait that goes on.
    pub holdup: Option<Finding>,
    pub ending: Option<State>,
}

impl Verdicts {
    pub fn new(hang_timeout: Option<Duration>) -> Self {
        Self {
            options: CheckOptions { hang_timeout, ..CheckOptions::default() },
            recorded_timeout: None,
            tail_ops: FIRST_TAIL,
            checked: (Instant::now(), Cost::default()),
            at_check: Standstill::default(),
            unchanged: (0, Instant::now()),
            found: Default::default(),
            tail_errors: HashSet::new(),
            examined: HashSet::new(),
            told: HashSet::new(),
            holdup: None,
            ending: None,
        }
    }

    pub fn fit_tails(&mut self, ranks: u32, ops_a_step: u64) {
        self.tail_ops = (TAIL_OPS / u64::from(ranks.max(1))).max(TAIL_STEPS * ops_a_step).clamp(64, FIRST_TAIL);
    }

    pub fn is_hung(&self) -> bool {
        self.holdup.as_ref().is_some_and(Finding::is_error)
    }

    fn timeout(&self) -> Option<Duration> {
        self.options.hang_timeout.or(self.recorded_timeout)
    }

    fn is_overdue(&self, still: &Standstill) -> bool {
        self.timeout().is_some_and(|timeout| still.age >= timeout)
    }

    /// `worlds` share the time for checks.
    fn is_due(&self, still: &Standstill, worlds: u32) -> bool {
        let (since, cost) = (self.checked.0.elapsed(), self.checked.1);
        let is_new = still.identity != self.at_check.identity;
        if still.age.is_zero() && !is_new {
            return since >= MOVING_PAUSE.max(cost.pause(MOVING_SHARE) * worlds);
        }
        let before = if is_new { Standstill::default() } else { self.at_check };
        let has_reached = |time: Duration| {
            (before.age < time && time <= still.age) || (before.silence < time && time <= still.silence)
        };
        // These come whatever they cost, unless ranks keep coming and going.
        let is_steady = !is_new || self.unchanged.1.elapsed() >= STILL;
        let is_urgent = is_steady && [SETTLED].into_iter().chain(self.timeout()).any(has_reached);
        let pause = if is_new { Duration::ZERO } else { still.age / 20 };
        let pause = pause.clamp(STANDING_PAUSE[0], STANDING_PAUSE[1]);
        is_urgent || since >= pause.max(cost.pause(STANDING_SHARE) * worlds)
    }

    /// Checks the world if that is due, or if it `is_replaced` by a restart.
    pub fn judge(&mut self, pulse: &Pulse, worlds: u32, is_replaced: bool) -> Vec<Event> {
        let (still, mut events) = (pulse.standstill(), Vec::new());
        if self.unchanged.0 != still.identity {
            self.unchanged = (still.identity, Instant::now());
        }
        if still.age.is_zero() && pulse.ops() != self.found.1 {
            events.extend(self.holdup.take().filter(Finding::is_error).map(|_| Event::Recovered { from: "hang" }));
        }
        if !is_replaced && !self.is_due(&still, worlds) {
            return events;
        }
        let mut cost = Cost::default();
        let checked = measured(&mut cost, || self.check(pulse, &still));
        (self.checked, self.at_check) = ((Instant::now(), cost), still);
        let is_silent = pulse.is_silent();
        let is_lost = is_replaced || (is_silent && still.silence >= self.timeout().unwrap_or(LOST));
        let Some((mut checked, alive)) = checked else {
            self.ending = is_lost.then_some(State::Lost);
            return events;
        };
        let ends = || pulse.ranks().filter_map(|it| checked.job.ranks.get(it.0.index())).map(|it| it.end.state);
        let runs = |rank: &Rank| {
            let end = checked.job.ranks.get(rank.index()).map(|history| history.end.state);
            matches!(end, Some(EndState::Running | EndState::Stalled))
        };
        let is_gone = is_replaced || (is_silent && !alive.iter().any(runs));
        // A folder that gets no more writes looks like a job that was killed as a whole, which is no hang.
        let may_run =
            pulse.has_moved() && ends().any(|end| end == EndState::Unknown) && ends().all(|end| end != EndState::Died);
        if is_gone && may_run && !is_replaced {
            self.ending = is_lost.then_some(if self.is_hung() { State::Failed } else { State::Lost });
        } else if is_gone {
            self.conclude(&checked, &mut events);
        } else if !is_silent {
            name_silent_ranks(&mut checked, pulse);
            self.follow(&checked, &still, pulse, &mut events);
        }
        events
    }

    /// From the ranks' last ops. An error in them is worth reading as far back as `check` does: at once if the job has
    /// stopped, and else when it shows again.
    fn check(&mut self, pulse: &Pulse, still: &Standstill) -> Option<(Checked, Vec<Rank>)> {
        let (trace, alive) = pulse.open_all(false)?;
        let mut checked = check_last(&trace, &self.options, self.tail_ops);
        let timeouts = checked.job.ranks.iter().filter_map(|history| history.process.hang_timeout_ns);
        self.recorded_timeout = timeouts.min().map(Duration::from_nanos);
        if !checked.is_tail || self.is_hung() || !checked.diagnosis.has_error() || is_conclusive(&checked) {
            return Some((checked, alive));
        }
        let errors = HashSet::from_iter(checked.diagnosis.findings.iter().filter(|it| it.is_error()).map(identity));
        let before = std::mem::replace(&mut self.tail_errors, errors.clone());
        let is_due = match still.age.is_zero() {
            true => errors.intersection(&before).any(|error| !self.examined.contains(error)),
            false => pulse.is_silent() || self.is_overdue(still) || hang(&checked.job, &checked.diagnosis).is_some(),
        };
        if !is_due {
            checked.diagnosis.findings.retain(|finding| !finding.is_error());
            return Some((checked, alive));
        }
        drop((checked, trace));
        let (trace, alive) = pulse.open_all(true)?;
        let checked = check_tails_first(&trace, &self.options, FIRST_TAIL);
        if still.age.is_zero() && self.examined.len() < MOST_REMEMBERED {
            self.examined.extend(errors);
            self.found.0.extend(checked.diagnosis.findings.iter().filter(|it| it.is_error()).map(identity));
        }
        Some((checked, alive))
    }

    fn follow(&mut self, checked: &Checked, still: &Standstill, pulse: &Pulse, events: &mut Vec<Event>) {
        let (findings, ops) = (&checked.diagnosis.findings, pulse.ops());
        let lacks_shards = pulse.paths().len() < checked.job.ranks.len();
        let is_overdue = self.is_overdue(still);
        let has_stopped = match hang(&checked.job, &checked.diagnosis) {
            Some(error) if error.kind == Kind::RankDied => still.silent > 0 || !still.age.is_zero(),
            Some(error) if error.kind == Kind::UnexplainedHang && lacks_shards => still.age >= LATECOMERS,
            Some(_) => still.holds_all || still.age >= SETTLED || is_overdue,
            // After an error, `check` says nothing of ranks that all wait for something else.
            None => checked.diagnosis.has_error() && is_overdue && still.stuck + still.idle == 0,
        };
        if self.is_hung() {
        } else if has_stopped && (still.silent == 0 || still.silence >= SETTLED) {
            events.extend(self.hang(checked));
        } else {
            let waiting = findings.iter().find(|it| it.kind == Kind::Waiting && still.stuck > 0);
            let told = |it: &Finding| (it.culprits.clone(), it.key, it.line());
            let is_new = |it: &&Finding| self.holdup.as_ref().map(told) != Some(told(it));
            let waited_s = still.waited.as_secs_f64();
            events.extend(waiting.filter(is_new).map(|it| Event::Waiting { finding: it.clone(), waited_s }));
            self.holdup = waiting.cloned();
            // Shards are not all read at one instant, so a finding must show twice.
            if still.age.is_zero() && ops != self.found.1 {
                let before = std::mem::take(&mut self.found.0);
                self.tell(findings.iter().filter(|it| before.contains(&identity(it))), events);
            }
        }
        self.found = (findings.iter().map(identity).collect(), ops);
    }

    fn conclude(&mut self, checked @ Checked { diagnosis, .. }: &Checked, events: &mut Vec<Event>) {
        self.ending = Some(if diagnosis.finished {
            events.extend(self.holdup.take().filter(Finding::is_error).map(|_| Event::Recovered { from: "hang" }));
            self.tell(diagnosis.findings.iter(), events);
            State::Finished
        } else if self.is_hung() {
            State::Failed
        } else if diagnosis.has_error() {
            events.extend(self.hang(checked));
            State::Failed
        } else if diagnosis.is_inconclusive() && diagnosis.findings.iter().all(|it| it.kind != Kind::Interrupted) {
            State::Lost
        } else {
            State::Interrupted
        });
        self.holdup.take_if(|finding| !finding.is_error());
    }

    fn tell<'a>(&mut self, findings: impl Iterator<Item = &'a Finding>, events: &mut Vec<Event>) {
        for finding in findings.filter(|it| !matches!(it.kind, Kind::Waiting | Kind::Interrupted)) {
            if self.told.len() < MOST_REMEMBERED && self.told.insert(identity(finding)) {
                events.push(Event::Finding { finding: finding.clone() });
            }
        }
    }

    fn hang(&mut self, Checked { job, diagnosis, .. }: &Checked) -> Option<Event> {
        let findings = Vec::from_iter(diagnosis.findings.iter().filter(|it| it.is_error()).cloned());
        let (finding, hosts) = (findings.first()?.clone(), diagnosis.hosts().into_iter().map(str::to_owned).collect());
        self.holdup = Some(finding.clone());
        Some(Event::Hang { finding, hosts, findings, text: commtrace_report::findings::text(job, diagnosis) })
    }
}
