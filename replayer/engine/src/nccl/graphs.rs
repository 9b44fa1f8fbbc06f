//! CUDA graphs. Each is captured at its first launch.

use std::ptr::null_mut;

use commtrace_model::QueueId;
use commtrace_schemas::GraphId;
use cudarc::driver::sys::{self, CUstreamCaptureMode};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::cuda::{Handle, Result, Stream, check, driver};

/// What makes two launches alike: the graph, the queue whose buffers it uses, and how many of its ops are replayed.
pub(super) type Shape = (GraphId, QueueId, usize);

#[derive(Default)]
pub(super) struct Graphs(Mutex<FxHashMap<Shape, Handle<sys::CUgraphExec_st>>>);

impl Graphs {
    /// `body` queues the graph's work, beginning and ending on `stream`. It is called only to capture it.
    pub fn prepare(&self, shape: Shape, stream: Stream, body: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.0.lock().contains_key(&shape) {
            return Ok(());
        }
        let (mut graph, mut ready) = (null_mut(), null_mut());
        // SAFETY: the stream is never destroyed, each call writes one handle, and the graph is not used again.
        unsafe {
            // In any other mode, the thread that reads completions would break the capture.
            driver!(cuStreamBeginCapture_v2(stream.raw().cast(), CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            body().and(driver!(cuStreamEndCapture(stream.raw().cast(), &mut graph)))?;
            driver!(cuGraphInstantiateWithFlags(&mut ready, graph, 0))?;
            driver!(cuGraphDestroy(graph))?;
        }
        self.0.lock().insert(shape, Handle(ready));
        Ok(())
    }

    pub fn launch(&self, shape: Shape, stream: Stream) -> Result<()> {
        let graphs = self.0.lock();
        let ready = graphs.get(&shape).ok_or("the run is over")?;
        // SAFETY: a graph is destroyed only under the lock that is held here.
        unsafe { driver!(cuGraphLaunch(ready.0, stream.raw().cast())) }
    }

    /// NCCL does not let go of a communicator while a graph uses it. One that is running is freed when it ends.
    pub fn destroy(&self) {
        for (_, ready) in self.0.lock().drain() {
            // SAFETY: nothing else holds the handle. The process is about to exit, so a failure changes nothing.
            let _ = unsafe { sys::cuGraphExecDestroy(ready.0) };
        }
    }
}
