//! Each op kind as NCCL calls, the same ones that torch makes for it.

use std::ffi::{c_int, c_void};

use commtrace_nccl_sys::{Comm, DataType, Nccl, RedOp, SCALAR_HOST_IMMEDIATE, UniqueId};
use commtrace_plan::Transfer;
use commtrace_schemas::{OpKind, ReduceOp};

use super::cuda::{Result, Stream};
use crate::data::{self, Element, PREMUL_FACTOR, Place, Wire};
use crate::script::Item;

/// Why NCCL cannot run an op, if it cannot.
pub(crate) fn refuses(transfer: &Transfer) -> Option<String> {
    let wire = Wire::of(transfer);
    let bitwise = matches!(wire.reduction?, ReduceOp::Band | ReduceOp::Bor | ReduceOp::Bxor);
    let lacks = || format!("NCCL cannot reduce {} with {}", transfer.dtype, transfer.reduction.unwrap_or_default());
    data::refuses(transfer).or_else(|| (bitwise || data_type(wire.element).is_none()).then(lacks))
}

fn data_type(element: Element) -> Option<DataType> {
    Some(match element {
        Element::I8 => DataType::Int8,
        Element::U8 => DataType::Uint8,
        Element::I16 | Element::U16 => return None,
        Element::I32 => DataType::Int32,
        Element::U32 => DataType::Uint32,
        Element::I64 => DataType::Int64,
        Element::U64 => DataType::Uint64,
        Element::F8E4m3 => DataType::Float8E4m3,
        Element::F8E5m2 => DataType::Float8E5m2,
        Element::F16 => DataType::Float16,
        Element::Bf16 => DataType::Bfloat16,
        Element::F32 => DataType::Float32,
        Element::F64 => DataType::Float64,
    })
}

pub(super) struct Communicator<'a> {
    nccl: &'a Nccl,
    handle: Comm,
    /// NCCL makes a `premul_sum` for one communicator and type.
    premul_sums: Vec<(Element, RedOp)>,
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

    /// Returns when all `size` ranks have called it with this id. `wires` are those of the ops that will run on it.
    pub fn create(
        nccl: &'a Nccl,
        id: &[u8],
        size: usize,
        position: usize,
        wires: impl Iterator<Item = Wire>,
    ) -> Result<Self> {
        let id = UniqueId(id.try_into().map_err(|_| "a communicator's id is damaged")?);
        let mut this = Self { nccl, handle: std::ptr::null_mut(), premul_sums: Vec::new() };
        // SAFETY: it writes one handle.
        nccl.check(unsafe { (nccl.comm_init_rank)(&mut this.handle, size as c_int, id, position as c_int) })?;
        for wire in wires.filter(|wire| wire.reduction == Some(ReduceOp::PremulSum)) {
            if let (None, Some(data_type)) = (this.premul_sum(wire.element), data_type(wire.element)) {
                let (mut op, factor) = (RedOp::SUM, u64::from_le_bytes(wire.element.encode(PREMUL_FACTOR.into())));
                let scalar = std::ptr::from_ref(&factor).cast();
                // SAFETY: the scalar is of that type, and is read during the call.
                nccl.check(unsafe {
                    (nccl.red_op_create_pre_mul_sum)(&mut op, scalar, data_type, SCALAR_HOST_IMMEDIATE, this.handle)
                })?;
                this.premul_sums.push((wire.element, op));
            }
        }
        Ok(this)
    }

    /// Launches `items` together.
    ///
    /// # Safety
    /// `base` must be the address of the pool that `places` were laid out in.
    pub unsafe fn launch(&self, items: &[Item], places: &[Place], base: u64, stream: Stream) -> Result<()> {
        let each = || {
            // SAFETY: the pool has room for each item at its place.
            items.iter().zip(places).try_for_each(|(item, place)| unsafe {
                self.call(item, base + place.input, base + place.output, stream)
            })
        };
        let several_calls = |item: &Item| {
            item.transfer.is_uneven()
                || matches!(item.transfer.kind, OpKind::AllToAll | OpKind::Gather | OpKind::Scatter)
        };
        if items.len() > 1 || items.iter().any(several_calls) { self.grouped(each) } else { each() }
    }

    /// Sets up the connection from the first rank to the last, as gloo does when it creates a group.
    ///
    /// # Safety
    /// `scratch` must be the address of a byte that nothing else uses.
    pub unsafe fn open_channel(&self, sends: bool, scratch: u64, stream: Stream) -> Result<()> {
        let (nccl, at) = (self.nccl, scratch as *mut c_void);
        // SAFETY: one byte moves.
        nccl.check(unsafe {
            if sends {
                (nccl.send)(at, 1, DataType::Uint8, 1, self.handle, stream.raw())
            } else {
                (nccl.recv)(at, 1, DataType::Uint8, 0, self.handle, stream.raw())
            }
        })?;
        stream.synchronize()
    }

    /// An error that NCCL's own threads have met, such as a lost connection.
    pub fn health(&self) -> Result<()> {
        let mut status = commtrace_nccl_sys::Status::SUCCESS;
        // SAFETY: it writes one status.
        self.nccl.check(unsafe { (self.nccl.comm_get_async_error)(self.handle, &mut status) })?;
        if status == commtrace_nccl_sys::Status::IN_PROGRESS { Ok(()) } else { self.nccl.check(status) }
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
        result.and(self.nccl.check(unsafe { (self.nccl.group_end)() }))
    }

    fn premul_sum(&self, element: Element) -> Option<RedOp> {
        self.premul_sums.iter().find(|(made_for, _)| *made_for == element).map(|&(_, op)| op)
    }

    /// # Safety
    /// `input` and `output` must be the addresses of device buffers with room for the item's counts.
    unsafe fn call(&self, item: &Item, input: u64, output: u64, stream: Stream) -> Result<()> {
        let (nccl, comm, stream, op) = (self.nccl, self.handle, stream.raw(), &item.transfer);
        let wire = Wire::of(op);
        // What is only moved goes as bytes unless every NCCL has its type.
        let typed = data_type(wire.element).filter(|_| wire.reduction.is_some() || wire.element.size() > 1);
        let (dtype, factor) = typed.map_or((DataType::Uint8, op.element_bytes()), |dtype| (dtype, wire.factor));
        let reduction = match wire.reduction {
            Some(ReduceOp::Avg) => RedOp::AVG,
            Some(ReduceOp::Product) => RedOp::PROD,
            Some(ReduceOp::Min) => RedOp::MIN,
            Some(ReduceOp::Max) => RedOp::MAX,
            Some(ReduceOp::PremulSum) => self.premul_sum(wire.element).ok_or("premul_sum was not prepared")?,
            _ => RedOp::SUM,
        };
        let count = |elements: u64| (elements * factor) as usize;
        let source = |to: usize| (input + op.in_offset(to) * op.element_bytes()) as *const c_void;
        let target = |from: usize| (output + op.out_offset(from) * op.element_bytes()) as *mut c_void;
        let (root, mut ranks) = (op.root as c_int, 0..op.size);
        // SAFETY: every call stays within the counts of the two buffers, and those are never freed.
        unsafe {
            let send = |to: usize| {
                nccl.check((nccl.send)(source(to), count(op.sent_to(to)), dtype, to as c_int, comm, stream))
            };
            let recv = |from: usize| {
                nccl.check((nccl.recv)(target(from), count(op.received_from(from)), dtype, from as c_int, comm, stream))
            };
            let (all_in, all_out) = (count(op.in_count), count(op.out_count));
            let status = match op.kind {
                OpKind::AllGather if op.is_uneven() => {
                    return ranks.try_for_each(|from| {
                        let share = count(op.received_from(from));
                        nccl.check((nccl.broadcast)(source(0), target(from), share, dtype, from as c_int, comm, stream))
                    });
                }
                OpKind::ReduceScatter if op.is_uneven() => {
                    return ranks.try_for_each(|to| {
                        let share = count(op.sent_to(to));
                        nccl.check((nccl.reduce)(
                            source(to),
                            target(0),
                            share,
                            dtype,
                            reduction,
                            to as c_int,
                            comm,
                            stream,
                        ))
                    });
                }
                OpKind::AllToAll => return ranks.try_for_each(|peer| send(peer).and_then(|()| recv(peer))),
                OpKind::Gather => {
                    return send(op.root).and(ranks.filter(|_| op.position == op.root).try_for_each(recv));
                }
                OpKind::Scatter => {
                    return recv(op.root).and(ranks.filter(|_| op.position == op.root).try_for_each(send));
                }
                OpKind::AllReduce => (nccl.all_reduce)(source(0), target(0), all_in, dtype, reduction, comm, stream),
                OpKind::AllGather => (nccl.all_gather)(source(0), target(0), all_in, dtype, comm, stream),
                OpKind::ReduceScatter => {
                    (nccl.reduce_scatter)(source(0), target(0), all_out, dtype, reduction, comm, stream)
                }
                OpKind::Broadcast => (nccl.broadcast)(source(0), target(0), all_in, dtype, root, comm, stream),
                OpKind::Reduce => (nccl.reduce)(source(0), target(0), all_in, dtype, reduction, root, comm, stream),
                OpKind::Barrier => {
                    (nccl.all_reduce)(target(0), target(0), 1, DataType::Float32, RedOp::SUM, comm, stream)
                }
                OpKind::Send => (nccl.send)(source(0), all_in, dtype, item.peer as c_int, comm, stream),
                OpKind::Recv => (nccl.recv)(target(0), all_out, dtype, item.peer as c_int, comm, stream),
                OpKind::Custom | OpKind::Unknown => return Err(format!("NCCL has no {} op", op.kind)),
            };
            nccl.check(status)
        }
    }
}
