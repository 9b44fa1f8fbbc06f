//! Which of a rank's steps are alike, so that what is usual in one is usual in the others.

use std::hash::BuildHasher;
use std::ops::Range;

use commtrace_model::History;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::gaps::middle_and_spread;
use super::study::LEAST_STEPS;
use crate::kinds::Works;

/// Steps are alike if the rank's work in them is, and the job's. It is empty where no mark tells, and all are alike.
#[derive(Default)]
pub(super) struct Likes {
    /// By step of the study.
    classes: Vec<u64>,
    steps: FxHashMap<u64, Vec<usize>>,
}

/// What is usual for something in the steps that are like one.
#[derive(Clone, Copy)]
pub(super) struct Usual {
    pub middle: f64,
    /// A standard deviation.
    pub spread: f64,
    /// How many times the median of all steps `middle` is, or 1 if it is less.
    pub scale: f64,
}

impl Likes {
    pub fn of(works: &Works, history: &History, numbers: Range<usize>) -> Self {
        let class = |number| FxBuildHasher.hash_one((works.get(number).class(), history.step_work(number).class()));
        let mut likes =
            Self { classes: numbers.take_while(|_| !works.is_empty()).map(class).collect(), ..Self::default() };
        likes.classes.iter().enumerate().for_each(|(step, &class)| likes.steps.entry(class).or_default().push(step));
        likes
    }

    /// Equal for like steps, on any rank.
    pub fn class(&self, step: usize) -> u64 {
        self.classes.get(step).copied().unwrap_or(0)
    }

    /// How many steps are like one, itself included.
    pub fn count(&self, step: usize) -> Option<usize> {
        Some(self.steps[self.classes.get(step)?].len())
    }

    /// `values` and the result are by step. A step with too few like it is its own measure.
    pub fn usual(&self, values: &[f64]) -> Vec<Usual> {
        let (overall, spread) = middle_and_spread(values.iter().copied());
        let mut all = vec![Usual { middle: overall, spread, scale: 1.0 }; values.len()];
        let mut shares = Vec::new();
        for steps in self.steps.values() {
            let (middle, spread) = middle_and_spread(steps.iter().map(|&step| values[step]));
            for &step in steps {
                let is_common = steps.len() >= LEAST_STEPS;
                shares.extend((is_common && middle > 0.0).then(|| values[step] / middle));
                let middle = if is_common { middle } else { values[step] };
                all[step] = Usual { middle, spread, scale: (middle / overall.max(1.0)).max(1.0) };
            }
        }
        // A few steps can agree by luck, so none is taken to be steadier than all are.
        let (_, share) = middle_and_spread(shares.into_iter());
        all.iter_mut().for_each(|usual| usual.spread = usual.spread.max(share * usual.middle));
        all
    }

    /// Each step's [`Usual::scale`]. It is empty if all are 1.
    pub fn scales(&self, values: &[f64]) -> Vec<f64> {
        if self.classes.is_empty() { Vec::new() } else { self.usual(values).iter().map(|usual| usual.scale).collect() }
    }
}
