//! What `watch` tells: its events, and how each world stands.

mod view;

use commtrace_analysis::findings::{Finding, Kind};
use commtrace_analysis::steps::trend::Pace;
use commtrace_analysis::why::{Cause, some_ranks};
use commtrace_schemas::Rank;
use serde::Serialize;
pub use view::view;

use crate::findings::paragraph;
use crate::plain;
use crate::units::{count, ms, number, seconds};

/// A world's id is cut to this length in text.
const SHORT_ID: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Running,
    /// Ranks have stood in an op for a while.
    Waiting,
    /// All ranks wait for work.
    Idle,
    /// No heartbeat arrives.
    Silent,
    Hung,
    /// Every rank ran to its end.
    Finished,
    /// It was stopped from outside.
    Interrupted,
    /// It ended after a hang or a crash.
    Failed,
    /// It was silent for too long, and nothing says why.
    Lost,
}

impl State {
    pub const ALL: [(Self, &str); 9] = [
        (Self::Running, "running"),
        (Self::Waiting, "waiting"),
        (Self::Idle, "idle"),
        (Self::Silent, "silent"),
        (Self::Hung, "hung"),
        (Self::Finished, "finished"),
        (Self::Interrupted, "interrupted"),
        (Self::Failed, "failed"),
        (Self::Lost, "lost"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn is_over(self) -> bool {
        matches!(self, Self::Finished | Self::Interrupted | Self::Failed | Self::Lost)
    }
}

/// The fields of a `progress` event.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Progress {
    pub state: State,
    /// How many have a shard.
    pub ranks: usize,
    /// Completed, over all ranks.
    pub ops: u64,
    pub stuck_ranks: usize,
    pub silent_ranks: usize,
    /// The longest wait that goes on.
    pub waited_s: f64,
    pub waited_for: Vec<Rank>,
    #[serde(flatten)]
    pub pace: Option<Pace>,
}

/// How a world stands.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub world: String,
    pub world_size: u32,
    pub attempt: u32,
    pub job_id: Option<String>,
    pub progress: Progress,
    /// The times of its last steps, in ms.
    pub history: Vec<f64>,
    /// During a slowdown, its causes.
    pub slowdown: Option<Vec<Cause>>,
    /// The hang or the wait that goes on.
    pub holdup: Option<Finding>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Started {
        world_size: u32,
        attempt: u32,
        job_id: Option<String>,
    },
    Progress(Progress),
    Waiting {
        finding: Finding,
        waited_s: f64,
    },
    /// Of a job that runs on.
    Finding {
        finding: Finding,
    },
    Slowdown {
        /// The last that has ended.
        step: usize,
        since_step: usize,
        step_ms: f64,
        usual_step_ms: f64,
        cause: Option<Cause>,
        causes: Vec<Cause>,
    },
    Hang {
        finding: Finding,
        /// Those that may be at fault.
        hosts: Vec<String>,
        /// All errors, of which `finding` is the first.
        findings: Vec<Finding>,
        /// What `check` would print.
        #[serde(skip)]
        text: String,
    },
    Recovered {
        /// `hang` or `slowdown`.
        from: &'static str,
    },
    Finished {
        state: State,
        steps: Option<usize>,
    },
}

/// One line, and under it whatever explains that.
pub fn text(time: &str, world: &str, event: &Event) -> String {
    let more = |text: &str| paragraph("  ", "  ", text);
    let (line, rest) = match event {
        Event::Started { world_size, attempt, job_id } => {
            let job = job_id.as_ref().map(|id| format!(", job {id}")).unwrap_or_default();
            (format!("started: {}, attempt {attempt}{job}", count(*world_size as usize, "rank")), String::new())
        }
        Event::Progress(progress) => (format!("progress: {}", summary(progress)), String::new()),
        Event::Waiting { finding, .. } => (format!("waiting: {}", finding.message), String::new()),
        Event::Finding { finding } => {
            let severity = if finding.is_error() { "error" } else { "warning" };
            (format!("{severity}: {}", title(finding)), more(&finding.message))
        }
        Event::Slowdown { since_step, step_ms, usual_step_ms, causes, .. } => {
            let told = |cause: &Cause| {
                let message = format!("{}: {}", crate::why::title(cause), crate::why::message(cause));
                more(&message) + &more(&format!("Try: {}", cause.advice))
            };
            let rest = match causes.is_empty() {
                true => more("No rank, pause or transfer stands out."),
                false => causes.iter().map(told).collect(),
            };
            let (now, usual) = (ms(*step_ms), ms(*usual_step_ms));
            (format!("slowdown: since step {since_step} a step takes {now} and not {usual}"), rest)
        }
        Event::Hang { finding, text, .. } => (format!("hang: {}", title(finding)), format!("\n{text}\n")),
        Event::Recovered { from } => (format!("recovered: the {from} is over"), String::new()),
        Event::Finished { state, steps } => {
            let how = match state {
                State::Finished => "all ranks ran to their end",
                State::Interrupted => "the job was stopped, with no rank stuck",
                State::Lost => "its heartbeats have stopped: the job was killed, or the folder gets no more writes",
                _ => "the job failed",
            };
            let after = steps.map(|steps| format!(", after {}", count(steps, "step"))).unwrap_or_default();
            (format!("finished: {how}{after}"), String::new())
        }
    };
    format!("{time} {} {}\n{rest}", short_id(world), plain(&line))
}

fn short_id(world: &str) -> String {
    plain(&String::from_iter(world.chars().take(SHORT_ID)))
}

/// `missing_op on rank 2 at train.py:63`.
fn title(Finding { kind, culprits, site, .. }: &Finding) -> String {
    let word = if *kind == Kind::Waiting { "for" } else { "on" };
    let on = if culprits.is_empty() { String::new() } else { format!(" {word} {}", some_ranks(culprits)) };
    format!("{kind}{on}{}", site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default())
}

/// `running, 120 steps, 9.80 steps/s, 102 ms a step (+1%)`.
fn summary(Progress { state, ops, pace, waited_s, waited_for, .. }: &Progress) -> String {
    let mut text = state.name().to_owned();
    if *state == State::Waiting {
        text.extend((!waited_for.is_empty()).then(|| format!(" for {}", some_ranks(waited_for))));
        text += &format!(" ({})", seconds(*waited_s));
    }
    let Some(Pace { steps, steps_per_s, step_ms, usual_step_ms }) = *pace else {
        return format!("{text}, {}", count(*ops as usize, "op"));
    };
    let change = if usual_step_ms > 0.0 { (100.0 * (step_ms / usual_step_ms - 1.0)).round() as i64 } else { 0 };
    format!("{text}, {}, {} steps/s, {} a step ({change:+}%)", count(steps, "step"), number(steps_per_s), ms(step_ms))
}
