//! Text for people. Nothing here computes a result, and nothing prints one.

pub mod bandwidth;
pub mod compare;
mod crowds;
pub mod dashboard;
pub mod findings;
mod kinds;
pub mod replay;
pub mod soak;
mod start_up;
pub mod summary;
mod table;
pub mod time;
pub mod units;
pub mod watch;
pub mod why;

pub use commtrace_analysis::fold_ranks as ranks;
pub use commtrace_schemas::text::plain;
