//! Which custom ops a plan runs as which ordinary kind.

use std::collections::BTreeMap;

use commtrace_schemas::OpKind;
use serde::Serialize;

use crate::{Job, Plan};

/// The custom ops of one name that are like one kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StandIn {
    pub name: String,
    pub like: OpKind,
    /// In one round, over all ranks.
    pub ops: u64,
}

impl Plan {
    /// The custom ops in its programs, in the order of their names.
    pub fn stand_ins(&self, job: &Job) -> Vec<StandIn> {
        let mut counts = BTreeMap::<_, u64>::new();
        for (history, program) in job.ranks.iter().zip(&self.programs) {
            let ops = program.launches.iter().flat_map(|launch| &launch.parts).map(|part| history.shape(part.op));
            for op in ops.filter(|op| op.like.is_some()) {
                *counts.entry((crate::custom::name(op), op.kind)).or_default() += 1;
            }
        }
        counts.into_iter().map(|((name, like), ops)| StandIn { name: name.to_owned(), like, ops }).collect()
    }
}
