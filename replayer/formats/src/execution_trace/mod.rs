//! torch's Execution Trace, which PARAM replays and from which Chakra starts: a tree of nodes for each rank.

mod nodes;
mod read;
mod write;

pub(crate) use read::{Reader, parse};
pub use write::{Export, file_name, is_file_name};

const GROUPS: &str = "## process_group:init ##";
