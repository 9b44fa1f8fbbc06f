//! Damage that a test has done to one launch of one round, to show that a soak finds it.

use std::borrow::Cow;
use std::str::FromStr;

use commtrace_model::{Instr, LaneId, LaunchId, Line};
use commtrace_schemas::Rank;
use serde::{Deserialize, Serialize};

use super::Soak;
use crate::RunConfig;
use crate::script::Script;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub round: u64,
    pub rank: Rank,
    /// Counted from 0 among the rank's.
    pub launch: LaunchId,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FaultKind {
    /// One bit of the output is flipped where it lies, between the op and its check.
    Flip { element: u64 },
    /// The launch never reaches the backend.
    Drop,
}

impl Soak {
    pub(crate) fn fault_in(&self, round: u32, script: &Script) -> Option<Fault> {
        self.fault.filter(|fault| (fault.round, fault.rank) == (self.number(round), script.program.rank))
    }
}

impl RunConfig {
    /// A lane's lines in a round: the script's own, unless a test drops a launch.
    pub(crate) fn lines<'a>(&self, script: &'a Script, lane: LaneId, round: u32) -> Cow<'a, [Line]> {
        let mut lines = Cow::from(&script.program.lanes[lane.index()]);
        if let Some(Fault { kind: FaultKind::Drop, launch, .. }) =
            self.soak.and_then(|soak| soak.fault_in(round, script))
        {
            let dropped =
                lines.to_mut().iter_mut().filter(|line| matches!(line.instr, Instr::Launch(id) if id == launch));
            dropped.for_each(|line| line.instr = Instr::Pass);
        }
        lines
    }
}

impl FromStr for Fault {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (kind, numbers) = text.split_once(':')?;
            let numbers: Vec<u32> = numbers.split(':').map(|number| number.parse().ok()).collect::<Option<_>>()?;
            let (kind, round, rank, launch) = match (kind, &numbers[..]) {
                ("flip", &[round, rank, launch, element]) => {
                    (FaultKind::Flip { element: element.into() }, round, rank, launch)
                }
                ("drop", &[round, rank, launch]) => (FaultKind::Drop, round, rank, launch),
                _ => return None,
            };
            Some(Self { kind, round: round.into(), rank: Rank(rank), launch: LaunchId(launch) })
        };
        parse().ok_or("needed flip:ROUND:RANK:LAUNCH:ELEMENT or drop:ROUND:RANK:LAUNCH")
    }
}
