//! Findings and statistics about a job. Everything here is a pure function of the job and its plan.

pub mod bandwidth;
pub mod findings;
pub mod minimize;
mod quantile;
mod ranks;
pub mod replay;
pub mod steps;
pub mod summary;

pub use ranks::fold_ranks;
