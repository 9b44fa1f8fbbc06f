//! What torch's three formats have in common: its names, its arguments, and how one op shows as several events.

pub mod facts;
pub mod layers;
pub mod names;
pub mod profile;
mod waits;

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use commtrace_schemas::MAX_RANKS;
use serde::Deserialize;

use crate::capture::{Capture, Listing};
use crate::members::{self, Members};
use crate::sources::values::Whole;

pub const RECORD: &str = "record_param_comms";

/// Whether an event of this name can have to do with communication or with steps.
pub fn may_matter(name: &str) -> bool {
    name == RECORD
        || name.starts_with("c10d::")
        || name.starts_with("_c10d_functional::")
        || names::annotation(name).is_some()
        || profile::Profile::is_step(name)
}

/// Whether an event's JSON has to be parsed. Most has no word of a name that matters, of a kernel's launch or of the list
/// of groups, and no escape that could hide one. An empty text stands for one that was too long.
pub fn is_worth_parsing(json: &str) -> bool {
    static WORDS: LazyLock<AhoCorasick> = LazyLock::new(|| {
        let calls = ["_param_comms", "c10d::", "_c10d_functional::", "ccl", "gloo:", "mpi:", "ucc:"];
        let others = ["ProfilerStep#", "Optimizer.step#", "Launch", "## process_group", r"\u00"];
        let words = calls.iter().chain(&others);
        AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(words).expect("the words are few")
    });
    json.is_empty() || WORDS.is_match(json)
}

/// A group as `distributedInfo` and `## process_group:init ##` list it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct GroupConfig {
    pg_name: String,
    pg_desc: Option<String>,
    backend_config: String,
    backend_id: Whole,
    /// Empty for the whole world.
    ranks: Vec<u32>,
    #[serde(alias = "pg_size")]
    group_size: Whole,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DistributedInfo {
    rank: Whole,
    world_size: Whole,
    backend: String,
    nccl_version: Option<String>,
    pg_config: Vec<GroupConfig>,
}

impl DistributedInfo {
    /// Returns the default group's libraries.
    pub fn add_to(self, capture: &mut Capture) -> Vec<String> {
        (capture.rank, capture.world_size) =
            (self.rank.get().filter(|&rank| rank < MAX_RANKS), self.world_size.0.and_then(members::size));
        capture.process.versions.extend(self.nccl_version.map(|version| ("nccl".to_owned(), version)));
        add_groups(self.pg_config, capture);
        backends(&self.backend)
    }
}

pub fn add_groups(configs: Vec<GroupConfig>, capture: &mut Capture) {
    for config in configs {
        let world = config.group_size.0.and_then(members::size).filter(|_| config.ranks.is_empty());
        capture.world_size = capture.world_size.or(world);
        let members = world.map(Members::all).or_else(|| Members::of(&config.ranks));
        capture.listings.extend(members.map(|members| Listing {
            backends: backends(&config.backend_config),
            name: config.pg_name,
            description: config.pg_desc,
            members,
            handle: config.backend_id.get(),
            last_issued: None,
        }));
    }
}

/// From `cpu:gloo,cuda:nccl`.
fn backends(config: &str) -> Vec<String> {
    let libraries = config.split(',').filter_map(|part| part.rsplit(':').next());
    libraries.filter(|name| !["", "undefined"].contains(name)).map(names::backend).collect()
}
