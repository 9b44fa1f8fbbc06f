//! The data of a replay, whatever the backend: its element types, where it lies, and what it must turn out to be.

mod checks;
mod element;
mod pattern;
mod pool;

pub(crate) use checks::Checks;
use commtrace_model::Transfer;
use commtrace_schemas::ReduceOp;
pub(crate) use element::{Element, PREMUL_FACTOR, Wire};
pub(crate) use pattern::{PERIOD, Patterns, ReducedValues, Span, mix};
pub(crate) use pool::{Place, Pool};

/// Why no backend can run an op, if none can.
pub(crate) fn refuses(transfer: &Transfer) -> Option<String> {
    let (dtype, reduction) = (transfer.dtype, transfer.reduction?);
    let bitwise = matches!(reduction, ReduceOp::Band | ReduceOp::Bor | ReduceOp::Bxor);
    let possible = Element::of(dtype).is_some_and(|element| !(bitwise && element.is_float()));
    (!possible).then(|| format!("{dtype} cannot be reduced with {reduction}"))
}

/// For each position, where the part of the input for it begins and how many elements it has, if there are parts.
pub(crate) fn in_shares(transfer: &Transfer) -> impl Iterator<Item = (u64, u64)> {
    end_to_end((0..transfer.size).map(|to| transfer.sent_to(to)))
}

/// The same for the part of the output that comes from each position.
pub(crate) fn out_shares(transfer: &Transfer) -> impl Iterator<Item = (u64, u64)> {
    end_to_end((0..transfer.size).map(|from| transfer.received_from(from)))
}

fn end_to_end(counts: impl Iterator<Item = u64>) -> impl Iterator<Item = (u64, u64)> {
    counts.scan(0, |start, count| Some((std::mem::replace(start, *start + count), count)))
}
