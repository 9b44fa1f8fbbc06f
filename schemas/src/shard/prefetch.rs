//! A hint to the processor, for memory that the job's thread fills and another thread has touched last.

/// How far ahead of a writer the memory is asked for: the next record's, and some of the one after.
const AHEAD: [usize; 2] = [64, 128];

/// Fetches what follows `end` while the job is busy with other things. Otherwise the next lock would wait for it.
#[inline]
pub fn prefetch_after<T>(end: *const T) {
    for line in AHEAD.map(|ahead| end.cast::<u8>().wrapping_add(ahead)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads and writes nothing, and is ignored where there is no memory.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
