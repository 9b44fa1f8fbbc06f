//! C++ returns a smart pointer in memory, at an address that the caller passes: on x86-64 as the first argument, before
//! `this`, and on aarch64 in the register x8.

use std::ffi::c_void;
use std::mem::MaybeUninit;

/// The result of a call to such a function. C returns a struct of more than two words in the same way, so the compiler
/// makes the call right on both processors.
#[repr(C)]
pub struct Returned {
    pub pointer: *mut c_void,
    _room: MaybeUninit<[usize; 2]>,
}

/// The address to put in a vtable for a `fn(result, this) -> result` that stands in for such a method. It cannot return
/// a [`Returned`], because its caller has room for one word only.
macro_rules! as_method {
    ($function:path) => {{
        #[cfg(target_arch = "aarch64")]
        // SAFETY: it changes only argument registers and leaves no frame, so results and exceptions pass it by.
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn method() {
            std::arch::naked_asm!("mov x1, x0", "mov x0, x8", "b {}", sym $function)
        }
        #[cfg(not(target_arch = "aarch64"))]
        use $function as method;
        method as *const () as usize
    }};
}
pub(super) use as_method;
