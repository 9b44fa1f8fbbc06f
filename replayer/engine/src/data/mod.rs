//! The data of a replay, whatever the backend: its element types, where it lies, and what it must turn out to be.

mod element;
mod pattern;
mod pool;

use commtrace_plan::Transfer;
use commtrace_schemas::ReduceOp;
pub(crate) use element::{Element, PREMUL_FACTOR, Wire};
pub(crate) use pattern::{PERIOD, Patterns, Span};
pub(crate) use pool::{Place, Pool};

/// Why no backend can run an op, if none can.
pub(crate) fn refuses(transfer: &Transfer) -> Option<String> {
    let (dtype, reduction) = (transfer.dtype, transfer.reduction?);
    let bitwise = matches!(reduction, ReduceOp::Band | ReduceOp::Bor | ReduceOp::Bxor);
    let possible = Element::of(dtype).is_some_and(|element| !(bitwise && element.is_float()));
    (!possible).then(|| format!("{dtype} cannot be reduced with {reduction}"))
}
