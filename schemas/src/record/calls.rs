//! Records of what a rank's host asked for, each written before the call is entered.

use crate::{
    Dtype, EventId, GraphId, GraphMode, OpKey, OpKind, PgId, Rank, ReduceOp, StackId, StepPhase, StepSource, StreamId,
    ThreadId,
};

records! {
    /// A collective, a send or a receive.
    Op {
        /// Its key. The members of a batch share one.
        key: OpKey,
        /// What it does.
        kind: OpKind,
        /// The type of its elements.
        #[serde(default)]
        dtype: Dtype,
        /// How many elements this rank puts in.
        in_count: Option<u64>,
        /// How many elements this rank gets out.
        out_count: Option<u64>,
        /// Whether it runs on its communicator's stream, rather than on the caller's.
        #[serde(rename = "async", default)]
        is_async: bool,
        ..
        /// Where it was called from.
        stack: Option<StackId>,
        /// The address of its input.
        in_addr: Option<u64>,
        /// Whether input and output share memory.
        in_place: bool,
        /// The caller's stream.
        stream: StreamId,
        /// The calling thread.
        thread: ThreadId,
        /// The address of its output, where that is not `in_addr`.
        out_addr: Option<u64>,
        /// How it reduces. Absent means `sum`.
        reduce_op: Option<ReduceOp>,
        /// For a send, the destination. For a receive, the source. Absent if any source will do, or it is not known yet.
        peer: Option<Rank>,
        /// Its place in its batch, from 0. Absent for an op that is in no batch.
        member: Option<u32>,
        /// The root of a `broadcast`, `reduce`, `gather` or `scatter`.
        root: Option<Rank>,
        /// The tag of a send or receive.
        tag: i64,
        /// The elements of the input that go to each member, in group order. Empty means equal shares.
        in_splits: Vec<u64>,
        /// The elements of the output that come from each member, in group order. Empty means equal shares.
        out_splits: Vec<u64>,
        /// The graph into which it was captured. It then runs at each launch, and not here.
        graph: Option<GraphId>,
        /// Whether it came from the same call as the op before it, as the tensors of one coalesced call do.
        same_call: bool,
        /// Whether a buffer is a list of tensors, so that the address is only the first one's.
        scattered: bool,
        /// The name of a `custom` op.
        name: Option<String>,
        /// The kind whose traffic a `custom` op's is most like. Its counts, splits, root and peer are that kind's.
        like: Option<OpKind>,
        /// The size of each dimension of a collective's tensor, if it has several. Of an `all_gather` or a
        /// `reduce_scatter` that is the rank's own part.
        dims: Vec<u64>,
    }

    /// A wait for an op or a batch.
    Wait {
        /// The key of the op. Null if the source does not say.
        key: Option<OpKey>,
        ..
        /// Whether the host stops until the op is complete. On gloo it always does; elsewhere only a stream waits.
        blocks: bool,
        /// Where it was called from.
        stack: Option<StackId>,
        /// The stream that waits.
        stream: StreamId,
        /// The calling thread.
        thread: ThreadId,
        /// The one member of the batch that it waits for. Absent means all of them.
        member: Option<u32>,
        /// The graph into which it was captured.
        graph: Option<GraphId>,
        /// Whether the job took the op's future, as DDP does, rather than calling `wait`.
        by_future: bool,
    }

    /// The thread has come out of every call that it had entered.
    Return {
        ..
        /// The thread.
        thread: ThreadId,
        /// Whether the call ended in an error.
        failed: bool,
    }

    /// The end of a step.
    Step {
        ..
        /// What marked it. Only the best source that a rank has counts: `user` or an unknown one, then `framework`, then
        /// `optimizer`.
        source: StepSource,
        /// The calling thread.
        thread: ThreadId,
        /// The caller's stream.
        stream: StreamId,
        /// Whether it ends no further step, but moves the end of the one that the last mark of its source ended, as a second
        /// parameter group's does. Absent if the writer cannot tell.
        same_step: Option<bool>,
        /// What the step has worked on, if it is a forward pass of a server. `idle` is a pass without a request, which
        /// only takes part in the ops of data-parallel peers.
        phase: Option<StepPhase>,
        /// How much of it ran as graphs.
        graph_mode: Option<GraphMode>,
        /// How many tokens it took in.
        tokens: Option<u64>,
    }

    /// A call that creates a group. Ranks that are not members write it too, if they make the call.
    NewGroup {
        /// The group.
        pg_id: PgId,
        ..
        /// Where it was called from.
        stack: Option<StackId>,
        /// The calling thread.
        thread: ThreadId,
    }

    /// A call that destroys a group.
    DestroyGroup {
        /// The group.
        pg_id: PgId,
        ..
        /// Where it was called from.
        stack: Option<StackId>,
        /// The calling thread.
        thread: ThreadId,
    }

    /// The start of a graph's capture. The records that name the graph in their `graph` field are its body.
    GraphCapture {
        /// The id that this capture takes.
        graph: GraphId,
        ..
        /// The capturing stream. At each launch, the launching stream takes its place.
        stream: StreamId,
        /// Where it was called from.
        stack: Option<StackId>,
        /// The calling thread.
        thread: ThreadId,
    }

    /// A launch of a graph, which runs its body again. A rank's launches are numbered from 1 in their order.
    GraphLaunch {
        /// The graph.
        graph: GraphId,
        ..
        /// Where it was called from.
        stack: Option<StackId>,
        /// The stream that it runs on.
        stream: StreamId,
        /// The calling thread.
        thread: ThreadId,
    }

    /// An event is set to the point that a stream's queue has reached.
    EventRecord {
        /// The event.
        #[serde(rename = "id")]
        event: EventId,
        ..
        /// The stream.
        stream: StreamId,
        /// The calling thread.
        thread: ThreadId,
        /// The graph into which it was captured.
        graph: Option<GraphId>,
    }

    /// A stream waits for an event.
    StreamWait {
        /// The event.
        #[serde(rename = "id")]
        event: EventId,
        ..
        /// The stream that waits.
        stream: StreamId,
        /// The calling thread.
        thread: ThreadId,
        /// The graph into which it was captured.
        graph: Option<GraphId>,
    }

    /// A stream is given work that is no communication. It is for sources that know that work, as a replay does.
    Compute {
        /// How long it takes.
        duration_ns: u64,
        ..
        /// The stream.
        stream: StreamId,
        /// The calling thread.
        thread: ThreadId,
    }

    /// The host waits for a stream, for an event or, if neither is named, for the whole device.
    HostSync {
        ..
        /// Where it was called from.
        stack: Option<StackId>,
        /// The stream.
        stream: Option<StreamId>,
        /// The calling thread.
        thread: ThreadId,
        /// The event.
        #[serde(rename = "id")]
        event: Option<EventId>,
    }
}

impl Op {
    /// How it reduces, if it is of a kind that does.
    pub fn reduction(&self) -> Option<ReduceOp> {
        self.kind.reduces().then(|| self.reduce_op.unwrap_or(ReduceOp::Sum))
    }

    /// The size of its input, or 0 if that is not known.
    pub fn in_bytes(&self) -> u64 {
        self.in_count.unwrap_or(0).saturating_mul(self.dtype.size().unwrap_or(0))
    }

    /// The size of its output, or 0 if that is not known.
    pub fn out_bytes(&self) -> u64 {
        self.out_count.unwrap_or(0).saturating_mul(self.dtype.size().unwrap_or(0))
    }
}
