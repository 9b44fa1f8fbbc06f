//! What a step has worked on, and so which other steps should take as long.

use std::fmt;

use commtrace_schemas::{GraphMode, Step, StepPhase};
use serde::Serialize;

/// Numbers of tokens are alike within a sixteenth of a doubling. That is 4.4%, which is less than a pause or a regression.
const SIZES_A_DOUBLING: f64 = 16.0;

/// Steps of one kind are reported together. A training job's have the default one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct StepKind {
    pub phase: Option<StepPhase>,
    pub graph_mode: Option<GraphMode>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct StepWork {
    #[serde(flatten)]
    pub kind: StepKind,
    pub tokens: Option<u64>,
}

/// Equal for steps of one kind with much the same number of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepClass {
    pub kind: StepKind,
    pub size: Option<u32>,
}

impl StepWork {
    pub fn of(&Step { phase, graph_mode, tokens, .. }: &Step) -> Self {
        Self { kind: StepKind { phase, graph_mode }, tokens }
    }

    /// The mark, with this work.
    pub fn stated_in(self, step: Step) -> Step {
        Step { phase: self.kind.phase, graph_mode: self.kind.graph_mode, tokens: self.tokens, ..step }
    }

    /// Whether its mark says anything.
    pub fn is_known(&self) -> bool {
        *self != Self::default()
    }

    pub fn class(self) -> StepClass {
        let size = |tokens: u64| ((tokens as f64 + 1.0).log2() * SIZES_A_DOUBLING) as u32;
        StepClass { kind: self.kind, size: self.tokens.map(size) }
    }
}

/// `decode (full graph)`.
impl fmt::Display for StepKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.phase.map_or("any phase", StepPhase::name))?;
        f.write_str(match self.graph_mode {
            Some(GraphMode::None) => " (no graph)",
            Some(GraphMode::Piecewise) => " (piecewise graphs)",
            Some(GraphMode::Full) => " (full graph)",
            Some(GraphMode::Unknown) => " (unknown graph mode)",
            None => "",
        })
    }
}
