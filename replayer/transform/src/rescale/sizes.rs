//! Changes the size of every message by one factor.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{Op, OpKind, PgId, Rank, Record, Trace};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::collective::sum;
use super::{Rescaled, derived};

/// Multiplies each rank's part of each op by `factor`, and rounds up.
///
/// Parts that were equal stay so, and parts that differed still do. So ranks agree on an op exactly if they did before,
/// and a hang over a size is kept.
pub fn scale_sizes(trace: Trace, factor: f64) -> Rescaled {
    let sizes: FxHashMap<PgId, u64> =
        trace.groups.iter().map(|group| (group.pg_id, group.ranks.len() as u64)).collect();
    let parts_of = |rank| {
        let mut parts = BTreeSet::new();
        trace.for_each_record(Rank(rank), |entry| {
            if let Record::Op(mut op) = entry.record {
                for_each_part(&mut op, &sizes, |part| _ = parts.insert(*part));
            }
        });
        parts
    };
    let parts = (0..trace.run.world_size).into_par_iter().map(parts_of).reduce(BTreeSet::new, |a, b| &a | &b);
    let (mut scaled, mut last) = (BTreeMap::new(), 0u64);
    for part in parts.into_iter().filter(|&part| part > 0) {
        // The slack keeps a tenth of 30 from being rounded up to 4.
        last = ((part as f64 * factor * (1.0 - 1e-12)).ceil() as u64).max(last.saturating_add(1));
        scaled.insert(part, last);
    }
    let assumption = format!(
        "every message is {factor} times its recorded size, rounded up so that none is empty and sizes that differed \
         still do; the gaps stay as recorded"
    );
    let (run, groups) = (trace.run.clone(), trace.groups.clone());
    let read = move |rank| {
        let mut entries = trace.read_rank(rank);
        for entry in &mut entries {
            if let Record::Op(op) = &mut entry.record {
                for_each_part(op, &sizes, |part| *part = scaled.get(part).copied().unwrap_or(*part));
            }
        }
        entries
    };
    Rescaled {
        trace: derived(run, ("sizes_scaled_by", factor.to_string()), groups, read),
        assumptions: vec![assumption],
    }
}

/// Visits what an op has for each rank, and makes its counts the sums of what `visit` leaves. A count that cannot be,
/// as one that does not divide among the ranks, is left alone.
fn for_each_part(op: &mut Op, sizes: &FxHashMap<PgId, u64>, mut visit: impl FnMut(&mut u64)) {
    use OpKind::*;
    let size = sizes.get(&op.key.pg_id).copied().unwrap_or(1).max(1);
    let kind = op.like.filter(|_| op.kind == Custom).unwrap_or(op.kind);
    let input = (matches!(kind, ReduceScatter | AllToAll | Scatter), &mut op.in_count, &mut op.in_splits);
    let output = (matches!(kind, AllGather | AllToAll | Gather), &mut op.out_count, &mut op.out_splits);
    for (is_divided, count, splits) in [input, output] {
        let (Some(count), parts) = (count, if is_divided { size } else { 1 }) else { continue };
        if is_divided && !splits.is_empty() {
            if sum(splits) == *count {
                splits.iter_mut().for_each(&mut visit);
                *count = sum(splits);
            }
        } else if count.is_multiple_of(parts) {
            let mut part = *count / parts;
            visit(&mut part);
            *count = part.saturating_mul(parts);
        }
    }
}
