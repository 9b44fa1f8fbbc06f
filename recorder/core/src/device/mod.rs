//! What the recorder asks of a GPU's driver, and how it learns when work has completed there.

mod clock;
mod cuda;
mod cuda_graph;
mod gpu_clocks;
mod library_events;
mod markers;
mod network;
mod poll;
mod readings;
mod twin;

pub use cuda::Cuda;
pub use library_events::{CaptureGuard, LibraryEvent};
pub use markers::Stamp;
pub(crate) use markers::{Exchange, Markers, Purpose, Signal};
pub use network::{Connection, Connections, Counters};
pub use twin::Twin;
pub(crate) use twin::{Probe, Probes, Turn};

use std::sync::Arc;

use crate::SyncTarget;

/// A stream, by the driver's handle. Handle 0 is the device's default stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    pub device: u32,
    pub handle: usize,
}

/// An event of the recorder's own or of the library's, by the driver's handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub usize);

/// The handles that these methods take are ones that the job is using at that moment. `None` stands for any error.
pub trait Driver: Send + Sync {
    /// A device's model and UUID.
    fn identify(&self, device: u32) -> Option<(String, String)>;
    fn priority(&self, stream: usize) -> Option<i32>;
    /// The id of the capture that a stream is in.
    fn capture(&self, stream: usize) -> Option<u64>;
    /// The graph that a stream is being captured into, and the nodes in it that its next work would follow.
    fn frontier(&self, _stream: usize) -> Option<(usize, Vec<usize>)> {
        None
    }
    /// Copies a graph that is being captured, and gives the copy an event behind each of these sets of nodes.
    fn copy_graph(&self, _device: u32, _graph: usize, _points: &[&[usize]]) -> Option<Box<dyn GraphCopy>> {
        None
    }
    /// Sets an event to the end of a stream's queue: `spare` if there is one, else a new one, which is `timed` or not.
    fn mark(&self, stream: Stream, spare: Option<Event>, timed: bool) -> Option<Event>;
    /// Whether the stream has reached the event. It must not disturb a capture on another thread.
    fn reached(&self, device: u32, event: Event) -> Option<bool>;
    /// The time from one timed event that has been reached to another, which may be the earlier. Likewise.
    fn elapsed_ns(&self, device: u32, from: Event, to: Event) -> Option<i64>;
    /// The bytes in use on a device that the job has opened, by all processes. Likewise.
    fn used_memory(&self, device: u32) -> Option<u64>;
    /// Blocks until `target` has completed, and says whether it did so without an error.
    fn synchronize(&self, target: SyncTarget) -> bool;
    /// Runs calls of CUDA's driver in a device's context, where they disturb no capture.
    fn run_in(&self, _device: u32, _body: &mut dyn FnMut() -> Result<(), String>) -> Result<(), String> {
        Err("its driver is not CUDA's".to_owned())
    }
    /// The end of a stream's queue, also in a capture.
    fn fence(&self, _stream: Stream) -> Option<Arc<dyn Fence>> {
        None
    }
}

/// A point in a stream that others can be made to wait for.
pub trait Fence: Send + Sync {
    fn hold(&self, stream: usize);
}

/// What [`Driver::copy_graph`] gives. No method disturbs a capture.
pub trait GraphCopy: Send + Sync {
    fn nodes(&self) -> usize;
    /// The timed event at a point, unless that has no nodes. It lives as long as this value.
    fn event(&self, point: usize) -> Option<Event>;
    /// Returns the handle by which it is launched, the first time that this is called.
    fn instantiate(&self, stream: Stream) -> Option<usize>;
    /// Notes where a launch of it ends, and makes a stream wait for that.
    fn mark_end(&self, stream: Stream);
    fn hold(&self, stream: Stream);
    /// Frees all but the events.
    fn destroy(&self);
}
