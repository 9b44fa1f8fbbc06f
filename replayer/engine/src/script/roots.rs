//! Which ranks make the ids under which NCCL's ranks meet. As in torch, a large communicator has several such roots, so
//! that no one rank has to hear from all the others.

use std::collections::BTreeMap;

use commtrace_model::{CommKind, Plan};

use crate::protocol::Root;

/// torch's variable, and its default.
const RANKS_PER_ROOT: (&str, usize) = ("TORCH_NCCL_RANKS_PER_ROOT", 128);

pub(super) fn by_rank(plan: &Plan, settings: Option<&BTreeMap<String, String>>, is_prewired: bool) -> Vec<Vec<Root>> {
    let asked = settings.and_then(|settings| settings.get(RANKS_PER_ROOT.0)?.parse().ok());
    let ranks_per_root = asked.filter(|&count| count > 0).unwrap_or(RANKS_PER_ROOT.1);
    let mut created = super::created_comms(plan);
    for child in plan.splits.values().flat_map(|split| &split.children).filter(|_| !is_prewired) {
        created.remove(child);
    }
    let mut roots = vec![Vec::new(); plan.programs.len()];
    for (id, comm) in created.into_iter().map(|id| (id, plan.comm(id))) {
        let size = comm.ranks.len();
        let count = if comm.kind == CommKind::Group { size.div_ceil(ranks_per_root) } else { 1 };
        for index in 0..count {
            // NCCL gives each root an even share of the ranks, the larger shares first.
            let first = index * (size / count) + index.min(size % count);
            roots[comm.ranks[first].index()].push(Root { comm: id, index });
        }
    }
    roots
}
