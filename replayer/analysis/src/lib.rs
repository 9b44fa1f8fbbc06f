//! Findings and statistics about a job. Everything here is a pure function of the job and its plan.

pub mod bandwidth;
pub mod compare;
pub mod conditions;
mod count;
pub mod families;
pub mod findings;
mod hardware;
pub mod idle;
mod intervals;
pub mod kinds;
pub mod minimize;
mod origin;
mod quantile;
pub mod replay;
pub mod soak;
pub mod start_up;
pub mod steps;
pub mod summary;
pub mod tails;
pub mod time;
mod warm_up;
pub mod why;

pub use commtrace_model::{fold_numbers, fold_ranks};
pub use count::{count, list};
