//! Records of what a rank's host and GPU did between its calls.

use crate::{Frame, HostSpanKind, ThreadId, Throttle};

records! {
    /// Time that a thread spent outside the recorded calls. It can come after later calls.
    HostSpan {
        /// A garbage collection, which stops all threads, a wait for input, a compilation, samples of the stack, or a
        /// wait for work. That is `idle`, and the ops that its thread issues meanwhile are part of it.
        kind: HostSpanKind,
        /// When it began, on the rank's clock. For samples, when the first was taken.
        start_ns: u64,
        /// How long it took. For samples, the time that they stand for.
        duration_ns: u64,
        ..
        /// The thread.
        thread: ThreadId,
        /// Where it was: the innermost frame of a library, if any, and then the job's own innermost.
        frames: Vec<Frame>,
    }

    /// The GPU's clocks at this time. They hold until the next such record.
    GpuClocks {
        /// The clock of its multiprocessors.
        sm_mhz: u32,
        ..
        /// The highest that this can be.
        max_sm_mhz: Option<u32>,
        /// The clock of its memory.
        memory_mhz: Option<u32>,
        /// Its temperature.
        celsius: Option<u32>,
        /// What holds them down.
        throttle: Vec<Throttle>,
    }
}
