//! Whether each rank has a CPU core. A rank's host thread spins while it waits, so ranks that share a core slow each
//! other by whole time slices. Slurm gives a task one core unless it is asked for more, and mpirun binds to one.

use std::collections::BTreeMap;

use commtrace_analysis::count;
use commtrace_schemas::Rank;
use serde::{Deserialize, Serialize};

/// What a process and its children may run on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// Its affinity, as `0-7,16`. Processes of one host that have the same share those cores.
    allowed: String,
    /// How many of them its control group lets it use at once.
    usable: usize,
}

/// The ranks that outnumber their cores.
pub(crate) struct Crowd {
    pub ranks: usize,
    pub warning: String,
}

impl Cores {
    pub fn own() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap_or_default();
        let usable = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
        Self { allowed: allowed.trim().to_owned(), usable }
    }
}

impl Crowd {
    /// `ranks` is by node, and `place` gives a node's host and cores.
    pub fn of(ranks: &[Vec<Rank>], place: impl Fn(usize) -> (String, Cores)) -> Option<Self> {
        let mut sharing = BTreeMap::<_, usize>::new();
        ranks.iter().enumerate().for_each(|(node, ranks)| *sharing.entry(place(node)).or_default() += ranks.len());
        sharing.retain(|(_, cores), ranks| *ranks > cores.usable);
        let (((host, cores), &here), ranks) = (sharing.first_key_value()?, sharing.values().sum());
        let others = if ranks > here { format!(", and {} more are as short", ranks - here) } else { String::new() };
        let warning = format!(
            "{here} ranks share {} on {host}{others}, so the times hold waits for the CPU; give each rank a core, as \
             with srun --cpus-per-task, mpirun --bind-to none or a container's CPU limit",
            count(cores.usable, "core")
        );
        Some(Self { ranks, warning })
    }
}
