//! Turns one job into another.
//!
//! - [`tail`] cuts off the start, at a point after which the ranks' ops line up.
//! - [`slim`] drops what would be most of a short tail's bytes.
//! - [`shrink`] drops all that a test can do without.
//! - [`rescale`] changes the number of ranks, or the sizes.

pub mod polls;
pub mod rescale;
pub mod shrink;
pub mod slim;
pub mod tail;
