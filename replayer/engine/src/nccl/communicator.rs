//! One NCCL communicator, from its creation to its abort.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};

use commtrace_nccl_sys::{
    Comm, Config, DataType, Nccl, RedOp, SCALAR_HOST_IMMEDIATE, SPLIT_NO_COLOR, Status, UniqueId, WIN_COLL_SYMMETRIC,
};
use commtrace_schemas::ReduceOp;
use cudarc::driver::sys;

use super::calls::{Call, Function, data_type};
use super::cuda::{Buffer, Result, Stream, driver};
use crate::data::{PREMUL_FACTOR, Wire};
use crate::wiring::Ways;

pub(super) struct Communicator<'a> {
    nccl: &'a Nccl,
    handle: Comm,
    /// NCCL makes a `premul_sum` for one communicator and type.
    premul_sums: Vec<(DataType, RedOp)>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, which a program's order ensures. Asking for its
// errors and aborting it are allowed at any time.
unsafe impl Send for Communicator<'_> {}
// SAFETY: likewise.
unsafe impl Sync for Communicator<'_> {}

impl<'a> Communicator<'a> {
    pub fn new_id(nccl: &Nccl) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it fills the id.
        nccl.check(unsafe { (nccl.get_unique_id)(&mut id) }).map(|()| id.0.to_vec())
    }

    /// Returns when all `size` ranks have called it with these ids, one for each root.
    pub fn create(nccl: &'a Nccl, ids: &[&[u8]], size: usize, position: usize, mut config: Config) -> Result<Self> {
        let ids: Option<Vec<_>> = ids.iter().map(|&id| id.try_into().ok().map(UniqueId)).collect();
        let ids = ids.filter(|ids| !ids.is_empty()).ok_or("a communicator's id is missing or damaged")?;
        let mut this = Self { nccl, handle: std::ptr::null_mut(), premul_sums: Vec::new() };
        let (handle, size, position) = (&mut this.handle, size as c_int, position as c_int);
        // SAFETY: each writes one handle, and reads the ids and the configuration during the call.
        let status = unsafe {
            match (nccl.comm_init_rank_scalable.filter(|_| ids.len() > 1), nccl.comm_init_rank_config) {
                (Some(init), _) => init(handle, size, position, ids.len() as c_int, ids.as_ptr(), &mut config),
                (None, Some(init)) => init(handle, size, ids[0], position, &mut config),
                (None, None) => (nccl.comm_init_rank)(handle, size, ids[0], position),
            }
        };
        this.finish(status).map(|()| this)
    }

    /// Returns when all this communicator's ranks have called it. Those that give one colour get a communicator
    /// together, each at its position.
    pub fn split(&self, color_and_position: Option<(u32, usize)>, mut config: Config) -> Result<Option<Self>> {
        let too_old = || format!("NCCL {} cannot split a communicator; pass --init lazy", self.nccl.version());
        let split = self.nccl.comm_split.ok_or_else(too_old)?;
        let (color, key) = color_and_position.map_or((SPLIT_NO_COLOR, 0), |(color, at)| (color as c_int, at as c_int));
        // A non-blocking split writes the handle later, from a thread of its own.
        let handle: &AtomicPtr<c_void> = Box::leak(Box::default());
        // SAFETY: the handle is never freed, and the configuration is read during the call.
        self.finish(unsafe { split(self.handle, color, key, handle.as_ptr(), &mut config) })?;
        if color_and_position.is_none() {
            return Ok(None);
        }
        while handle.load(Acquire).is_null() {
            self.health().map(|()| std::thread::yield_now())?;
        }
        let child = Self { nccl: self.nccl, handle: handle.load(Acquire), premul_sums: Vec::new() };
        child.finish(Status::IN_PROGRESS).map(|()| Some(child))
    }

    /// Makes it ready for ops of these types and reductions.
    pub fn prepared_for(mut self, wires: impl Iterator<Item = Wire>) -> Result<Self> {
        let nccl = self.nccl;
        for wire in wires.filter(|wire| wire.reduction == Some(ReduceOp::PremulSum)) {
            if let Some(data_type) = data_type(wire.element).filter(|&dtype| self.premul_sum(dtype).is_none()) {
                let (mut op, factor) = (RedOp::SUM, u64::from_le_bytes(wire.element.encode(PREMUL_FACTOR.into())));
                let scalar = std::ptr::from_ref(&factor).cast();
                // SAFETY: the scalar is of that type, and is read during the call.
                nccl.check(unsafe {
                    (nccl.red_op_create_pre_mul_sum)(&mut op, scalar, data_type, SCALAR_HOST_IMMEDIATE, self.handle)
                })?;
                self.premul_sums.push((data_type, op));
            }
        }
        Ok(self)
    }

    /// Says whether this NCCL can register a buffer.
    pub fn register(&self, buffer: &Buffer) -> Result<bool> {
        let Some(register) = self.nccl.comm_register else { return Ok(false) };
        let mut handle = std::ptr::null_mut();
        // SAFETY: it writes one handle, and a buffer is never freed.
        self.finish(unsafe { register(self.handle, buffer.address as _, buffer.len, &mut handle) }).map(|()| true)
    }

    /// Returns when all its ranks have called it, and says whether NCCL and the GPUs can make a symmetric window.
    pub fn register_window(&self, buffer: &Buffer) -> Result<bool> {
        let Some(register) = self.nccl.comm_window_register else { return Ok(false) };
        // As in a split, NCCL may write the handle from a thread of its own.
        let window: &AtomicPtr<c_void> = Box::leak(Box::default());
        // SAFETY: neither the handle nor the buffer is ever freed.
        let status =
            unsafe { register(self.handle, buffer.address as _, buffer.len, window.as_ptr(), WIN_COLL_SYMMETRIC) };
        self.finish(status).map(|()| !window.load(Acquire).is_null())
    }

    /// Makes `calls`, together as far as each that ends a group.
    ///
    /// # Safety
    /// Their addresses must be those of device buffers with room for their counts, which are never freed.
    pub unsafe fn launch(&self, calls: &[Call], stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        let make = |call| unsafe { self.call(call, stream) };
        calls.split_inclusive(|call| call.ends_group).try_for_each(|group| match group {
            [only] => make(only),
            _ => self.grouped(|| group.iter().try_for_each(make)),
        })
    }

    /// Sets up the connections with one peer, which does the same, by moving a byte over each.
    ///
    /// # Safety
    /// `scratch` must be the address of two bytes that nothing else uses.
    pub unsafe fn open(&self, peer: usize, ways: Ways, scratch: u64, stream: Stream) -> Result<()> {
        let call = |function| Call {
            function,
            source: scratch,
            target: scratch + 1,
            count: 1,
            dtype: DataType::Uint8,
            reduction: ReduceOp::Sum,
            peer: peer as c_int,
            ends_group: false,
        };
        let functions = [ways.sends.then_some(Function::Send), ways.receives.then_some(Function::Recv)];
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.launch(&Vec::from_iter(functions.into_iter().flatten().map(call)), stream) }?;
        stream.synchronize()
    }

    /// An error that NCCL's own threads have met, such as a lost connection.
    pub fn health(&self) -> Result<()> {
        self.nccl.check(self.state()?)
    }

    fn state(&self) -> Result<Status> {
        let mut status = Status::SUCCESS;
        // SAFETY: it writes one status.
        self.nccl.check(unsafe { (self.nccl.comm_get_async_error)(self.handle, &mut status) }).map(|()| status)
    }

    /// Waits for a call that goes on in the background, as calls do under `NCCL_COMM_BLOCKING=0`.
    fn finish(&self, mut status: Status) -> Result<()> {
        while status == Status::IN_PROGRESS {
            std::thread::yield_now();
            status = self.state()?;
        }
        self.nccl.check(status)
    }

    /// Ends its kernels and frees it.
    ///
    /// # Safety
    /// No call on it may begin afterwards.
    pub unsafe fn abort(&self) {
        // SAFETY: the caller vouches for it. There is nothing to do about a failure: the process is about to exit.
        let _ = unsafe { (self.nccl.comm_abort)(self.handle) };
    }

    fn grouped(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the group is ended below, on this thread, whatever the calls return.
        self.nccl.check(unsafe { (self.nccl.group_start)() })?;
        let result = calls();
        // SAFETY: as above.
        result.and(self.finish(unsafe { (self.nccl.group_end)() }))
    }

    fn premul_sum(&self, dtype: DataType) -> Option<RedOp> {
        self.premul_sums.iter().find(|(made_for, _)| *made_for == dtype).map(|&(_, op)| op)
    }

    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn call(&self, call: &Call, on: Stream) -> Result<()> {
        let (nccl, comm, stream) = (self.nccl, self.handle, on.raw());
        let &Call { function, count, dtype, peer, .. } = call;
        let (from, to) = (call.source as *const c_void, call.target as *mut c_void);
        let op = match call.reduction {
            ReduceOp::Avg => RedOp::AVG,
            ReduceOp::Product => RedOp::PROD,
            ReduceOp::Min => RedOp::MIN,
            ReduceOp::Max => RedOp::MAX,
            ReduceOp::PremulSum => self.premul_sum(dtype).ok_or("premul_sum was not prepared")?,
            _ => RedOp::SUM,
        };
        // SAFETY: the caller vouches for the buffers.
        self.finish(unsafe {
            match function {
                Function::AllReduce => (nccl.all_reduce)(from, to, count, dtype, op, comm, stream),
                Function::AllGather => (nccl.all_gather)(from, to, count, dtype, comm, stream),
                Function::ReduceScatter => (nccl.reduce_scatter)(from, to, count, dtype, op, comm, stream),
                Function::AllToAll => match nccl.all_to_all {
                    Some(all_to_all) => all_to_all(from, to, count, dtype, comm, stream),
                    None => return self.launch(&call.as_messages(), on),
                },
                Function::Broadcast => (nccl.broadcast)(from, to, count, dtype, peer, comm, stream),
                Function::Reduce => (nccl.reduce)(from, to, count, dtype, op, peer, comm, stream),
                Function::Send => (nccl.send)(from, count, dtype, peer, comm, stream),
                Function::Recv => (nccl.recv)(to, count, dtype, peer, comm, stream),
                Function::Copy if call.source == call.target || count == 0 => Status::SUCCESS,
                Function::Copy => return driver!(cuMemcpyDtoDAsync_v2(call.target, call.source, count, stream.cast())),
            }
        })
    }
}
