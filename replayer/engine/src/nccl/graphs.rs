//! CUDA graphs. Each is captured at its first launch.

use std::ptr::null_mut;

use commtrace_model::QueueId;
use commtrace_schemas::GraphId;
use cudarc::driver::sys::{self, CUstreamCaptureMode};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::cuda::{Buffer, Handle, Result, Stream, driver};

/// What makes two launches alike: the graph, the queue whose buffers it uses, and how many of its ops and gaps are replayed.
pub(super) type Shape = (GraphId, QueueId, usize, usize);

pub(super) const GAP_BYTES: u64 = size_of::<u64>() as u64;

struct Graph {
    ready: Handle<sys::CUgraphExec_st>,
    /// The times of its gaps differ between launches, so its kernels read them from the device.
    gaps_ns: Vec<u64>,
    /// Those times, and after them a note of when the first gap began.
    on_device: Buffer,
}

/// Addresses on the device, which hold for as long as their graph lives.
#[derive(Clone, Copy)]
pub(super) struct Addresses {
    pub gaps: u64,
    pub note: u64,
}

impl Addresses {
    fn of(buffer: &Buffer, gaps: usize) -> Self {
        Self { gaps: buffer.address, note: buffer.address + gaps as u64 * GAP_BYTES }
    }
}

#[derive(Default)]
pub(super) struct Graphs(Mutex<FxHashMap<Shape, Graph>>);

impl Graphs {
    /// `body` queues the graph's work, beginning and ending on `stream`. It is called only to capture it.
    pub fn prepare(
        &self,
        shape: Shape,
        gaps_ns: impl Iterator<Item = u64> + Clone,
        stream: Stream,
        body: impl FnOnce(Addresses) -> Result<()>,
    ) -> Result<Addresses> {
        // A capture can hang, and so must not hold the lock that `destroy` needs.
        let is_new = !self.0.lock().contains_key(&shape);
        if is_new {
            let graph = Graph::capture(shape.3, stream, body)?;
            self.0.lock().insert(shape, graph);
        }
        let mut graphs = self.0.lock();
        let graph = graphs.get_mut(&shape).ok_or("the run is over")?;
        if !graph.gaps_ns.iter().copied().eq(gaps_ns.clone()) {
            graph.gaps_ns = gaps_ns.collect();
            let bytes = Vec::from_iter(graph.gaps_ns.iter().chain([&0]).flat_map(|ns| ns.to_ne_bytes()));
            graph.on_device.enqueue_write(&bytes, stream)?;
        }
        Ok(Addresses::of(&graph.on_device, shape.3))
    }

    pub fn launch(&self, shape: Shape, stream: Stream) -> Result<()> {
        let graphs = self.0.lock();
        let Graph { ready, .. } = graphs.get(&shape).ok_or("the run is over")?;
        // SAFETY: a graph is destroyed only under the lock that is held here.
        unsafe { driver!(cuGraphLaunch(ready.0, stream.raw().cast())) }
    }

    /// NCCL does not let go of a communicator while a graph uses it. One that is running is freed when it ends.
    pub fn destroy(&self) {
        for (_, Graph { ready, .. }) in self.0.lock().drain() {
            // SAFETY: nothing else holds the handle. The process is about to exit, so a failure changes nothing.
            let _ = unsafe { sys::cuGraphExecDestroy(ready.0) };
        }
    }
}

impl Graph {
    fn capture(gaps: usize, stream: Stream, body: impl FnOnce(Addresses) -> Result<()>) -> Result<Self> {
        let (mut graph, mut ready) = (null_mut(), null_mut());
        let on_device = Buffer::zeroed((gaps + 1) * GAP_BYTES as usize, stream)?;
        // SAFETY: the stream is never destroyed, each call writes one handle, and the graph is not used again.
        unsafe {
            // In any other mode, the thread that reads completions would break the capture.
            driver!(cuStreamBeginCapture_v2(stream.raw().cast(), CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            body(Addresses::of(&on_device, gaps)).and(driver!(cuStreamEndCapture(stream.raw().cast(), &mut graph)))?;
            driver!(cuGraphInstantiateWithFlags(&mut ready, graph, 0))?;
            driver!(cuGraphDestroy(graph))?;
        }
        Ok(Self { ready: Handle(ready), gaps_ns: Vec::new(), on_device })
    }
}
