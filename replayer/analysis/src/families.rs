//! Groups that are alike, such as a mesh's tensor-parallel ones, and their ops summed into common rows.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{Group, PgId};

use crate::bandwidth::{MAX_SIZES, Row};

/// What groups must have in common to share a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Family<'a> {
    pub description: &'a str,
    pub size: usize,
    pub backend: &'a str,
}

impl<'a> Family<'a> {
    pub fn of(group: &'a Group) -> Self {
        let [description, backend] =
            [&group.description, &group.backend].map(|text| text.as_deref().unwrap_or_default());
        Self { description, size: group.ranks.len(), backend }
    }
}

/// A group's description, unless it is one that torch gives when it has none.
pub fn purpose(description: Option<&str>) -> Option<&str> {
    description.filter(|text| !["", "undefined", "default_pg"].contains(text))
}

/// The ops of one kind and size on a family's groups.
pub struct FamilyRow<'a> {
    pub family: Family<'a>,
    pub groups: usize,
    /// The median group's, with the count and the sizes of all.
    pub row: Row,
    /// If several groups have times.
    pub slowest: Option<&'a Row>,
}

pub fn rows<'a>(rows: &'a [Row], groups: impl IntoIterator<Item = &'a Group>) -> Vec<FamilyRow<'a>> {
    let families: BTreeMap<PgId, _> = groups.into_iter().map(|group| (group.pg_id, Family::of(group))).collect();
    let kind_of = |row: &'a Row| (families.get(&row.pg_id).copied().unwrap_or_default(), row.kind, &row.name);
    let mut sizes = BTreeMap::<_, BTreeSet<_>>::new();
    rows.iter().for_each(|row| _ = sizes.entry(kind_of(row)).or_default().insert(row.max_bytes));
    let mut alike = BTreeMap::<_, Vec<&Row>>::new();
    for row in rows {
        // A row for a range of sizes spans at most one power of four.
        let is_exact = row.min_bytes == row.max_bytes && sizes[&kind_of(row)].len() <= MAX_SIZES;
        let size = if is_exact { Ok(row.max_bytes) } else { Err(row.max_bytes.checked_ilog(4)) };
        alike.entry((kind_of(row), size)).or_default().push(row);
    }
    let summed = alike.into_iter().map(|(((family, ..), _), mut rows)| {
        let (min_bytes, max_bytes) =
            rows.iter().fold((u64::MAX, 0), |(a, b), it| (it.min_bytes.min(a), it.max_bytes.max(b)));
        rows.sort_by(|a, b| a.median_us.unwrap_or(0.0).total_cmp(&b.median_us.unwrap_or(0.0)));
        let timed = &rows[rows.partition_point(|row| row.median_us.is_none())..];
        let typical = timed.get(timed.len().saturating_sub(1) / 2).unwrap_or(&rows[0]);
        FamilyRow {
            family,
            groups: BTreeSet::from_iter(rows.iter().map(|row| row.pg_id)).len(),
            row: Row { min_bytes, max_bytes, count: rows.iter().map(|row| row.count).sum(), ..Row::clone(typical) },
            slowest: timed.last().copied().filter(|_| timed.len() > 1),
        }
    });
    summed.collect()
}

impl Row {
    /// The bus bandwidth at the 99th percentile of its times.
    pub fn busbw_p99(&self) -> Option<f64> {
        Some(self.busbw? * self.median_us? / self.p99_us?)
    }

    /// About how long all its ops took, or 0.
    pub fn total_us(&self) -> f64 {
        self.count as f64 * self.median_us.unwrap_or(0.0)
    }
}
