//! The call sites of a job's stacks, worked out once for each distinct stack, when the first is asked for.

use std::sync::{Arc, OnceLock};

use commtrace_schemas::{Rank, Site, StackId};
use rustc_hash::FxHashMap;

use super::{History, Job};

/// By the address of the frames, which ranks share.
#[derive(Clone, Debug, Default)]
pub(super) struct Sites(OnceLock<Arc<FxHashMap<usize, Site>>>);

impl Job {
    pub fn site(&self, rank: Rank, stack: Option<StackId>) -> Option<&Site> {
        let frames = self.rank(rank).stacks.get(&stack?)?;
        self.sites.0.get_or_init(|| Arc::new(of_all(&self.ranks))).get(&frames.as_ptr().addr())
    }
}

fn of_all(ranks: &[History]) -> FxHashMap<usize, Site> {
    let stacks = ranks.iter().flat_map(|history| history.stacks.values());
    let distinct = FxHashMap::from_iter(stacks.map(|frames| (frames.as_ptr().addr(), &**frames)));
    let (addresses, stacks): (Vec<_>, Vec<_>) = distinct.into_iter().unzip();
    addresses.into_iter().zip(Site::of_each(&stacks)).filter_map(|(address, site)| Some((address, site?))).collect()
}
