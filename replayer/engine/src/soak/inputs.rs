//! What one round holds for one rank.

use commtrace_model::LaunchId;
use rustc_hash::FxHashMap;

use super::{Fault, FaultKind};
use crate::RunConfig;
use crate::script::{Item, Script};

/// Outside a soak there is one for all rounds.
#[derive(Clone)]
pub(crate) struct RoundInputs {
    /// The run's, and in a soak the round's.
    pub seed: u64,
    pub round_seed: Option<u64>,
    /// The ops that differ from the script's, by launch and place in it.
    pub varied: FxHashMap<(LaunchId, usize), Item>,
    /// The launch whose first output a test damages, and the element.
    pub flip: Option<(LaunchId, u64)>,
    /// Whether a test does that in any round.
    pub may_flip: bool,
}

impl RoundInputs {
    /// The one of a run that is no soak.
    pub fn fixed(seed: u64) -> Self {
        Self { seed, round_seed: None, varied: FxHashMap::default(), flip: None, may_flip: false }
    }

    pub fn new(script: &Script, config: RunConfig, round: u32) -> Self {
        let Some(soak) = config.soak else { return Self::fixed(config.verify.unwrap_or(0)) };
        let seed = soak.seed_of(soak.number(round));
        let items = script.launches.iter().enumerate().flat_map(|(id, batch)| {
            batch.items.iter().enumerate().map(move |(index, item)| ((LaunchId::new(id), index), item))
        });
        let varied = items.filter_map(|(place, item)| Some((place, item.split_bounds?.vary(item, seed)))).collect();
        let flip = |fault: Fault| match fault.kind {
            FaultKind::Flip { element } => Some((fault.launch, element)),
            FaultKind::Drop => None,
        };
        let may_flip = soak.fault.and_then(flip).is_some();
        Self {
            seed: soak.seed,
            round_seed: Some(seed),
            varied,
            flip: soak.fault_in(round, script).and_then(flip),
            may_flip,
        }
    }

    /// What a launch moves.
    pub fn items<'a>(&'a self, script: &'a Script, launch: LaunchId) -> impl Iterator<Item = &'a Item> {
        let items = script.batch(launch).items.iter().enumerate();
        items.map(move |(index, item)| self.varied.get(&(launch, index)).unwrap_or(item))
    }
}
