//! Records of what came of a rank's calls, and of the rank itself.

use crate::{EndState, Frame, GraphId, OpKey, PgId, Rank, Shared, ThreadId};

const END_OF_WINDOW: &str = "its source ends here";

records! {
    /// An op, a batch or a graph launch has completed on the device. It can come long after the call's own record.
    Done {
        /// The key of the op or batch. Null for a whole graph launch.
        key: Option<OpKey>,
        ..
        /// When it completed, on the rank's clock.
        done_ns: Option<u64>,
        /// How long before that it became ready: everything ahead of it on this rank had completed.
        duration_ns: Option<u64>,
        /// The number of the graph launch.
        launch: Option<u64>,
        /// The one member of the batch that it speaks of. Absent means all of them.
        member: Option<u32>,
        /// The library's algorithm, such as `RING`.
        algorithm: Option<String>,
        /// The library's protocol, such as `LL128`.
        protocol: Option<String>,
        /// How long before it became ready the caller's stream had reached the call.
        queued_ns: Option<u64>,
    }

    /// A stream has reached an `event_record`, a `stream_wait` or a `step`: all that it held before has completed.
    Reached {
        /// The time of that record, which no other call of the rank has.
        call_ns: u64,
        /// How much later the stream got there.
        lag_ns: u64,
        ..
        /// Whether that is rather when it got past the call, which for a `stream_wait` may be later.
        passed: bool,
    }

    /// How long a wait held up its stream. It speaks of the earliest wait for that key that has no such record yet.
    /// Straight after the `done` of an op in a graph launch, it speaks of the first wait for that op in that launch.
    Waited {
        /// The wait's key.
        key: Option<OpKey>,
        /// How long the stream stood still.
        stalled_ns: u64,
        ..
        /// When the stream reached the wait, on the rank's clock.
        reached_ns: Option<u64>,
    }

    /// The peer of an op that was written without one: a receive from any source, or a direct send or receive.
    Source {
        /// The op's key.
        key: OpKey,
        /// The sender, or the destination of a send.
        peer: Rank,
        ..
        /// The op's place in its batch.
        member: Option<u32>,
        /// The graph into which the op was captured. It then holds for all launches, earlier ones too.
        graph: Option<GraphId>,
        /// Whether the op is a send. It is for a reader who starts after the op, and may be left out in a graph.
        is_send: bool,
        /// The op's tag, likewise.
        tag: i64,
    }

    /// A communicator has been created, or connected by its first use. The record's time is the end of that.
    Communicator {
        /// Its group.
        pg_id: PgId,
        ..
        /// How long it took.
        duration_ns: Option<u64>,
        /// How much the GPU's used memory grew meanwhile, by whatever process.
        memory_bytes: Option<u64>,
        /// The other rank, if it is a two-rank communicator for sends and receives.
        peer: Option<Rank>,
    }

    /// How the rank's clock stands to rank 0's at this time.
    Clock {
        /// What to add to this rank's times.
        offset_ns: i64,
        ..
        /// How far off that may be.
        error_ns: Option<u64>,
    }

    /// How much the rank had issued before this point, graph launches expanded. A reader can start here.
    Counts {
        /// The counts of each group that has any.
        groups: Vec<GroupCounts>,
        ..
        /// The number of the step under way.
        steps: u64,
        /// Graph launches.
        launches: u64,
        /// The longest time between two ops or launches, but for that after the first.
        longest_gap_ns: u64,
    }

    /// How much a rank has issued on one group.
    GroupCounts {
        /// The group.
        pg_id: PgId,
        /// Collectives, each member of a batch counted.
        collectives: u64,
        ..
        /// Sends and receives.
        channels: Vec<ChannelCounts>,
        /// The digest of those collectives. It means nothing without a `balance`.
        digest: u32,
        /// What the rank sent in them, less what it expected. Those of all members sum to 0. Absent if it is not known.
        balance: Option<u32>,
    }

    /// How much a rank has exchanged with one peer under one tag.
    ChannelCounts {
        /// The other rank.
        peer: Rank,
        /// Sends to it.
        sent: u64,
        /// Receives from it.
        received: u64,
        ..
        /// The tag.
        tag: i64,
        /// The digest of those sends, or 0 if it is not known.
        sent_digest: u32,
        /// The digest of those receives, or 0 if it is not known.
        received_digest: u32,
    }

    /// The rank has stopped moving, and this is where its threads are. It holds until the next call of one that is not
    /// in the background.
    Stall {
        /// When it last moved, on the rank's clock.
        since_ns: u64,
        ..
        /// Its threads.
        threads: Shared<Vec<ThreadStack>>,
        /// Whether it is too soon to call that a stall, so that this only says where the rank is.
        early: bool,
    }

    /// A thread makes its next calls while it handles an exception. A later record for the same thread replaces this one.
    Handling {
        ..
        /// The thread.
        thread: ThreadId,
        /// The exception's type and message. Absent if it handles none any more.
        exception: Option<String>,
        /// Where that was raised, innermost frame first.
        traceback: Vec<Frame>,
        /// Whether the thread has rather come to its end, or to that of its task, by this exception or without one. That
        /// holds until its next call.
        ended: bool,
    }

    /// Where one thread is.
    ThreadStack {
        /// Its frames, innermost first.
        frames: Vec<Frame>,
        ..
        /// Its id, if it is the main thread or has made a recorded call.
        thread: Option<ThreadId>,
        /// Its name.
        name: Option<String>,
    }

    /// Records are missing at this point.
    Lost {
        /// Why.
        reason: String,
        ..
    }

    /// How the rank ended. In a trace it is each rank's last record.
    End {
        /// The outcome.
        state: EndState,
        ..
        /// The signal that ended it, or that it got before it ended by itself.
        signal: Option<i32>,
        /// Its exit status.
        exit_code: Option<i32>,
        /// The exception that ended it: its type and message.
        exception: Option<String>,
        /// Where that exception was raised, innermost frame first.
        traceback: Vec<Frame>,
        /// When the process last showed that it was alive, on the rank's clock.
        heartbeat_ns: Option<u64>,
        /// What else is known, such as why the state is unknown.
        reason: Option<String>,
        /// For how long by then it had neither made a call, nor used the CPU or done I/O to speak of.
        quiet_ns: Option<u64>,
        /// For how long by then it had been waiting for work. No `host_span` has that wait.
        idle_ns: Option<u64>,
    }
}

impl Counts {
    /// How many ops these are.
    pub fn ops(&self) -> u64 {
        let messages = self.groups.iter().flat_map(|group| &group.channels).flat_map(|it| [it.sent, it.received]);
        self.groups.iter().map(|group| group.collectives).chain(messages).fold(0, u64::saturating_add)
    }
}

impl Lost {
    /// What a reader should be told of a rank whose records stop for this reason.
    pub fn caveat(reason: &str) -> String {
        format!("its records are cut off: {reason}")
    }
}

impl End {
    pub fn new(state: EndState) -> Self {
        Self { state, ..Self::default() }
    }

    /// For a rank of which another tool has seen a stretch, with no sign of trouble at its end.
    pub fn of_window() -> Self {
        Self::unknown(END_OF_WINDOW)
    }

    /// Whether the recording was limited to a range of steps or to another tool's window, and ends for that reason
    /// while the job went on.
    pub fn is_end_of_range(&self) -> bool {
        let reason = self.reason.as_deref().unwrap_or_default();
        reason.starts_with("recording was limited to steps") || reason == END_OF_WINDOW
    }

    /// The words in an exception that speak of a timeout.
    pub fn timeout_words(exception: &str) -> impl Iterator<Item = &'static str> + use<> {
        let text = exception.to_lowercase();
        ["timed out", "timeout"].into_iter().filter(move |words| text.contains(words))
    }

    pub fn has_timed_out(&self) -> bool {
        self.exception.as_deref().is_some_and(|text| Self::timeout_words(text).next().is_some())
    }

    /// Why it is unknown, unless one of the rank's notes says that.
    pub fn caveat(&self, notes: &[String]) -> Option<String> {
        let reason = self.reason.as_ref().filter(|reason| self.state == EndState::Unknown && !notes.contains(reason));
        reason.map(|reason| format!("how it ended is unknown: {reason}"))
    }

    pub fn unknown(reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..Self::default() }
    }
}
