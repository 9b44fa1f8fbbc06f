//! The few things that the replayer needs of the CUDA driver.
//!
//! They live as long as their process, which runs its ranks and then exits: freeing any of them would wait for the
//! device, and a hung rank's device never answers.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

pub(super) use commtrace_kernels::{Kernel, Result, check, driver};
use commtrace_schemas::Device;
use cudarc::driver::sys::{self, CUresult};

use super::gpus::{Gpus, uuid_of};

/// A handle of the driver's.
#[derive(Clone, Copy)]
pub(super) struct Handle<T>(pub *mut T);

// SAFETY: the driver lets any thread use its handles.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Handle<T> {}

/// A GPU's primary context, which NCCL uses too.
#[derive(Clone, Copy)]
pub(super) struct Context {
    handle: Handle<sys::CUctx_st>,
    device: sys::CUdevice,
    pub index: usize,
}

impl Context {
    /// Opens a GPU and binds the calling thread to it.
    pub fn open(index: usize) -> Result<Self> {
        Gpus::find().map_err(|error| error.to_string())?;
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: each call writes one value.
        unsafe {
            driver!(cuDeviceGet(&mut device, index as i32))?;
            driver!(cuDevicePrimaryCtxRetain(&mut handle, device)).map_err(|error| {
                format!("cannot open GPU {index}: {error}. It may be full, or have too many processes; see nvidia-smi")
            })?;
        }
        let context = Self { handle: Handle(handle), device, index };
        context.bind().map(|()| context)
    }

    /// Every thread calls this before anything else here.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { driver!(cuCtxSetCurrent(self.handle.0)) }
    }

    /// The GPU, and the CUDA version that the driver supports.
    pub fn describe(&self) -> Result<(Device, String)> {
        let (mut name, mut version) = ([0u8; 256], 0);
        // SAFETY: each call writes within the value that it is given.
        unsafe {
            driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.device))?;
            driver!(cuDriverGetVersion(&mut version))?;
        }
        let device = Device {
            kind: "cuda".to_owned(),
            index: Some(self.index as u32),
            name: CStr::from_bytes_until_nul(&name).ok().map(|name| name.to_string_lossy().into_owned()),
            uuid: Some(uuid_of(self.device)?),
            ..Device::default()
        };
        Ok((device, format!("{}.{}", version / 1000, version % 1000 / 10)))
    }

    /// The device's free bytes, and those in use by any process.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes the two values.
        unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| (free as u64, (total - free) as u64))
    }
}

/// Device memory.
pub(super) struct Buffer {
    pub address: u64,
    pub len: usize,
}

impl Buffer {
    /// Zeros, once `stream` has come this far.
    pub fn zeroed(len: usize, stream: Stream) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the second call writes to what the first allocates.
        unsafe {
            driver!(cuMemAlloc_v2(&mut address, len))?;
            Self::zeroed_at(address, len, stream)
        }
    }

    /// # Safety
    /// `address` must be that of `len` bytes on the device, which nothing else uses or frees.
    pub unsafe fn zeroed_at(address: u64, len: usize, stream: Stream) -> Result<Self> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { driver!(cuMemsetD8Async(address, 0, len, stream.0.0)) }.map(|()| Self { address, len })
    }

    pub fn with(bytes: &[u8], stream: Stream) -> Result<Self> {
        let buffer = Self::zeroed(bytes.len(), stream)?;
        buffer.write(bytes, stream).map(|()| buffer)
    }

    pub fn write(&self, bytes: &[u8], stream: Stream) -> Result<()> {
        self.enqueue_write(bytes, stream).and_then(|()| stream.synchronize())
    }

    pub fn enqueue_write(&self, bytes: &[u8], stream: Stream) -> Result<()> {
        assert_eq!(bytes.len(), self.len, "a buffer is written whole");
        // SAFETY: both sides have that length, and the driver has read pageable memory when the call returns.
        unsafe { driver!(cuMemcpyHtoDAsync_v2(self.address, bytes.as_ptr().cast(), bytes.len(), stream.0.0)) }
    }

    pub fn read<const N: usize>(&self, stream: Stream) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        // SAFETY: both sides have at least that length, and a copy to pageable memory is over when the call returns.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), self.address, N.min(self.len), stream.0.0)) }?;
        stream.synchronize().map(|()| bytes)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Stream(Handle<sys::CUstream_st>);

impl Stream {
    pub fn new(priority: i32) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        unsafe { driver!(cuStreamCreateWithPriority(&mut handle, flags, priority)) }?;
        Ok(Self(Handle(handle)))
    }

    pub fn is_idle(self) -> Result<bool> {
        // SAFETY: no handle is ever destroyed.
        match unsafe { sys::cuStreamQuery(self.0.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            other => check("cuStreamQuery", other).map(|()| true),
        }
    }

    pub fn raw(self) -> *mut c_void {
        self.0.0.cast()
    }

    pub fn wait(self, event: Event) -> Result<()> {
        // SAFETY: no handle is ever destroyed.
        unsafe { driver!(cuStreamWaitEvent(self.0.0, event.0.0, 0)) }
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: no handle is ever destroyed.
        unsafe { driver!(cuStreamSynchronize(self.0.0)) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Event(Handle<sys::CUevent_st>);

impl Event {
    pub fn new(timed: bool) -> Result<Self> {
        let flags =
            if timed { sys::CUevent_flags::CU_EVENT_DEFAULT } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING };
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        unsafe { driver!(cuEventCreate(&mut handle, flags as u32)) }?;
        Ok(Self(Handle(handle)))
    }

    pub fn record(self, stream: Stream) -> Result<()> {
        // SAFETY: no handle is ever destroyed.
        unsafe { driver!(cuEventRecord(self.0.0, stream.0.0)) }
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: no handle is ever destroyed.
        unsafe { driver!(cuEventSynchronize(self.0.0)) }
    }

    /// The time since an earlier event, or `None` while this one has not happened.
    pub fn ns_since(self, earlier: Self) -> Result<Option<f64>> {
        let mut ms = 0.0;
        // SAFETY: no handle is ever destroyed, and it writes one float.
        match unsafe { sys::cuEventElapsedTime(&mut ms, earlier.0.0, self.0.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(None),
            other => check("cuEventElapsedTime", other).map(|()| Some(f64::from(ms) * 1e6)),
        }
    }
}
