//! Each op kind as NCCL calls, the same ones that torch makes for it. They are worked out before the run, and lie end
//! to end, so that launching an op reads next to no memory.

use std::ffi::c_int;

use commtrace_model::{LaunchId, Transfer};
use commtrace_nccl_sys::DataType;
use commtrace_schemas::{OpKind, ReduceOp};
use rustc_hash::FxHashSet;

use super::cuda::Result;
use crate::data::{self, Element, Pool, Wire};
use crate::script::{Item, Script};
use crate::soak::RoundInputs;

/// Why NCCL cannot run an op, if it cannot.
pub(crate) fn refuses(transfer: &Transfer) -> Option<String> {
    let wire = Wire::of(transfer);
    let bitwise = matches!(wire.reduction?, ReduceOp::Band | ReduceOp::Bor | ReduceOp::Bxor);
    let lacks = || format!("NCCL cannot reduce {} with {}", transfer.dtype, transfer.reduction.unwrap_or_default());
    data::refuses(transfer).or_else(|| (bitwise || data_type(wire.element).is_none()).then(lacks))
}

/// The same on GPUs before Hopper.
pub(super) fn refuses_without_fp8(transfer: &Transfer) -> Option<String> {
    let wire = Wire::of(transfer);
    let reduces_fp8 = wire.reduction.is_some() && is_fp8(wire.element);
    let lacks = || format!("NCCL reduces {} only on GPUs of compute capability 9.0 or more", transfer.dtype);
    refuses(transfer).or_else(|| reduces_fp8.then(lacks))
}

fn is_fp8(element: Element) -> bool {
    matches!(element, Element::F8E4m3 | Element::F8E5m2)
}

pub(super) fn data_type(element: Element) -> Option<DataType> {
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

#[derive(Clone, Copy)]
pub(super) enum Function {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Send,
    Recv,
    /// No call of NCCL's, but a copy of so many bytes on the device.
    Copy,
}

/// One call's arguments. A function takes those that it has a use for.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub function: Function,
    pub source: u64,
    pub target: u64,
    pub count: usize,
    pub dtype: DataType,
    pub reduction: ReduceOp,
    /// The root, the other side of a send or receive, or the number of ranks in an all-to-all.
    pub peer: c_int,
    /// Whether the next call of its launch is in another NCCL group.
    pub ends_group: bool,
}

impl Call {
    /// An all-to-all as torch makes it on an NCCL that has no call for one.
    pub fn as_messages(&self) -> Vec<Self> {
        let messages = (0..self.peer).flat_map(|peer| {
            let offset = peer as u64 * (self.count * self.dtype.bytes()) as u64;
            let (source, target) = (self.source + offset, self.target + offset);
            [Function::Send, Function::Recv].map(|function| Self {
                function,
                source,
                target,
                peer,
                ends_group: false,
                ..*self
            })
        });
        messages.collect()
    }
}

/// The calls of all a rank's launches.
pub(super) struct Calls {
    calls: Vec<Call>,
    /// Where each launch's calls begin, and where the last one's end.
    starts: Vec<usize>,
}

impl Calls {
    /// `base` is the address of `pool`. Every call stays within its op's buffers.
    pub fn new(script: &Script, inputs: &RoundInputs, pool: &Pool, base: u64) -> Result<Self> {
        // Ranks that are threads share the GPU's queues for copies, where one rank's could block another's for ever.
        let may_copy = script.wiring.is_none();
        let comms = script.comms.iter().filter(|(_, comm)| script.group(comm.pg_id).is_some_and(|group| group.nccl2));
        let on_nccl2: FxHashSet<_> = comms.map(|(&id, _)| id).collect();
        let (mut calls, mut starts) = (Vec::new(), vec![0]);
        for id in (0..script.launches.len()).map(LaunchId::new) {
            // nccl2 launches a batch's collectives one by one, and then its messages together.
            let is_nccl2 = on_nccl2.contains(&script.program.launch(id).comm);
            for alone in [true, false] {
                let items = inputs.items(script, id).zip(pool.places(id));
                for (item, place) in items.filter(|(item, _)| alone == (is_nccl2 && !item.transfer.kind.is_p2p())) {
                    spell_out(item, may_copy, base + place.input, base + place.output, &mut calls)?;
                    calls.last_mut().expect("an op has a call").ends_group = alone;
                }
            }
            starts.push(calls.len());
        }
        Ok(Self { calls, starts })
    }

    pub fn of(&self, launch: LaunchId) -> &[Call] {
        &self.calls[self.starts[launch.index()]..self.starts[launch.index() + 1]]
    }
}

fn spell_out(item: &Item, may_copy: bool, input: u64, output: u64, calls: &mut Vec<Call>) -> Result<()> {
    let (op, wire) = (&item.transfer, Wire::of(&item.transfer));
    // What is only moved goes as bytes unless every NCCL has its type.
    let typed = data_type(wire.element).filter(|_| wire.reduction.is_some() || !is_fp8(wire.element));
    let (dtype, factor) = typed.map_or((DataType::Uint8, op.element_bytes()), |dtype| (dtype, wire.factor));
    let call = |function, elements: u64, peer: usize| Call {
        function,
        source: input,
        target: output,
        count: (elements * factor) as usize,
        dtype,
        reduction: wire.reduction.unwrap_or_default(),
        peer: peer as c_int,
        ends_group: false,
    };
    let share_to = |function, to| Call {
        source: input + op.in_offset(to) * op.element_bytes(),
        ..call(function, op.sent_to(to), to)
    };
    let share_from = |function, from| Call {
        target: output + op.out_offset(from) * op.element_bytes(),
        ..call(function, op.received_from(from), from)
    };
    let (send, recv) = (|to| share_to(Function::Send, to), |from| share_from(Function::Recv, from));
    let own = op.position;
    let (ranks, others) = (0..op.size, (0..op.size).filter(|&peer| peer != own));
    let own_share = || {
        let (source, target, bytes) = (send(own).source, recv(own).target, op.sent_to(own) * op.element_bytes());
        let copy = Call { function: Function::Copy, source, target, count: bytes as usize, ..send(own) };
        if may_copy { vec![copy] } else { vec![send(own), recv(own)] }
    };
    let by_share = op.by_share || item.is_uneven;
    match op.kind {
        OpKind::AllGather if by_share => calls.extend(ranks.map(|from| share_from(Function::Broadcast, from))),
        OpKind::ReduceScatter if by_share => calls.extend(ranks.map(|to| share_to(Function::Reduce, to))),
        OpKind::AllToAll if !by_share => calls.push(call(Function::AllToAll, op.sent_to(own), op.size)),
        OpKind::AllToAll => calls.extend(ranks.flat_map(|peer| [send(peer), recv(peer)])),
        OpKind::Gather if own == op.root => calls.extend(own_share().into_iter().chain(others.map(recv))),
        OpKind::Scatter if own == op.root => calls.extend(own_share().into_iter().chain(others.map(send))),
        OpKind::Gather => calls.push(send(op.root)),
        OpKind::Scatter => calls.push(recv(op.root)),
        OpKind::AllReduce => calls.push(call(Function::AllReduce, op.in_count, 0)),
        OpKind::AllGather => calls.push(call(Function::AllGather, op.in_count, 0)),
        OpKind::ReduceScatter => calls.push(call(Function::ReduceScatter, op.out_count, 0)),
        OpKind::Broadcast => calls.push(call(Function::Broadcast, op.in_count, op.root)),
        OpKind::Reduce => calls.push(call(Function::Reduce, op.in_count, op.root)),
        OpKind::Barrier => calls.push(Call {
            source: output,
            count: 1,
            dtype: DataType::Float32,
            reduction: ReduceOp::Sum,
            ..call(Function::AllReduce, 0, 0)
        }),
        OpKind::Send => calls.push(call(Function::Send, op.in_count, item.peer)),
        OpKind::Recv => calls.push(call(Function::Recv, op.out_count, item.peer)),
        OpKind::Custom | OpKind::Unknown => return Err(format!("NCCL has no {} op", op.kind)),
    }
    Ok(())
}
