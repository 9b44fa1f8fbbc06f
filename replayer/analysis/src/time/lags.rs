//! Who arrives late: for each rank and step, how far it lagged behind the median rank, summed over its collectives.

use std::ops::Range;

use commtrace_model::History;
use rayon::prelude::*;
use serde::Serialize;

use super::Times;
use super::timeline::Timeline;
use crate::steps::{step_cursor, step_numbers};

const MAX_COLUMNS: usize = 64;

pub struct Lags {
    /// By rank and column, the sum of the lags in µs, and how many steps or ops the column has that were timed.
    cells: Vec<Vec<(f64, u32)>>,
    /// What the columns stand for: steps, or without those each rank's collectives.
    numbers: Range<usize>,
    has_steps: bool,
    per_column: usize,
}

/// Mean lags, with steps and ranks joined until they fit.
#[derive(Serialize)]
pub struct Grid {
    /// What the columns count: `step` or `collective`.
    unit: &'static str,
    first: usize,
    end: usize,
    per_column: usize,
    ranks: usize,
    per_row: usize,
    /// By row and column.
    us: Vec<Vec<Option<u64>>>,
}

impl Lags {
    /// A communicator's first use is left out, since it waits for start-up.
    pub fn of(&Times { job, plan, .. }: &Times<'_>, timeline: &Timeline<'_>) -> Self {
        let lags = |history: &History| {
            let arrivals = timeline.arrivals(history.rank).map(|it| (it, plan.matched(it.matched)));
            let shared = arrivals.filter(|(_, it)| it.message.is_none() && !it.is_first && it.size() > 1);
            shared.filter_map(|(arrival, _)| Some((arrival.call, arrival.timing?.lag_ns)))
        };
        let steps = step_numbers(job);
        let has_steps = !steps.is_empty();
        let numbers =
            if has_steps { steps } else { 0..job.ranks.par_iter().map(|it| lags(it).count()).max().unwrap_or(0) };
        let per_column = numbers.len().div_ceil(MAX_COLUMNS).max(1);
        let row = |history: &History| {
            let (mut row, mut last) = (vec![(0.0, 0); numbers.len().div_ceil(per_column)], None);
            let mut step_of = step_cursor(history);
            for (ordinal, (call, lag_ns)) in lags(history).enumerate() {
                let number = if has_steps { step_of(call) } else { ordinal };
                if numbers.contains(&number) {
                    let (sum, count) = &mut row[(number - numbers.start) / per_column];
                    *sum += lag_ns as f64 / 1e3;
                    *count += u32::from(last.replace(number) != Some(number));
                }
            }
            row
        };
        Self { cells: job.ranks.par_iter().map(row).collect(), numbers, has_steps, per_column }
    }

    /// In about `most` cells. Where ranks share a row, a cell is that of the latest of them.
    pub fn grid(&self, most: usize) -> Option<Grid> {
        self.cells.iter().flatten().find(|&&(_, count)| count > 0)?;
        let columns = self.cells[0].len();
        let per_row = self.cells.len().div_ceil((most / columns).max(2));
        let row = |ranks: &[Vec<(f64, u32)>]| {
            let mean = |&(sum, count): &(f64, u32)| (count > 0).then(|| (sum / f64::from(count)).round() as u64);
            Vec::from_iter((0..columns).map(|at| ranks.iter().filter_map(|row| mean(&row[at])).max()))
        };
        Some(Grid {
            unit: if self.has_steps { "step" } else { "collective" },
            first: self.numbers.start,
            end: self.numbers.end,
            per_column: self.per_column,
            ranks: self.cells.len(),
            per_row,
            us: Vec::from_iter(self.cells.chunks(per_row).map(row)),
        })
    }
}
