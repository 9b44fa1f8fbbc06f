//! Stands in for the job's kernels, with one that watches the device's clock.
//!
//! On a busy stream, a gap begins when the kernel does. On an idle one it begins when the host launches it, as it was
//! measured: where processes share a GPU, a kernel may wait milliseconds for its turn, and the gap holds that wait
//! already. So the kernel is told the host's time. It keeps the least difference that it has seen between the two
//! clocks, which it lets rise a little faster than clocks drift.
//!
//! The same holds for a graph's first gap, which also has the launch's own delay in it. A kernel in a graph cannot be told
//! anything, so one before the graph leaves a note of the time for it.

use commtrace_schemas::shard::now_ns;

use super::cuda::{Buffer, Kernel, Result, Stream};

/// What a kernel takes to start and to end.
const OVERHEAD_NS: u64 = 3_000;
/// The same in a graph.
const NODE_OVERHEAD_NS: u64 = 1_000;
/// A time slice's round is 1.5% shorter between these kernels than between a job's, whose state takes longer to swap. So a
/// gap that ended late in a slice would miss it and cost a whole round, while one that ends early only waits for its peers.
/// A gap is therefore shortened by twice that share, and by at most a quarter of a slice.
const SLICED_SHARE: u64 = 32;
const MOST_SLICED_NS: u64 = 500_000;

pub(super) struct Computer {
    kernel: Kernel,
    in_graph: Kernel,
    clock: Buffer,
    is_time_sliced: bool,
}

impl Computer {
    pub fn new(stream: Stream, is_time_sliced: bool) -> Result<Self> {
        let [kernel, in_graph] = Kernel::load(include_str!("compute.ptx"), [c"compute", c"compute_in_graph"])?;
        let this = Self { kernel, in_graph, clock: Buffer::zeroed(16, stream)?, is_time_sliced };
        // A first launch loads its kernel, which waits for the whole device. The rest set the clock.
        // SAFETY: the clock holds 0 so far.
        unsafe { this.capture(this.clock.address, None, stream) }?;
        for _ in 0..4 {
            stream.synchronize()?;
            this.launch(0, stream)?;
        }
        Ok(this)
    }

    /// How long to spin for a gap.
    pub fn shorten(&self, ns: u64) -> u64 {
        if self.is_time_sliced { ns - (ns / SLICED_SHARE).min(MOST_SLICED_NS) } else { ns }
    }

    pub fn launch(&self, ns: u64, stream: Stream) -> Result<()> {
        let ns = self.shorten(ns).saturating_sub(OVERHEAD_NS);
        let given_ns = Self::start_on(stream)?.unwrap_or(0);
        // SAFETY: these are the kernel's arguments, and it touches the clock's 16 bytes only.
        unsafe { self.kernel.launch(1, [ns, given_ns, self.clock.address, 0], stream.raw()) }
    }

    /// The host's time at which a gap would begin on `stream` now, unless that is busy.
    pub fn start_on(stream: Stream) -> Result<Option<u64>> {
        Ok(stream.is_idle()?.then(now_ns))
    }

    /// Makes the next gap that was captured with `note` begin at the host's time `start_ns`.
    ///
    /// # Safety
    /// `note` must be the address of 8 bytes on the device.
    pub unsafe fn leave_note(&self, note: u64, start_ns: u64, stream: Stream) -> Result<()> {
        // SAFETY: these are the kernel's arguments, and it touches the clock and the note only.
        unsafe { self.kernel.launch(1, [0, start_ns, self.clock.address, note], stream.raw()) }
    }

    /// Puts a gap into the graph that `stream` is captured into.
    ///
    /// # Safety
    /// Whenever that runs, the device must have the gap's time in ns at `address`, and 0 or a note at `note`.
    pub unsafe fn capture(&self, address: u64, note: Option<u64>, stream: Stream) -> Result<()> {
        // SAFETY: these are the kernel's arguments, and it touches 8 bytes at each address only.
        unsafe { self.in_graph.launch(1, [address, NODE_OVERHEAD_NS, note.unwrap_or(0)], stream.raw()) }
    }
}
