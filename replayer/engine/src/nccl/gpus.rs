//! Finds out whether this machine has GPUs, and else why not.

use cudarc::driver::sys::{self, CUresult};

use super::cuda::{check, driver};

/// The GPUs that this process may use.
#[derive(Clone, Debug)]
pub struct Gpus {
    pub count: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum NoGpu {
    #[error("found no NVIDIA driver (libcuda.so.1)")]
    NoDriver,
    #[error("found an NVIDIA driver but no GPU that this process may use")]
    NoDevice,
    #[error("found an NVIDIA driver that does not work: {0}")]
    Broken(String),
}

impl Gpus {
    pub fn find() -> std::result::Result<Self, NoGpu> {
        let (mut count, mut version) = (0, 0);
        // SAFETY: cudarc panics without the library, so that is looked for first. The calls write one int each.
        unsafe {
            if !sys::is_culib_present() {
                return Err(NoGpu::NoDriver);
            }
            match sys::cuInit(0) {
                CUresult::CUDA_ERROR_STUB_LIBRARY => return Err(NoGpu::NoDriver),
                CUresult::CUDA_ERROR_NO_DEVICE => return Err(NoGpu::NoDevice),
                other => check("cuInit", other).map_err(NoGpu::Broken)?,
            }
            driver!(cuDeviceGetCount(&mut count))
                .and(driver!(cuDriverGetVersion(&mut version)))
                .map_err(NoGpu::Broken)?;
        }
        if version < 12000 {
            return Err(NoGpu::Broken(format!("it supports CUDA {}, and CUDA 12 is needed", version / 1000)));
        }
        if count > 0 { Ok(Self { count: count as usize }) } else { Err(NoGpu::NoDevice) }
    }
}
