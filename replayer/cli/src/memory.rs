//! Makes running out of memory an error with exit code 1, and keeps threads from using up a cap on memory.
//!
//! The process ends on the spot, and runs no destructor. That is as safe as a kill: an output gets its name only once it
//! is whole, and a scratch folder's janitor removes it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, panic, thread};

use mimalloc::MiMalloc;
use rustix::process::{Resource, getrlimit};

/// A thread takes a stack of 2 MiB, and the memory that it works in.
const CAP_A_THREAD: u64 = 64 << 20;
/// glibc gives each thread an arena of its own, which takes 64 MiB of address space however little it holds.
const CAP_AN_ARENA: u64 = 512 << 20;
/// More than a thread's stack or a decompressor's state.
const PROBE_BYTES: usize = 16 << 20;

const SMALL_BYTES: usize = 8 << 10;

#[global_allocator]
static ALLOCATOR: ExitOnFailure = ExitOnFailure;

struct ExitOnFailure;

/// mimalloc is far quicker with small blocks. The system's allocator grows a large one in place and gives it back at
/// once, and it reserves no address space ahead, which a cap would count.
#[inline]
fn is_small(bytes: usize) -> bool {
    static IS_CAPPED: LazyLock<bool> = LazyLock::new(|| cap().is_some());
    bytes <= SMALL_BYTES && !*IS_CAPPED
}

// SAFETY: each method passes its arguments on to the allocator that a block of that size has throughout, and returns
// what that gave or not at all.
unsafe impl GlobalAlloc for ExitOnFailure {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that they need.
        let block = unsafe { if is_small(layout.size()) { MiMalloc.alloc(layout) } else { System.alloc(layout) } };
        or_exit(block, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        let block = unsafe {
            if is_small(layout.size()) { MiMalloc.alloc_zeroed(layout) } else { System.alloc_zeroed(layout) }
        };
        or_exit(block, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above. A block that changes allocators is copied to a new one, which has room for the smaller size.
        let moved = unsafe {
            match [layout.size(), size].map(is_small) {
                [true, true] => MiMalloc.realloc(block, layout, size),
                [false, false] => System.realloc(block, layout, size),
                _ => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                    moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                    self.dealloc(block, layout);
                    moved
                }
            }
        };
        or_exit(moved, size)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { if is_small(layout.size()) { MiMalloc.dealloc(block, layout) } else { System.dealloc(block, layout) } }
    }
}

#[inline]
fn or_exit(block: *mut u8, bytes: usize) -> *mut u8 {
    if block.is_null() { out_of_memory(Some(bytes)) } else { block }
}

/// Comes before any thread is started.
pub fn prepare() {
    // Rust and C libraries alike panic where a thread's stack or their own allocation fails.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| if is_exhausted() { out_of_memory(None) } else { report(info) }));
    let Some((cap, _)) = cap() else { return };
    grow_stack();
    #[cfg(target_env = "gnu")]
    // SAFETY: this call takes two numbers, and no other thread is allocating.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, (cap / CAP_AN_ARENA).clamp(1, 1 << 10) as libc::c_int)
    };
    let asked = env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok()).filter(|&count| count > 0);
    let most = (cap / CAP_A_THREAD).max(1) as usize;
    if asked.or(thread::available_parallelism().ok().map(usize::from)).is_some_and(|threads| threads > most) {
        rayon::ThreadPoolBuilder::new().num_threads(most).build_global().expect("the first threads can be started");
    }
}

/// For what a command no longer needs at its end. The system frees a large job far sooner than its destructors would.
pub fn leave<T>(value: T) {
    std::mem::forget(value);
}

/// The lower of the limits that make an allocation fail, in bytes, and the flag of `ulimit` that sets it.
fn cap() -> Option<(u64, char)> {
    let limits = [(Resource::As, 'v'), (Resource::Data, 'd')].into_iter();
    limits.filter_map(|(resource, flag)| Some((getrlimit(resource).current?, flag))).min()
}

/// The main thread's stack grows as it is used, and at the cap that would be a segmentation fault.
#[inline(never)]
fn grow_stack() {
    std::hint::black_box(&[std::hint::black_box(0u8); 512 << 10]);
}

fn is_exhausted() -> bool {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel chooses the address, and the mapping is removed without having been used.
    unsafe {
        let probe = libc::mmap(std::ptr::null_mut(), PROBE_BYTES, access, kind, -1, 0);
        probe == libc::MAP_FAILED || libc::munmap(probe, PROBE_BYTES) != 0
    }
}

/// It allocates nothing, and takes no lock that the failed code may hold.
#[cold]
fn out_of_memory(bytes: Option<usize>) -> ! {
    static IS_ENDING: AtomicBool = AtomicBool::new(false);
    while IS_ENDING.swap(true, Relaxed) {
        thread::sleep(std::time::Duration::MAX);
    }
    let mut line = std::io::Cursor::new([0; 256]);
    let _ = match bytes {
        Some(bytes) => write!(line, "error: out of memory: needed {bytes} more bytes, which is more"),
        None => write!(line, "error: out of memory: needed more"),
    };
    let _ = match cap() {
        Some((cap, flag)) => {
            writeln!(line, " than is left of the {} MiB of `ulimit -{flag}`; raise that limit", cap >> 20)
        }
        None => writeln!(line, " than the system gives; free some, or use a larger machine"),
    };
    // SAFETY: the buffer holds that many bytes, and `_exit` runs nothing of this process.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize);
        libc::_exit(1)
    }
}
