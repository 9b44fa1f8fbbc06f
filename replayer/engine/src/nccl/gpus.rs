//! Finds out whether this machine has GPUs, and else why not.

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use serde::{Deserialize, Serialize};

use super::cuda::{Result, check, driver};

/// The GPUs that a process may use, of which there is at least one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpus(pub(super) Vec<Card>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Card {
    pub uuid: String,
    pub multiprocessors: usize,
    /// The major version of its compute capability.
    pub generation: i32,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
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
        let cards = (0..count).map(Card::describe).collect::<Result<Vec<_>>>().map_err(NoGpu::Broken)?;
        if cards.is_empty() { Err(NoGpu::NoDevice) } else { Ok(Self(cards)) }
    }

    pub(crate) fn uuids(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|card| card.uuid.as_str())
    }

    pub fn models(&self) -> Vec<String> {
        let model = |index| result::device::get(index as i32).and_then(result::device::get_name);
        (0..self.0.len()).map(|index| model(index).unwrap_or_else(|_| "unnamed GPU".to_owned())).collect()
    }

    /// The newest CUDA that the driver supports, if there is a driver.
    pub fn newest_cuda() -> Option<String> {
        let mut version = 0;
        // SAFETY: the library is looked for first, and the call writes one int.
        let is_known = unsafe { sys::is_culib_present() && driver!(cuDriverGetVersion(&mut version)).is_ok() };
        is_known.then(|| format!("{}.{}", version / 1000, version % 1000 / 10))
    }
}

impl Card {
    fn describe(index: i32) -> Result<Self> {
        let (mut device, mut count, mut generation) = (0, 0, 0);
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        // SAFETY: each call writes one int.
        unsafe {
            driver!(cuDeviceGet(&mut device, index))?;
            driver!(cuDeviceGetAttribute(&mut count, attribute, device))?;
            driver!(cuDeviceGetAttribute(&mut generation, major, device))?;
        }
        Ok(Self { uuid: uuid_of(device)?, multiprocessors: count as usize, generation })
    }
}

/// As nvidia-smi prints it.
pub(super) fn uuid_of(device: sys::CUdevice) -> Result<String> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: it writes within the value that it is given.
    unsafe { driver!(cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(format!("GPU-{}", [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")))
}
