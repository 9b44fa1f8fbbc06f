//! A planned op as versions 1 to 3 of the interface describe it. Their other events are laid out as the later ones'.
//!
//! The fields that NCCL has since dropped are zero, as they are when it calls such a plugin itself.

use std::ffi::c_int;

use crate::abi::{Coll, Event, Handle, P2p, Text, event};

/// Version 1 has numbers for names. NCCL gives the last number of a list to any name that is not in it.
type Numbers = &'static [(&'static str, u8)];

const FUNCTIONS: Numbers = &[
    ("Broadcast", 0),
    ("Reduce", 1),
    ("AllGather", 2),
    ("ReduceScatter", 3),
    ("AllReduce", 4),
    ("SendRecv", 5),
    ("Recv", 7),
    ("Send", 6),
];
const DATATYPES: Numbers = &[
    ("ncclInt8", 0),
    ("ncclInt32", 2),
    ("ncclUint32", 3),
    ("ncclInt64", 4),
    ("ncclUint64", 5),
    ("ncclFloat16", 6),
    ("ncclFloat32", 7),
    ("ncclBfloat16", 9),
    ("ncclFloat64", 8),
];
const ALGORITHMS: Numbers =
    &[("TREE", 0), ("RING", 1), ("COLLNET_DIRECT", 2), ("COLLNET_CHAIN", 3), ("NVLS", 4), ("NVLS_TREE", 5), ("PAT", 6)];
const PROTOCOLS: Numbers = &[("LL", 0), ("LL128", 1), ("SIMPLE", 2)];

#[repr(C)]
pub(super) struct Early {
    kind: u64,
    parent: Handle,
    rank: c_int,
    /// The communicator's name and id.
    dropped: [u64; 2],
    of: Details,
}

#[repr(C)]
union Details {
    coll_1: EarlyColl<u8, 2>,
    coll_2: EarlyColl<Text, 1>,
    coll_3: EarlyColl<Text, 0>,
    p2p_1: EarlyP2p<u8>,
    p2p: EarlyP2p<Text>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct EarlyColl<Name, const DROPPED: usize> {
    seq: u64,
    function: Name,
    buffers: [usize; 2],
    count: usize,
    root: c_int,
    datatype: Name,
    dropped: [usize; DROPPED],
    channels_and_warps: [u8; 2],
    algorithm: Name,
    protocol: Name,
    dropped_flags: [c_int; 2],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct EarlyP2p<Name> {
    function: Name,
    buffer: usize,
    datatype: Name,
    count: usize,
    peer: c_int,
}

/// `None` if the event is right as it is.
pub(super) fn convert(event: &Event, version: u8) -> Option<Early> {
    // SAFETY: an event's type says which details it has.
    let of = unsafe {
        match (event.kind, version) {
            (event::COLL, 1) => Details { coll_1: coll(&event.of.coll, number) },
            (event::COLL, 2) => Details { coll_2: coll(&event.of.coll, |name, _| name) },
            (event::COLL, 3) => Details { coll_3: coll(&event.of.coll, |name, _| name) },
            (event::P2P, 1) => Details { p2p_1: p2p(&event.of.p2p, number) },
            (event::P2P, 2 | 3) => Details { p2p: p2p(&event.of.p2p, |name, _| name) },
            _ => return None,
        }
    };
    Some(Early { kind: event.kind, parent: event.parent, rank: event.rank, dropped: [0; _], of })
}

fn coll<Name, const DROPPED: usize>(op: &Coll, name: fn(Text, Numbers) -> Name) -> EarlyColl<Name, DROPPED> {
    EarlyColl {
        seq: op.seq,
        function: name(op.function, FUNCTIONS),
        buffers: op.buffers,
        count: op.count,
        root: op.root,
        datatype: name(op.datatype, DATATYPES),
        dropped: [0; _],
        channels_and_warps: op.channels_and_warps,
        algorithm: name(op.algorithm, ALGORITHMS),
        protocol: name(op.protocol, PROTOCOLS),
        dropped_flags: [0; _],
    }
}

fn p2p<Name>(op: &P2p, name: fn(Text, Numbers) -> Name) -> EarlyP2p<Name> {
    let (function, datatype) = (name(op.function, FUNCTIONS), name(op.datatype, DATATYPES));
    EarlyP2p { function, buffer: op.buffer, datatype, count: op.count, peer: op.peer }
}

fn number(name: Text, numbers: Numbers) -> u8 {
    numbers.iter().find(|(it, _)| Some(*it) == name.get()).or(numbers.last()).map_or(0, |&(_, number)| number)
}
