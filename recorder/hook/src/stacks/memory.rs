//! Reads this process's own memory through the kernel, so that a stale pointer gives an error and not a crash.

use std::fs::File;
use std::os::unix::fs::FileExt;

pub struct Memory(Way);

/// Sandboxes deny either the file or the system call, and seldom both.
enum Way {
    File(File),
    SystemCall,
    Direct,
}

impl Memory {
    pub fn open() -> Self {
        Self(File::open("/proc/self/mem").map_or(Way::SystemCall, Way::File))
    }

    /// Reads without the kernel, which saves a stack some hundred system calls.
    ///
    /// # Safety
    ///
    /// Only memory that is valid, and that no other thread changes, may be read through the result.
    pub unsafe fn direct() -> Self {
        Self(Way::Direct)
    }

    pub fn word(&self, address: usize) -> Option<usize> {
        let mut bytes = [0; _];
        self.read(address, &mut bytes).then(|| usize::from_ne_bytes(bytes))
    }

    pub fn bytes(&self, address: usize, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read(address, &mut bytes).then_some(bytes)
    }

    fn read(&self, address: usize, bytes: &mut [u8]) -> bool {
        // No address of a process is this high, and callers add offsets to one that they have read from.
        if address > isize::MAX as usize {
            return false;
        }
        match &self.0 {
            Way::File(file) => return file.read_exact_at(bytes, address as u64).is_ok(),
            Way::SystemCall => {}
            Way::Direct => {
                // SAFETY: whoever called `direct` vouches for the address.
                unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, bytes.len()) };
                return true;
            }
        }
        let to = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let from = libc::iovec { iov_base: address as _, iov_len: bytes.len() };
        // SAFETY: the kernel writes only to `bytes`, and checks the address that it reads from.
        unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == bytes.len() as isize }
    }
}
