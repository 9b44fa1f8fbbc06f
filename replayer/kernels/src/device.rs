//! The fingerprint of a tensor on a GPU, by one kernel and without a sync.
//!
//! The kernel's blocks add to a *slot* in the device's memory. The last to do so empties the slot again, and appends what
//! it held to a ring in the host's memory, which the host reads when it likes. So a launch needs nothing before it or
//! after it, and one that is captured in a graph reports each time that it runs.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::Fingerprint;
use commtrace_schemas::fingerprint::{PRIME, multiply, weight};
use cudarc::driver::sys;

use crate::format::{Format, Tally};
use crate::host::{INVERSE, montgomery_weight};
use crate::view::Dim;
use crate::{Kernel, Result, View, driver};

/// Each takes 64 bytes on the device.
pub const SLOTS: u32 = 1 << 17;
/// The reports that can wait for the host. At 2 µs a kernel, they last for 130 ms.
const RING: u64 = 1 << 16;
const MOST_DIMS: usize = 12;
/// A block reads a tile at a time, in which each of its threads has four vectors of 16 bytes.
const THREADS: u64 = 256;
const TILE: u64 = 4 * 16 * THREADS;
const BLOCKS_A_PROCESSOR: u64 = 4;
/// Spreads a report's words over its seal.
const SEAL: u64 = 0x9e37_79b9_7f4a_7c15;

/// The kernel's argument, which `fingerprint.ptx` reads by these offsets.
#[repr(C)]
struct Arguments {
    /// For a contiguous tensor, a multiple of 16. The tensor is the bytes from `begin` to `end`.
    address: u64,
    begin: u64,
    end: u64,
    unit: u64,
    width: u64,
    signs: u64,
    is_twos_complement: u64,
    last_finite: u64,
    infinity: u64,
    has_unsigned_zero: u64,
    /// The weight of the distance between one block's tiles.
    carry: u64,
    slot: u64,
    ring: u64,
    /// 0 for a contiguous tensor.
    dim_count: u64,
    dims: [Dim; MOST_DIMS],
}

/// The kernel, loaded on one device for good.
pub struct Scanner {
    kernel: Kernel,
    blocks: u64,
    carry: u64,
    ring: &'static [[AtomicU64; 8]],
    read: AtomicU64,
}

/// What one run of the kernel has found.
pub struct Report {
    pub slot: u32,
    /// How many runs with that slot came before.
    pub run: u32,
    /// Whether the ring has lost reports before this one.
    pub follows_gap: bool,
    tally: Tally,
}

impl Report {
    /// `view` is the one that the kernel was launched with.
    pub fn fingerprint(&self, view: &View) -> Fingerprint {
        // The kernel counts places from before the tensor, and 256 to the power of `PRIME - 1` is 1.
        let hash =
            if lead(view) == 0 { self.tally.hash } else { multiply(self.tally.hash, weight(PRIME - 1 - lead(view))) };
        Format::of(view.dtype).fingerprint(Tally { hash, ..self.tally }, !view.is_contiguous())
    }
}

fn lead(view: &View) -> u64 {
    if view.is_contiguous() { view.address % 16 } else { 0 }
}

fn ptx(blocks: u64) -> String {
    let table = |name: &str, weights: Vec<u64>| {
        let weights = Vec::from_iter(weights.into_iter().map(|bytes| montgomery_weight(bytes).to_string()));
        format!(".global .align 8 .u64 {name}[{}] = {{{}}};\n", weights.len(), weights.join(", "))
    };
    let word_offsets = (0..8).map(|word| word / 2 * 16 * THREADS + word % 2 * 8);
    let mut text = table("thread_weights", (0..THREADS).map(|thread| 16 * thread).collect())
        + &table("block_weights", (0..blocks).map(|block| TILE * block).collect())
        + &table("word_weights", word_offsets.clone().collect())
        + include_str!("fingerprint.ptx");
    for (word, offset) in word_offsets.enumerate() {
        text = text.replace(&format!("$WEIGHT{word}"), &montgomery_weight(offset).to_string());
    }
    let constants =
        [("$PRIME", PRIME), ("$INVERSE", INVERSE), ("$SEAL", SEAL), ("$SLOTS", SLOTS.into()), ("$RING", RING)];
    constants.into_iter().fold(text, |text, (name, value)| text.replace(name, &format!("{value:#x}")))
}

impl Scanner {
    /// Loads it into the thread's context, which may wait for all the work on that device.
    pub fn load() -> Result<Self> {
        const PORTABLE_AND_MAPPED: u32 = 3;
        let (mut device, mut processors, mut memory) = (0, 0, null_mut());
        let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        // SAFETY: each call writes one value. The memory is as large as the slice, is zeroed, and is never freed.
        let ring = unsafe {
            driver!(cuCtxGetDevice(&mut device))?;
            driver!(cuDeviceGetAttribute(&mut processors, count, device))?;
            driver!(cuMemHostAlloc(&mut memory, RING as usize * size_of::<[u64; 8]>(), PORTABLE_AND_MAPPED))?;
            memory.cast::<[u64; 8]>().write_bytes(0, RING as usize);
            std::slice::from_raw_parts(memory.cast(), RING as usize)
        };
        let blocks = processors.max(1) as u64 * BLOCKS_A_PROCESSOR;
        let [kernel] = Kernel::load(&ptx(blocks), [c"fingerprint"])?;
        Ok(Self { kernel, blocks, carry: montgomery_weight(blocks * TILE), ring, read: 0.into() })
    }

    /// Whether the kernel can read such a tensor.
    pub fn takes(view: &View) -> bool {
        view.dims.len() <= MOST_DIMS && view.address.is_multiple_of(view.unit)
    }

    /// # Safety
    ///
    /// The kernel must [take](Self::takes) the view, which is not empty, and is on this device until the stream is past
    /// the kernel. The stream must be live, and the slot less than [`SLOTS`] and in use by no other kernel.
    pub unsafe fn launch(&self, view: &View, slot: u32, stream: *mut c_void) -> Result<()> {
        let (format, begin) = (Format::of(view.dtype), lead(view));
        let mut arguments = Arguments {
            address: view.address - begin,
            begin,
            end: begin + view.bytes(),
            unit: view.unit,
            width: format.width.into(),
            signs: format.signs(),
            is_twos_complement: format.is_twos_complement().into(),
            last_finite: format.last_finite,
            infinity: format.infinity,
            has_unsigned_zero: format.has_unsigned_zero.into(),
            carry: self.carry,
            slot: slot.into(),
            ring: self.ring.as_ptr() as u64,
            dim_count: if view.is_contiguous() { 0 } else { view.dims.len() as u64 },
            dims: std::array::from_fn(|at| view.dims.get(at).copied().unwrap_or_default()),
        };
        let blocks = arguments.end.div_ceil(TILE).min(self.blocks) as u32;
        // SAFETY: this is the kernel's argument, and the caller vouches for the memory.
        unsafe { self.kernel.launch_grid(blocks, THREADS as u32, &mut [(&raw mut arguments).cast()], stream) }
    }

    /// The next report, if it has come. One thread at a time may ask.
    pub fn next_report(&self) -> Option<Report> {
        const FURTHEST: u64 = 1 << 32;
        let next = self.read.load(Relaxed);
        let [seal, words @ ..] = self.ring[(next % RING) as usize].each_ref().map(|word| word.load(Relaxed));
        // The words arrive in any order. Only all of one report's give its number back.
        let sum = words.iter().fold(0u64, |sum, &word| sum.wrapping_add(word).wrapping_mul(SEAL));
        let ahead = seal.wrapping_sub(sum).wrapping_sub(next + 1);
        (ahead < FURTHEST && ahead.is_multiple_of(RING)).then_some(())?;
        self.read.store(next + ahead + 1, Relaxed);
        let [tag, low, high, max_key, nan, pos_inf, neg_inf] = words;
        let hash = ((u128::from(low) + (u128::from(high) << 32)) % u128::from(PRIME)) as u64;
        let tally = Tally { hash, max_key, nan, pos_inf, neg_inf };
        Some(Report { slot: tag as u32, run: (tag >> 32) as u32, follows_gap: ahead > 0, tally })
    }
}
