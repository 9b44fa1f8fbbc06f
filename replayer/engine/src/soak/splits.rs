//! Other splits for an all-to-all, in each round.
//!
//! What one rank sends to another is a hash of the round's seed, the op and the two positions. So both work out the same
//! number without a word, and in time that grows only with the size of the group. Each op first draws a shape, since
//! the cases that break libraries, such as an expert that gets no token, would next to never come from independent draws.

use commtrace_model::{Job, MatchedOp, MatchedOpId, Plan, Transfer};
use commtrace_schemas::OpKind;
use commtrace_transform::rescale::gcd;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Draw;
use crate::data::mix;
use crate::script::Item;

/// The shares that an op's ranks may send each other: from 0 to `most` times `unit` elements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SplitBounds {
    unit: u64,
    most: u64,
}

/// For each all-to-all on which the ranks agree.
#[derive(Default)]
pub(crate) struct SplitBoundsByOp(FxHashMap<MatchedOpId, SplitBounds>);

impl SplitBoundsByOp {
    /// A share may be twice the op's mean one. A library's own op moves whole rows, so the shares of a custom op are
    /// multiples of whatever divides all that the trace has under its name.
    pub fn of(job: &Job, plan: &Plan) -> Self {
        let views = |matched: MatchedOp<'_>| -> Option<Vec<Transfer>> {
            let is_whole = !matched.skipped && matched.difference.is_none();
            let views = (0..matched.size())
                .map(|position| matched.participant(position).filter(|_| is_whole)?.transfer(job).ok());
            views.map(|view| view.filter(|view| view.kind == OpKind::AllToAll)).collect()
        };
        let (mut units, mut means) = (FxHashMap::<String, u64>::default(), Vec::new());
        for (id, views) in plan.matched_ops.iter().enumerate().filter_map(|(id, it)| Some((id, views(it)?))) {
            let (name, pairs) = (views[0].name.clone(), (views.len() as u64).pow(2));
            if let Some(name) = &name {
                let shares = views.iter().flat_map(|view| (0..view.size).map(|to| view.sent_to(to)));
                let unit = units.entry(name.clone()).or_default();
                *unit = shares.fold(*unit, gcd);
            }
            means.push((id, name, views.iter().map(|view| view.in_count).sum::<u64>().div_ceil(pairs)));
        }
        let split_bounds = means.into_iter().map(|(id, name, mean)| {
            let unit = name.map_or(1, |name| units[&name]);
            (MatchedOpId::new(id), SplitBounds { unit, most: (2 * mean).div_ceil(unit.max(1)).max(1) })
        });
        Self(split_bounds.collect())
    }

    pub fn get(&self, matched: MatchedOpId) -> Option<SplitBounds> {
        self.0.get(&matched).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl SplitBounds {
    /// The most elements that a rank can send or receive, in a group of so many.
    pub fn capacity(self, ranks: usize) -> u64 {
        (self.unit * self.most).saturating_mul(ranks as u64)
    }

    /// The op as it is in the round with this seed.
    pub fn vary(self, item: &Item, seed: u64) -> Item {
        let Transfer { size, position, .. } = *item.transfer;
        let draw = |what| mix([seed, Draw::Shape as u64, item.matched.0.into(), what]);
        let (shape, chosen) = (SHAPES[draw(0) as usize % SHAPES.len()], draw(1) as usize % size);
        if shape == Shape::Recorded {
            return Item { is_uneven: true, ..item.clone() };
        }
        let share = |from: usize, to: usize| {
            let draw = |what| mix([seed, Draw::Share as u64, item.matched.0.into(), from as u64, to as u64, what]);
            let any = draw(0) % (self.most + 1);
            self.unit
                * match shape {
                    Shape::Sparse if draw(1).is_multiple_of(2) => 0,
                    Shape::Tiny => draw(0) % (self.most.min(3) + 1),
                    Shape::NoneFrom if from == chosen => 0,
                    Shape::NoneTo if to == chosen => 0,
                    Shape::Idle if from == chosen || to == chosen => 0,
                    Shape::AllTo => self.most * u64::from(to == chosen),
                    Shape::Empty => 0,
                    _ => any,
                }
        };
        let (sent, received) = (0..size).map(|other| (share(position, other), share(other, position))).unzip();
        Item { transfer: item.transfer.with_splits(sent, received).into(), is_uneven: true, ..item.clone() }
    }
}

/// Some are about one chosen rank.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Recorded,
    Any,
    /// Half of the shares are empty.
    Sparse,
    Tiny,
    NoneFrom,
    NoneTo,
    /// It neither sends nor receives.
    Idle,
    /// It gets the largest share from each rank, and no other gets any.
    AllTo,
    Empty,
}

/// Each as often as it is to come.
const SHAPES: [Shape; 16] = {
    use Shape::*;
    [Recorded, Recorded, Any, Any, Any, Any, Any, Sparse, Sparse, Sparse, Tiny, NoneFrom, NoneTo, Idle, AllTo, Empty]
};
