//! Reads this process's own memory through the kernel, so that a stale pointer gives an error and not a crash.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// Sandboxes deny either the file or the system call, and seldom both.
pub struct Memory(Option<File>);

impl Memory {
    pub fn open() -> Self {
        Self(File::open("/proc/self/mem").ok())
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
        if let Some(file) = &self.0 {
            return file.read_exact_at(bytes, address as u64).is_ok();
        }
        let to = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let from = libc::iovec { iov_base: address as _, iov_len: bytes.len() };
        // SAFETY: the kernel writes only to `bytes`, and checks the address that it reads from.
        unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == bytes.len() as isize }
    }
}
