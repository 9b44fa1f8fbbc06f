//! Lays out a rank's buffers before it runs.
//!
//! A queue runs one launch at a time, so all its launches can share one stretch of memory. The pool is those
//! stretches end to end, each as large as its queue's largest launch.

use commtrace_model::LaunchId;
use commtrace_schemas::OpKind;
use smallvec::SmallVec;

use crate::script::{Item, Script};

/// What torch's allocator aligns to.
const ALIGNMENT: u64 = 512;

/// Where an op's input and output begin in the pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub input: u64,
    pub output: u64,
}

pub(crate) struct Pool {
    pub bytes: u64,
    /// By launch, and then by item.
    places: Vec<SmallVec<[Place; 1]>>,
}

impl Pool {
    /// With `in_place`, an op whose input and output shared memory in the job has them do so again.
    pub fn new(script: &Script, in_place: bool) -> Self {
        let mut stretches = vec![0; script.program.queues];
        let mut places = Vec::<SmallVec<[Place; 1]>>::with_capacity(script.launches.len());
        for (launch, batch) in script.program.launches.iter().zip(&script.launches) {
            let mut end = 0;
            places.push(batch.items.iter().map(|item| place(item, in_place, &mut end)).collect());
            stretches[launch.queue.index()] = end.max(stretches[launch.queue.index()]);
        }
        let mut bytes = 0u64;
        for stretch in &mut stretches {
            (*stretch, bytes) = (bytes, bytes.saturating_add(*stretch));
        }
        for (launch, places) in script.program.launches.iter().zip(&mut places) {
            let start = stretches[launch.queue.index()];
            places.iter_mut().for_each(|p| {
                *p = Place { input: start.saturating_add(p.input), output: start.saturating_add(p.output) }
            });
        }
        Self { bytes: bytes.max(ALIGNMENT), places }
    }

    pub fn places(&self, launch: LaunchId) -> &[Place] {
        &self.places[launch.index()]
    }
}

/// Puts an op's buffers at `end`, and moves that on. Even an empty buffer has room, which a barrier uses.
fn place(item: &Item, in_place: bool, end: &mut u64) -> Place {
    let (transfer, size) = (&item.transfer, item.transfer.element_bytes());
    let mut take = |count: u64| {
        let count = count.max(item.split_bounds.map_or(0, |bounds| bounds.capacity(transfer.size)));
        let bytes = count.saturating_mul(size).max(item.room).clamp(1, u64::MAX / 2).next_multiple_of(ALIGNMENT);
        std::mem::replace(end, end.saturating_add(bytes))
    };
    match transfer.kind {
        OpKind::AllReduce | OpKind::Broadcast | OpKind::Reduce | OpKind::AllGather if in_place && transfer.in_place => {
            let output = take(transfer.out_count);
            Place { input: output + transfer.out_offset(transfer.position) * size, output }
        }
        OpKind::ReduceScatter if in_place && transfer.in_place => {
            let input = take(transfer.in_count);
            Place { input, output: input + transfer.in_offset(transfer.position) * size }
        }
        _ => Place { input: take(transfer.in_count), output: take(transfer.out_count) },
    }
}
