//! Drops what would be most of a short tail's bytes: most of torch's own frames, and old calls that created other ranks'
//! groups.

use std::sync::Arc;

use commtrace_model::{Call, History, Job, Kept};
use commtrace_schemas::Frame;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

pub fn slim(mut job: Job, keeps_bystanders: bool) -> Job {
    if !keeps_bystanders {
        job = Job::build(job.run.clone(), job.groups.values(), job.ranks.par_iter(), |builder, history| {
            without_bystanders(&job, history).map_or_else(|| history.clone(), |kept| builder.select(history, &kept))
        });
    }
    // Each stack stays in the map, so that no other takes its address.
    let mut shorter = FxHashMap::default();
    for frames in job.ranks.iter_mut().flat_map(|history| history.data_mut().stacks.values_mut()) {
        let (_, short) = shorter.entry(frames.as_ptr()).or_insert_with(|| (Arc::clone(frames), without_inner(frames)));
        *frames = Arc::clone(short);
    }
    job
}

/// `None` if it has no such calls. Those from before a cut have no times.
fn without_bystanders(job: &Job, history: &History) -> Option<Kept> {
    let is_foreign = |pg_id| job.groups.contains_key(&pg_id) && job.position(pg_id, history.rank).is_none();
    let is_old = |call: &Call<'_>| call.t_ns().is_none() && call.new_group().is_some_and(is_foreign);
    let creations = history.calls.creations.rows().iter().flat_map(|row| history.calls.range(row.calls()));
    let old = Vec::from_iter(creations.filter(is_old).map(|call| call.id.index()));
    (!old.is_empty()).then(|| Kept::without(history, old))
}

/// Keeps the job's own frames, and one for each file that the call went through after the last of them.
fn without_inner(frames: &[Frame]) -> Arc<[Frame]> {
    let (site, mut files) = (frames.iter().position(|frame| !frame.internal), FxHashSet::default());
    let is_kept = |&(at, frame): &(usize, &Frame)| {
        site.is_none_or(|site| !frame.internal || (at < site && files.insert(frame.file.clone())))
    };
    frames.iter().enumerate().filter(is_kept).map(|(_, frame)| frame.clone()).collect()
}
