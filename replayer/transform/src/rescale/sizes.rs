//! Changes the size of every message by one factor.

use commtrace_model::{History, Job};
use commtrace_schemas::{Op, OpKind, PgId};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::collective::sum;

/// Multiplies each rank's part of each op by `factor`, and rounds up.
///
/// Parts that were equal stay so, and parts that differed still do. So ranks agree on an op exactly if they did before,
/// and a hang over a size is kept. Returns what that assumes.
pub fn scale_sizes(job: &mut Job, factor: f64) -> String {
    let sizes = FxHashMap::from_iter(job.groups.iter().map(|(&pg_id, group)| (pg_id, group.ranks.len() as u64)));
    let add_parts = |mut parts: FxHashSet<u64>, history: &History| {
        for id in history.ops.ids() {
            for_each_part(&mut history.op(id).into_owned(), &sizes, |part| _ = parts.insert(*part));
        }
        parts
    };
    let mut parts = Vec::from_par_iter(job.ranks.par_iter().fold(FxHashSet::default, add_parts).flatten_iter());
    parts.sort_unstable();
    parts.dedup();
    let (mut scaled, mut last) = (FxHashMap::default(), 0u64);
    for part in parts.into_iter().filter(|&part| part > 0) {
        // The slack keeps a tenth of 30 from being rounded up to 4.
        last = ((part as f64 * factor * (1.0 - 1e-12)).ceil() as u64).max(last.saturating_add(1));
        scaled.insert(part, last);
    }
    let scale = |op: &mut Op| for_each_part(op, &sizes, |part| *part = scaled.get(part).copied().unwrap_or(*part));
    job.ranks.par_iter_mut().filter(|it| !it.ops.is_empty()).for_each(|it| it.data_mut().ops.change_all(scale));
    job.run.labels.entry("sizes_scaled_by".to_owned()).or_insert(factor.to_string());
    format!(
        "every message is {factor} times its recorded size, rounded up so that none is empty and sizes that differed \
         still do; the gaps stay as recorded"
    )
}

/// Visits what an op has for each rank, and makes its counts the sums of what `visit` leaves. A count that cannot be,
/// as one that does not divide among the ranks, is left alone.
fn for_each_part(op: &mut Op, sizes: &FxHashMap<PgId, u64>, mut visit: impl FnMut(&mut u64)) {
    use OpKind::*;
    let size = sizes.get(&op.key.pg_id).copied().unwrap_or(1).max(1);
    let counts = [op.in_count, op.out_count];
    let input = (matches!(op.kind, ReduceScatter | AllToAll | Scatter), &mut op.in_count, &mut op.in_splits);
    let output = (matches!(op.kind, AllGather | AllToAll | Gather), &mut op.out_count, &mut op.out_splits);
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
    if [op.in_count, op.out_count] != counts {
        op.dims.clear();
    }
}
