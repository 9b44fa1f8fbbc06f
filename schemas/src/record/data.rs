//! Records of the values that ops carried and optimizers wrote, as a few numbers for each buffer.

use crate::fingerprint::Magnitude;
use crate::{OpKey, Rank, StackId};

records! {
    /// What an op's buffers held. It can come long after the op, and an op can have several, each with a part.
    Data {
        /// The op's key.
        key: OpKey,
        ..
        /// The op's place in its batch.
        member: u32,
        /// Its input, just before it ran. A broadcast has one only at its root.
        input: Option<Fingerprint>,
        /// Its output, once it was complete. A reduce has one only at its root, and a broadcast only elsewhere.
        output: Option<Fingerprint>,
        /// The number of the graph launch that it ran in.
        launch: Option<u64>,
        /// Whether the job wrote to one of its tensors, or to another view of their memory, before it waited for the op.
        touched: bool,
    }

    /// A buffer's elements in row-major order, with the tensors of a list end to end.
    Fingerprint {
        /// Their bytes as one little-endian number, modulo the prime 0x9e3779b97f4c807.
        hash: u64,
        ..
        /// The largest finite magnitude. The parts of a complex number count as elements.
        max_abs: Magnitude,
        /// How many are NaN.
        nan: u64,
        /// How many are positive infinity.
        pos_inf: u64,
        /// How many are negative infinity.
        neg_inf: u64,
        /// Whether any of its tensors is not contiguous.
        strided: bool,
    }

    /// An optimizer has stepped, or a loss scaler has decided whether one does.
    Update {
        ..
        /// The optimizer, by a number that no other living one of the rank has.
        optimizer: u32,
        /// How often it has stepped. 0 comes just before its first step.
        number: u64,
        /// Whether it is a loss scaler's decision, which has neither of those.
        by_scaler: bool,
        /// Where it was called from.
        stack: Option<StackId>,
    }

    /// An optimizer's parameters at an earlier `update`. Only some updates have these, and one can have several.
    Parameters {
        /// That of the update.
        optimizer: u32,
        /// That of the update.
        number: u64,
        /// This rank's part of each.
        tensors: Vec<Parameter>,
        ..
    }

    /// One parameter, or a rank's shard of one.
    Parameter {
        /// Its place among its optimizer's, over all parameter groups.
        index: u32,
        /// How many elements it has.
        count: u64,
        /// What they are.
        values: Fingerprint,
        ..
        /// Its name in its model.
        name: Option<String>,
        /// The lowest rank that is meant to hold the same values, if DDP or a DTensor's placements say so.
        replica_of: Option<Rank>,
    }
}
