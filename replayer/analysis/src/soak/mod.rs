//! What came of a soak. Its fields are the `soak` object in the JSON of `replay`.

mod meter;

use std::collections::BTreeSet;

use commtrace_model::{Job, Plan, StepRange};
use commtrace_schemas::{OpKey, OpKind, Rank};
pub use meter::{Bandwidth, Meter, Window};
use serde::Serialize;

use crate::replay::{Report, Status};

#[derive(Debug, Serialize)]
pub struct Soak {
    pub seed: u64,
    /// Those that ended clean.
    pub rounds: u64,
    /// With start-up.
    pub elapsed_s: f64,
    /// The longest delay before a launch.
    pub jitter_s: f64,
    pub vary_splits: bool,
    /// How many processes a launcher started for it, or 1.
    pub launched: usize,
    /// Whether the user stopped it.
    pub interrupted: bool,
    pub bandwidth: Bandwidth,
    pub fault: Option<Fault>,
}

/// The round at which a soak stopped.
#[derive(Debug, Serialize)]
pub struct Fault {
    pub kind: Status,
    pub round: u64,
    pub round_seed: u64,
    /// The op with wrong data, or else the one at the root of the hang, and the ranks that have it so.
    pub key: Option<OpKey>,
    pub op: Option<OpKind>,
    pub ranks: Vec<Rank>,
    /// The first of those ranks' first wrong offset.
    pub offset: Option<u64>,
    /// For each rank that found wrong data.
    pub wrong: Vec<Wrong>,
    /// The file that has the round's trace.
    pub trace: Option<String>,
    /// For a shell. It runs that round alone.
    pub command: String,
}

/// The first wrong element of a rank's earliest wrong op.
#[derive(Clone, Debug, Serialize)]
pub struct Wrong {
    pub rank: Rank,
    pub key: OpKey,
    /// For a custom op, the kind that it is like, and then its name.
    pub op: OpKind,
    pub name: Option<String>,
    pub element: u64,
    /// In bytes from the start of the op's output.
    pub offset: u64,
    /// The rank whose data belongs there, unless it is reduced from several.
    pub sender: Option<Rank>,
}

impl Fault {
    /// `report` is concluded, and `wrong` is in the order of ranks. It has no trace and no command yet.
    pub fn new(report: &Report, round: u64, round_seed: u64, wrong: Vec<Wrong>) -> Self {
        let blamed = report.findings.iter().find_map(|finding| finding.key);
        let stuck = report.stuck.iter().find(|stuck| stuck.key == blamed).or(report.stuck.first());
        let (key, op, ranks) = match (wrong.first(), stuck) {
            (Some(first), _) => {
                let alike = wrong.iter().filter(|other| other.key == first.key);
                (Some(first.key), Some(first.op), alike.map(|wrong| wrong.rank).collect())
            }
            (None, Some(first)) => {
                let alike = report.stuck.iter().filter(|other| (other.pg_id, other.key) == (first.pg_id, first.key));
                (first.key, first.kind, alike.flat_map(|stuck| stuck.ranks.iter().copied()).collect())
            }
            (None, None) => (None, None, BTreeSet::new()),
        };
        let (offset, ranks) = (wrong.first().map(|first| first.offset), Vec::from_iter(ranks));
        Self {
            kind: report.status,
            round,
            round_seed,
            key,
            op,
            ranks,
            offset,
            wrong,
            trace: None,
            command: String::new(),
        }
    }
}

impl Report {
    /// Makes the report of a soak's last round that of the soak, in which so many whole rounds came before.
    pub fn add_soak(&mut self, soak: Soak, earlier_rounds: u64, job: &Job, plan: &Plan, steps: StepRange) {
        let waits = job.ranks.iter().zip(&plan.programs).map(|(history, program)| {
            let launched: BTreeSet<_> = program.launches.iter().map(|launch| launch.call).collect();
            let targets =
                history.calls.range(history.window(steps).0).filter_map(|call| call.wait().and(call.target_id()));
            targets.filter(|target| launched.contains(target)).count() as u64
        });
        self.waits_matched += earlier_rounds * waits.sum::<u64>();
        self.wall_s = Some((soak.elapsed_s - self.start_up_s).max(0.0));
        self.soak = Some(soak);
    }
}
