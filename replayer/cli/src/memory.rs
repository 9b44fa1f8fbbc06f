//! Makes running out of memory an error with exit code 1, and keeps threads from using up a cap on memory.
//!
//! The process ends on the spot, and runs no destructor. That is as safe as a kill: an output gets its name only once it
//! is whole, and a scratch folder's janitor removes it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, panic, thread};

use rustix::process::{Resource, getrlimit};

/// A thread takes a stack of 2 MiB, and the memory that it works in.
const CAP_A_THREAD: u64 = 64 << 20;
/// glibc gives each thread an arena of its own, which takes 64 MiB of address space however little it holds.
const CAP_AN_ARENA: u64 = 512 << 20;
/// More than a thread's stack or a decompressor's state.
const PROBE_BYTES: usize = 16 << 20;

#[global_allocator]
static ALLOCATOR: ExitOnFailure = ExitOnFailure;

struct ExitOnFailure;

// SAFETY: each method passes its arguments on to the system's allocator, and returns what that gave or not at all.
unsafe impl GlobalAlloc for ExitOnFailure {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that it needs.
        or_exit(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above, and every block is the system's.
        or_exit(unsafe { System.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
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
