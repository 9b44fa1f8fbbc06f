//! NVIDIA's driver, loaded at run time. Nothing here initializes it, or creates a context that the job has not.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::{self, CUcontext, CUevent_flags, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::cuda_graph::CudaGraph;
use super::{Driver, Event, Fence, GraphCopy, Stream};
use crate::SyncTarget;

pub struct Cuda {
    /// Each device's primary context, in which torch works, or 0. torch numbers devices with a signed byte.
    contexts: [AtomicUsize; 128],
}

pub(super) fn ok(result: CUresult) -> Option<()> {
    (result == CUresult::CUDA_SUCCESS).then_some(())
}

impl Cuda {
    /// The driver, if this machine has one.
    ///
    /// # Safety
    ///
    /// Every stream and event that is passed to the result must be a live handle of this driver.
    pub unsafe fn load() -> Option<Self> {
        // SAFETY: loading libcuda runs no code but its own initializers.
        unsafe { sys::is_culib_present() }.then_some(Self { contexts: [const { AtomicUsize::new(0) }; _] })
    }

    /// The device whose primary context this thread works in, if it does in one.
    pub fn current_device(&self) -> Option<u32> {
        let (mut current, mut device, mut flags, mut is_open) = (null_mut(), 0, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            ok(sys::cuCtxGetCurrent(&mut current))?;
            ok(sys::cuCtxGetDevice(&mut device))?;
            ok(sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_open))?;
        }
        let index = (0..self.contexts.len() as u32).find(|&index| Self::device(index) == Some(device))?;
        (is_open != 0 && self.context(index)? == current).then_some(index)
    }

    fn device(index: u32) -> Option<sys::CUdevice> {
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        ok(unsafe { sys::cuDeviceGet(&mut device, index as i32) }).map(|()| device)
    }

    fn context(&self, index: u32) -> Option<CUcontext> {
        let known = self.contexts.get(index as usize)?;
        let mut context = known.load(Relaxed) as CUcontext;
        if !context.is_null() {
            return Some(context);
        }
        // SAFETY: the pointer is to a local. The context is never released, so the handle stays valid.
        ok(unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, Self::device(index)?) })?;
        known.store(context as usize, Relaxed);
        Some(context)
    }

    fn on_device(&self, index: u32) -> Option<Context> {
        Some(Context(self.context(index)? as usize))
    }
}

/// A primary context that has been retained.
#[derive(Clone, Copy)]
pub(super) struct Context(usize);

impl Context {
    /// Runs `body` in it, and leaves the thread's own as it was.
    fn enter<T>(self, body: impl FnOnce() -> Option<T>) -> Option<T> {
        let (context, mut current) = (self.0 as CUcontext, null_mut());
        // SAFETY: the pointers are to a local, the context is retained, and the push is undone by the pop.
        unsafe {
            ok(sys::cuCtxGetCurrent(&mut current))?;
            if current == context {
                return body();
            }
            ok(sys::cuCtxPushCurrent_v2(context))?;
            let result = body();
            let _ = sys::cuCtxPopCurrent_v2(&mut current);
            result
        }
    }

    /// The same in relaxed capture mode. In any other, a query is an error that ends another thread's capture.
    pub fn run<T>(self, body: impl FnOnce() -> Option<T>) -> Option<T> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let mut exchange = || ok(unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) });
        self.enter(|| {
            exchange()?;
            let result = body();
            exchange().and(result)
        })
    }
}

impl Driver for Cuda {
    fn identify(&self, index: u32) -> Option<(String, String)> {
        let (device, mut name, mut uuid) = (Self::device(index)?, [0u8; 256], sys::CUuuid { bytes: [0; 16] });
        // SAFETY: both pointers are to locals of the size that the driver is told or expects.
        unsafe {
            ok(sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            ok(sys::cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let uuid = format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]);
        Some((CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into_owned(), uuid))
    }

    fn priority(&self, stream: usize) -> Option<i32> {
        let mut priority = 0;
        // SAFETY: the stream is live, as `load` requires, and the pointer is to a local.
        ok(unsafe { sys::cuStreamGetPriority(stream as _, &mut priority) }).map(|()| priority)
    }

    fn capture(&self, stream: usize) -> Option<u64> {
        let (mut status, mut id) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
        // SAFETY: the stream is live, as `load` requires. The pointers are to locals, or null where that is allowed.
        ok(unsafe {
            sys::cuStreamGetCaptureInfo_v2(stream as _, &mut status, &mut id, null_mut(), null_mut(), null_mut())
        })?;
        (status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(id)
    }

    fn frontier(&self, stream: usize) -> Option<(usize, Vec<usize>)> {
        let (mut status, mut graph) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, null_mut());
        let (mut nodes, mut count) = (std::ptr::null(), 0);
        // SAFETY: the stream is live, and the driver's list of nodes holds until this thread next uses the stream.
        unsafe {
            ok(sys::cuStreamGetCaptureInfo_v2(stream as _, &mut status, &mut 0, &mut graph, &mut nodes, &mut count))?;
            let nodes = || (0..count).map(|at| nodes.add(at).read() as usize).collect();
            (status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE && !graph.is_null())
                .then(|| (graph as usize, nodes()))
        }
    }

    fn copy_graph(&self, device: u32, graph: usize, points: &[&[usize]]) -> Option<Box<dyn GraphCopy>> {
        // SAFETY: the handles are those of a capture that is under way, from which no node can be removed.
        Some(Box::new(unsafe { CudaGraph::copy(self.on_device(device)?, graph as _, points) }?))
    }

    fn mark(&self, stream: Stream, spare: Option<Event>, timed: bool) -> Option<Event> {
        let flags = if timed { CUevent_flags::CU_EVENT_DEFAULT } else { CUevent_flags::CU_EVENT_DISABLE_TIMING };
        self.on_device(stream.device)?.enter(|| {
            let mut event = spare.map_or(null_mut(), |event| event.0 as sys::CUevent);
            // SAFETY: the stream is live, as `load` requires, and the event was created here and is never destroyed.
            unsafe {
                if event.is_null() {
                    ok(sys::cuEventCreate(&mut event, flags as u32))?;
                }
                ok(sys::cuEventRecord(event, stream.handle as _))?;
            }
            Some(Event(event as usize))
        })
    }

    fn reached(&self, device: u32, event: Event) -> Option<bool> {
        // SAFETY: the event is the recorder's own, or one of the library's that cannot be destroyed meanwhile.
        let result = self.on_device(device)?.run(|| Some(unsafe { sys::cuEventQuery(event.0 as _) }))?;
        if result == CUresult::CUDA_ERROR_NOT_READY { Some(false) } else { ok(result).map(|()| true) }
    }

    fn elapsed_ns(&self, device: u32, from: Event, to: Event) -> Option<i64> {
        let mut ms = 0.0;
        // SAFETY: the events are the recorder's own, and the pointer is to a local.
        let elapsed = || ok(unsafe { sys::cuEventElapsedTime(&mut ms, from.0 as _, to.0 as _) });
        self.on_device(device)?.run(elapsed).map(|()| (f64::from(ms) * 1e6).round() as i64)
    }

    fn used_memory(&self, device: u32) -> Option<u64> {
        let (mut flags, mut is_open, mut free, mut total) = (0, 0, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            ok(sys::cuDevicePrimaryCtxGetState(Self::device(device)?, &mut flags, &mut is_open))?;
            (is_open != 0).then_some(())?;
            self.on_device(device)?.run(|| ok(sys::cuMemGetInfo_v2(&mut free, &mut total)))?;
        }
        Some(total.saturating_sub(free) as u64)
    }

    fn synchronize(&self, target: SyncTarget) -> bool {
        // SAFETY: the handles are live, as `load` requires.
        let result = unsafe {
            match target {
                SyncTarget::Device => sys::cuCtxSynchronize(),
                SyncTarget::Stream(stream) => sys::cuStreamSynchronize(stream as _),
                SyncTarget::Event(event) => sys::cuEventSynchronize(event as _),
            }
        };
        // A thread that has not used the device yet has no context. The job's own call will bind one.
        matches!(result, CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_INVALID_CONTEXT)
    }

    fn run_in(&self, device: u32, body: &mut dyn FnMut() -> Result<(), String>) -> Result<(), String> {
        let result = self.on_device(device).and_then(|context| context.run(|| Some(body())));
        result.unwrap_or_else(|| Err(format!("GPU {device} cannot be opened")))
    }

    fn fence(&self, stream: Stream) -> Option<Arc<dyn Fence>> {
        Some(Arc::new(CudaFence(self.on_device(stream.device)?, self.mark(stream, None, false)?)))
    }
}

struct CudaFence(Context, Event);

impl Fence for CudaFence {
    fn hold(&self, stream: usize) {
        // SAFETY: the event is this value's, and the stream is live, as `load` requires.
        self.0.run(|| ok(unsafe { sys::cuStreamWaitEvent(stream as _, self.1.0 as _, 0) }));
    }
}

impl Drop for CudaFence {
    fn drop(&mut self) {
        // SAFETY: nothing else has the event. The driver frees one that is pending when it is reached.
        self.0.run(|| ok(unsafe { sys::cuEventDestroy_v2(self.1.0 as _) }));
    }
}
