//! Stands in for the job's kernels, with one that watches the device's clock.
//!
//! On a busy stream, a gap begins when the kernel does. On an idle one it begins when the host launches it, as it was
//! measured: where processes share a GPU, a kernel may wait milliseconds for its turn, and the gap holds that wait
//! already. So the kernel is told the host's time. It keeps the least difference that it has seen between the two
//! clocks, which it lets rise a little faster than clocks drift.

use std::ffi::CStr;

use commtrace_schemas::shard::now_ns;

use super::cuda::{Buffer, Context, Kernel, Result, Stream, ptx};

const PTX: &CStr = ptx(concat!(include_str!("compute.ptx"), "\0"));

/// What a kernel takes to start and to end.
const OVERHEAD_NS: u64 = 3_000;
/// The same in a graph.
const NODE_OVERHEAD_NS: u64 = 1_000;

pub(super) struct Computer {
    kernel: Kernel,
    in_graph: Kernel,
    clock: Buffer,
}

impl Computer {
    pub fn new(context: &Context, stream: Stream) -> Result<Self> {
        let [kernel, in_graph] = context.load(PTX, [c"compute", c"compute_in_graph"])?;
        let this = Self { kernel, in_graph, clock: Buffer::zeroed(16, stream)? };
        // A first launch loads its kernel, which waits for the whole device. The rest set the clock.
        // SAFETY: the clock holds 0 so far.
        unsafe { this.capture(this.clock.address, stream) }?;
        for _ in 0..4 {
            stream.synchronize()?;
            this.launch(0, stream)?;
        }
        Ok(this)
    }

    pub fn launch(&self, ns: u64, stream: Stream) -> Result<()> {
        let given_ns = if stream.is_idle()? { now_ns() } else { 0 };
        // SAFETY: these are the kernel's arguments, and it touches the clock's 16 bytes only.
        unsafe { self.kernel.launch(1, [ns.saturating_sub(OVERHEAD_NS), given_ns, self.clock.address], stream) }
    }

    /// Puts a gap into the graph that `stream` is captured into.
    ///
    /// # Safety
    /// Whenever that runs, the device must have the gap's time in ns at `address`.
    pub unsafe fn capture(&self, address: u64, stream: Stream) -> Result<()> {
        // SAFETY: these are the kernel's arguments, and it reads those 8 bytes only.
        unsafe { self.in_graph.launch(1, [address, NODE_OVERHEAD_NS], stream) }
    }
}
