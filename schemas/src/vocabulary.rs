//! The closed sets of values that records use, with each value's number and word.

words! {
    /// What an op does.
    OpKind {
        1 "all_reduce" AllReduce,
        2 "all_gather" AllGather,
        3 "reduce_scatter" ReduceScatter,
        4 "all_to_all" AllToAll,
        5 "broadcast" Broadcast,
        6 "reduce" Reduce,
        7 "gather" Gather,
        8 "scatter" Scatter,
        9 "barrier" Barrier,
        10 "send" Send,
        11 "recv" Recv,
        12 "custom" Custom,
    }

    /// The type of an op's elements, by torch's name for it.
    Dtype {
        1 "float32" Float32,
        2 "float64" Float64,
        3 "float16" Float16,
        4 "bfloat16" Bfloat16,
        5 "int8" Int8,
        6 "uint8" Uint8,
        7 "int16" Int16,
        8 "uint16" Uint16,
        9 "int32" Int32,
        10 "uint32" Uint32,
        11 "int64" Int64,
        12 "uint64" Uint64,
        13 "bool" Bool,
        14 "complex32" Complex32,
        15 "complex64" Complex64,
        16 "complex128" Complex128,
        17 "float8_e4m3fn" Float8E4m3fn,
        18 "float8_e5m2" Float8E5m2,
        19 "float8_e4m3fnuz" Float8E4m3fnuz,
        20 "float8_e5m2fnuz" Float8E5m2fnuz,
        21 "float8_e8m0fnu" Float8E8m0fnu,
        22 "float4_e2m1fn_x2" Float4E2m1fnX2,
    }

    /// How an op combines the ranks' elements.
    ReduceOp {
        1 "sum" Sum,
        2 "avg" Avg,
        3 "product" Product,
        4 "min" Min,
        5 "max" Max,
        6 "band" Band,
        7 "bor" Bor,
        8 "bxor" Bxor,
        9 "premul_sum" PremulSum,
    }

    /// When a group's communicator is created: at its first use, or with the group.
    Init {
        1 "lazy" Lazy,
        2 "eager" Eager,
    }

    /// How memory is registered with NCCL: as user buffers, or as symmetric windows, which have kernels of their own.
    Registration {
        1 "buffers" Buffers,
        2 "windows" Windows,
    }

    /// A sort of call that a recorder can fail to see.
    Unseen {
        1 "waits" Waits,
        2 "batches" Batches,
        3 "creations" Creations,
        4 "launches" Launches,
        5 "ops" Ops,
    }

    /// What a thread did between two calls.
    HostSpanKind {
        1 "sample" Sample,
        2 "gc" Gc,
        3 "input" Input,
        4 "compile" Compile,
        /// A wait for work, with any ops that are part of it.
        5 "idle" Idle,
    }

    /// Why a GPU's clocks are held down.
    Throttle {
        1 "power" Power,
        2 "thermal" Thermal,
        3 "hardware" Hardware,
        4 "setting" Setting,
    }

    /// What made a trace.
    Origin {
        1 "recorded" Recorded,
        2 "replayed" Replayed,
        3 "imported" Imported,
    }

    /// What marked a step.
    StepSource {
        1 "user" User,
        2 "optimizer" Optimizer,
        3 "pattern" Pattern,
        /// A training framework's own step, a server's forward pass, or a profiler's step.
        4 "framework" Framework,
    }

    /// What a forward pass of a server works on.
    StepPhase {
        1 "prefill" Prefill,
        2 "decode" Decode,
        /// Prefills and decodes in one batch.
        3 "mixed" Mixed,
        /// No request: it only takes part in the ops of data-parallel peers.
        4 "idle" Idle,
    }

    /// How much of a forward pass runs as graphs.
    GraphMode {
        1 "none" None,
        2 "piecewise" Piecewise,
        3 "full" Full,
    }

    /// How a rank ended, or how it stood when the trace was taken.
    EndState {
        1 "finished" Finished,
        /// A signal, an exception or a failing exit status ended it.
        2 "died" Died,
        /// It was alive and had stopped moving.
        3 "stalled" Stalled,
        /// It was alive and moving.
        4 "running" Running,
    }
}

impl OpKind {
    pub fn is_p2p(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    /// The kind of the matched op that it is part of. A message is a `send`, from either end.
    pub fn matched(self) -> Self {
        if self.is_p2p() { Self::Send } else { self }
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    /// Whether it can give one rank's parameters to the others, as an optimizer does once it has updated its share.
    pub fn hands_out(self) -> bool {
        matches!(self, Self::AllGather | Self::Broadcast)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }
}

impl Dtype {
    /// Bytes an element.
    pub fn size(self) -> Option<u64> {
        use Dtype::*;
        Some(match self {
            Unknown => return None,
            Int8 | Uint8 | Bool | Float8E4m3fn | Float8E5m2 | Float8E4m3fnuz | Float8E5m2fnuz | Float8E8m0fnu
            | Float4E2m1fnX2 => 1,
            Float16 | Bfloat16 | Int16 | Uint16 => 2,
            Float32 | Int32 | Uint32 | Complex32 => 4,
            Float64 | Int64 | Uint64 | Complex64 => 8,
            Complex128 => 16,
        })
    }
}

impl StepSource {
    /// How many values [`Self::rating`] has.
    pub const RATINGS: usize = 4;

    /// 0 for the best evidence of a step.
    pub fn rating(self) -> usize {
        match self {
            Self::Unknown | Self::User => 0,
            Self::Framework => 1,
            Self::Optimizer => 2,
            Self::Pattern => 3,
        }
    }
}
