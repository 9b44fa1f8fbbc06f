//! Harm that a test has done to one launch of one round, to show that a soak finds it.

use std::str::FromStr;

use commtrace_plan::LaunchId;
use commtrace_schemas::Rank;
use serde::{Deserialize, Serialize};

use super::Soak;
use crate::script::Script;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub harm: Harm,
    pub round: u64,
    pub rank: Rank,
    /// Counted from 0 among the rank's.
    pub launch: LaunchId,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Harm {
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

impl FromStr for Fault {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (harm, numbers) = text.split_once(':')?;
            let numbers: Vec<u32> = numbers.split(':').map(|number| number.parse().ok()).collect::<Option<_>>()?;
            let (harm, round, rank, launch) = match (harm, &numbers[..]) {
                ("flip", &[round, rank, launch, element]) => {
                    (Harm::Flip { element: element.into() }, round, rank, launch)
                }
                ("drop", &[round, rank, launch]) => (Harm::Drop, round, rank, launch),
                _ => return None,
            };
            Some(Self { harm, round: round.into(), rank: Rank(rank), launch: LaunchId(launch) })
        };
        parse().ok_or("needed flip:ROUND:RANK:LAUNCH:ELEMENT or drop:ROUND:RANK:LAUNCH")
    }
}
