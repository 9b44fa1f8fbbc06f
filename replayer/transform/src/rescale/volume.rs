//! How much an op moves once its group has another size.

use std::collections::BTreeMap;

use commtrace_schemas::{Dtype, OpKind};

use super::collective::{Collective, Shares, is_divided, sum};
use super::gcd;
use super::survey::Usage;

/// Uneven splits stay multiples of this many elements, if they all were.
const ALIGNMENT: u64 = 16;

/// What stays the same in an op that has a part for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keep {
    /// The sum of the parts, as for a sharded tensor.
    Total,
    /// Each part, as for every rank's loss.
    Share,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rule {
    Keeps(Keep),
    /// A few numbers about each rank, such as sizes.
    Counts,
}

/// Resizes ops, and remembers by which rules.
pub(super) struct Volumes {
    told: Option<Keep>,
    /// For each kind and rule, the largest op: its total before, and after.
    examples: BTreeMap<(&'static str, Rule), (u64, u64)>,
    is_padded: bool,
    has_uneven: bool,
}

impl Volumes {
    pub fn new(told: Option<Keep>) -> Self {
        Self { told, examples: BTreeMap::new(), is_padded: false, has_uneven: false }
    }

    /// The shares in a group whose members are copies of those at `models`. An all-to-all keeps its rows as they were.
    pub fn resize(&mut self, usage: &Usage, old: &Collective, models: &[usize]) -> Shares {
        if !is_divided(old.kind) || old.shares == Shares::Unknown {
            return old.shares.clone();
        }
        let (total, size) = (old.total(usage.size()), models.len());
        let rule = match (&old.shares, self.told) {
            (Shares::Even(0 | 1), _) => Rule::Counts,
            (_, Some(told)) => Rule::Keeps(told),
            (Shares::Even(_), _) if matches!(old.dtype, Dtype::Int32 | Dtype::Int64) => Rule::Counts,
            _ if matches!(old.kind, OpKind::ReduceScatter | OpKind::AllToAll) => Rule::Keeps(Keep::Total),
            _ => Rule::Keeps(if usage.signs.is_sharded(old.kind, total) { Keep::Total } else { Keep::Share }),
        };
        let copied = |shares: &[u64]| models.iter().map(|&model| shares[model]).collect();
        let shares = match (&old.shares, rule == Rule::Keeps(Keep::Total)) {
            (Shares::Pairs(rows), true) => {
                self.has_uneven = true;
                Shares::Pairs(spread(rows, models))
            }
            (_, true) => {
                self.is_padded |= !total.is_multiple_of(size as u64);
                Shares::Even(total.div_ceil(size as u64))
            }
            (Shares::Pairs(rows), false) => Shares::Pairs(rows.iter().map(|row| copied(row)).collect()),
            (Shares::Each(shares), false) => Shares::Each(copied(shares)),
            (even, false) => even.clone(),
        };
        let new = Collective { shares, ..*old };
        let example = self.examples.entry((old.kind.name(), rule)).or_default();
        *example = (total, new.total(size)).max(*example);
        new.shares
    }

    pub fn assumptions(&self) -> Vec<String> {
        let sentence = |(&(kind, rule), &(before, after)): (&(&str, Rule), &(u64, u64))| {
            let grown = format!("its total goes from {before} to {after} elements");
            let (text, other) = match rule {
                Rule::Counts => {
                    (format!("{kind} of a few numbers about each rank keeps each rank's part: {grown}"), "")
                }
                Rule::Keeps(Keep::Share) => (format!("{kind} keeps each rank's part: {grown}"), "total"),
                Rule::Keeps(Keep::Total) => {
                    (format!("{kind} keeps its total, of up to {before} elements, and the parts change"), "share")
                }
            };
            if other.is_empty() || self.told.is_some() {
                text
            } else {
                format!("{text}; else pass --keep-size {other}")
            }
        };
        let padded = "a total that does not divide among the ranks is padded until it does; FSDP pads each parameter, \
                      whose shape no trace holds, and may send a little more";
        let uneven = "in an uneven all_to_all, what went to one rank is divided among those that take its place";
        let remarks = [(self.is_padded, padded), (self.has_uneven, uneven)].into_iter().filter(|&(holds, _)| holds);
        self.examples.iter().map(sentence).chain(remarks.map(|(_, text)| text.to_owned())).collect()
    }
}

/// Deals each sender's elements out to the new receivers. Both the old and the new ones divide one line evenly among
/// them, with the copies of a rank side by side, and a new one gets what lay on its stretch.
fn spread(rows: &[Vec<u64>], models: &[usize]) -> Vec<Vec<u64>> {
    let (old, new) = (rows.len(), models.len());
    let mut order: Vec<_> = (0..new).collect();
    order.sort_by_key(|&position| models[position]);
    let unit = rows.iter().flatten().fold(ALIGNMENT, |unit, &count| gcd(count, unit));
    let deal = |row: &Vec<u64>| {
        let (mut dealt, mut before, mut passed, mut passed_sum) = (vec![0; new], 0, 0, 0u64);
        for (place, &position) in (1..).zip(&order) {
            let (whole, part) = (place * old / new, place * old % new);
            passed_sum = passed_sum.saturating_add(sum(&row[std::mem::replace(&mut passed, whole)..whole]));
            let partly =
                row.get(whole).map_or(0, |&count| (u128::from(count / unit) * part as u128 / new as u128) as u64);
            let upto = passed_sum.saturating_add(partly * unit);
            dealt[position] = upto - std::mem::replace(&mut before, upto);
        }
        dealt
    };
    rows.iter().map(deal).collect()
}
