//! The kernels that read and write ops' data, for `replay --verify` and `record --data`, and how any kernel is run.
//!
//! They are PTX text, which the driver compiles, so building them needs no CUDA.

pub mod device;
mod format;
pub mod host;
mod view;

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUresult};
pub use view::View;

pub type Result<T> = std::result::Result<T, String>;

const COMMON: &str = include_str!("common.ptx");

/// Calls the driver. Its error becomes a message that names the call.
#[macro_export]
macro_rules! driver {
    ($call:ident($($argument:expr),*)) => {
        $crate::check(stringify!($call), sys::$call($($argument),*))
    };
}

pub fn check(call: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(format!("{call} failed with {result:?}")) }
}

/// A kernel that stays loaded, by the driver's handle.
#[derive(Clone, Copy)]
pub struct Kernel(usize);

impl Kernel {
    const THREADS: u64 = 256;
    const MAX_BLOCKS: u64 = 1024;

    /// Loads PTX into the thread's context, and returns the kernels of these names.
    pub fn load<const N: usize>(ptx: &str, names: [&CStr; N]) -> Result<[Self; N]> {
        let ptx = CString::new([COMMON, ptx].concat()).map_err(|error| error.to_string())?;
        let (mut module, mut kernels) = (null_mut(), [null_mut(); N]);
        // SAFETY: the strings end in NUL, and each call writes one handle.
        unsafe {
            driver!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            for (kernel, name) in kernels.iter_mut().zip(names) {
                driver!(cuModuleGetFunction(kernel, module, name.as_ptr()))?;
            }
        }
        Ok(kernels.map(|kernel| Self(kernel as usize)))
    }

    /// The two kernels of `--verify`: `fill` and `check`.
    pub fn load_verify() -> Result<[Self; 2]> {
        Self::load(include_str!("verify.ptx"), [c"fill", c"check"])
    }

    /// Launches a kernel that strides over `count` elements.
    ///
    /// # Safety
    /// The kernel must take these 64-bit arguments, and stay within memory that it may touch. The stream must be live.
    pub unsafe fn launch<const N: usize>(self, count: u64, mut arguments: [u64; N], stream: *mut c_void) -> Result<()> {
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        let (blocks, threads) =
            (count.div_ceil(Self::THREADS).clamp(1, Self::MAX_BLOCKS), count.clamp(1, Self::THREADS));
        // SAFETY: the caller vouches for all of it.
        unsafe { self.launch_grid(blocks as u32, threads as u32, &mut pointers, stream) }
    }

    /// # Safety
    /// As above, with a pointer to each argument.
    unsafe fn launch_grid(
        self,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
        on: *mut c_void,
    ) -> Result<()> {
        let (kernel, arguments) = (self.0 as _, arguments.as_mut_ptr());
        // SAFETY: the caller vouches for the arguments, which the driver copies during the call.
        unsafe { driver!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, on.cast(), arguments, null_mut())) }
    }
}
