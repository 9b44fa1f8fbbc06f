//! Records that describe the run and define what other records name.

use std::collections::BTreeMap;
use std::path::Path;

use crate::vocabulary::Unseen;
use crate::{Init, Origin, PgId, Rank, Registration, Shared, StackId, StreamId, ThreadId};

records! {
    /// The world that the trace holds: the ranks of one rendezvous and attempt.
    Run {
        /// The number of ranks.
        world_size: u32,
        ..
        /// An id that all ranks of this world share, and no other world has.
        world: String,
        /// What made the trace.
        origin: Origin,
        /// The version of the program that made it.
        tool_version: String,
        /// When the world began, in ns since the Unix epoch.
        started_ns: Option<u64>,
        /// How many times the launcher had restarted the job.
        attempt: u32,
        /// The scheduler's or launcher's id for the job.
        job_id: Option<String>,
        /// The user's labels.
        labels: BTreeMap<String, String>,
        /// For a replay, the backend that ran it.
        replay_backend: Option<String>,
        /// Whether calls have been dropped, so that the time between those that are left is not compute.
        thinned: bool,
        /// For a replay, the ops that it left out and the waits that had no op, over all ranks and rounds.
        ops_skipped: u64,
        /// For a replay, whether it ran on `cpu` for want of a GPU, and not because it was told to.
        fell_back: bool,
        /// For a replay, what went wrong, such as wrong data.
        failure: Option<String>,
        /// For a replay, how many of its first steps were run only to warm up.
        warm_up_steps: u32,
        /// For a replay, the options that bear on its time and were not the default, by their flags' names without dashes.
        replay_options: BTreeMap<String, String>,
        /// The other tool's format that it was read from: `flight-recorder`, `execution-trace` or `kineto`.
        imported_from: Option<String>,
        /// For a replay, how many ranks ran where there were fewer CPU cores than ranks.
        crowded_ranks: u32,
    }

    /// A process group with one backend. Ranks that only took part in creating it define it too.
    Group {
        /// The id by which keys name it.
        pg_id: PgId,
        /// Its members, in the order of their ranks within the group.
        ranks: Vec<Rank>,
        ..
        /// The framework's name for it, under which its members meet. Names are not unique.
        name: Option<String>,
        /// `nccl`, `gloo` or another library. Every group but a `gloo` one behaves as NCCL does.
        backend: Option<String>,
        /// When its communicator is created. Unknown behaves as lazy.
        init: Init,
        /// What it is for, such as `mesh_tp`.
        description: Option<String>,
        /// The group that it was split from. Unless that is a `gloo` group, all its members join the split.
        parent: Option<PgId>,
        /// The library's options for it, such as NCCL's `max_ctas`, where they are not the default.
        options: BTreeMap<String, String>,
        /// Whether its stream has high priority.
        high_priority: bool,
        /// Whether the job idles in ops on it, so that a long wait there is no hang.
        idle: bool,
        /// Whether its members, or which ops are on it, are a guess, on which no finding may rest.
        guessed: bool,
        /// NCCL's id, in hexadecimal, if it is a communicator on which the job calls NCCL directly.
        comm_id: Option<String>,
        /// Only in a shard, which does not know such a group's `ranks`: the process's own place in it.
        seat: Option<Seat>,
        /// Whether a send or receive outside a batch has a two-rank communicator. If absent, it has unless `init` is eager.
        pairs: Option<bool>,
        /// Whether torch's `nccl2` backend runs it, which makes other NCCL calls for some ops than the older one.
        nccl2: bool,
        /// How long the library lets an op on it wait.
        timeout_ns: Option<u64>,
        /// How memory was registered with its communicator, if any is known to have been. Windows outrank buffers.
        registered: Option<Registration>,
    }

    /// A process's place in an NCCL communicator.
    Seat {
        /// Its rank within the communicator.
        rank: u32,
        /// How many ranks the communicator has.
        size: u32,
        ..
        /// Whether it has made a direct call on the communicator.
        used: bool,
    }

    /// The process that ran the rank. A later record replaces an earlier one.
    Process {
        ..
        /// The host's name.
        host: Option<String>,
        /// The process id.
        pid: Option<u32>,
        /// How calls were caught: `native` or `portable`.
        hook: Option<String>,
        /// Versions, under the names `python`, `torch`, `cuda`, `rocm`, `nccl` and `driver`.
        versions: Shared<BTreeMap<String, String>>,
        /// The variables of torch, CUDA, NCCL and its network libraries, with those from NCCL's configuration files.
        /// `<withheld>` stands for a value, or a part of one, that is not kept.
        settings: Shared<BTreeMap<String, String>>,
        /// The file from which the communication library was loaded.
        library: Option<String>,
        /// The sorts of call that the recorder could not see in this release of torch, so that their absence tells nothing.
        unseen: Vec<Unseen>,
        /// How long a wait must last to be a hang, if the user said so.
        hang_timeout_ns: Option<u64>,
    }

    /// The accelerator that the rank uses. A later record replaces an earlier one.
    Device {
        /// `cuda`, `rocm` or another of torch's device types.
        kind: String,
        ..
        /// Its index, as the process sees it.
        index: Option<u32>,
        /// Its model.
        name: Option<String>,
        /// Its UUID.
        uuid: Option<String>,
        /// Whether the rank writes a `done` record for its ops on this device, so that a missing one tells something.
        tracks_completion: bool,
    }

    /// A call stack, written once before the first record that names it.
    Stack {
        /// The id by which records name it.
        id: StackId,
        /// Its frames, innermost first.
        frames: Vec<Frame>,
        ..
    }

    /// One frame of a call stack.
    Frame {
        /// The source file.
        file: Shared<String>,
        ..
        /// The line, from 1.
        line: Option<u32>,
        /// The function's name.
        function: Shared<String>,
        /// Whether the frame belongs to torch, commtrace or Python's own library rather than to the job.
        internal: bool,
    }

    /// A thread. A later record for the same id replaces an earlier one.
    Thread {
        /// The id by which records name it.
        id: ThreadId,
        ..
        /// Its name.
        name: Option<String>,
        /// The thread that waits while this one works for it, as in a backward pass. The two are one lane.
        caller: Option<ThreadId>,
        /// Whether it runs beside the job's work, on groups of its own, as a heartbeat or a listener does. Its calls are no
        /// progress, and its waits no hang.
        background: bool,
        /// Where it waits for work, such as a server's message queue.
        idles_on: Option<String>,
    }

    /// A device stream.
    Stream {
        /// The id by which records name it.
        id: StreamId,
        ..
        /// Its priority. Lower is more urgent.
        priority: i32,
    }

    /// Something that a reader of the trace should be told, such as what its source lacked.
    Note {
        /// The message.
        text: String,
        ..
    }
}

impl Group {
    /// Whether the host is the stream, as on gloo: sync ops and waits block it, and p2p ops are matched by tag.
    #[inline]
    pub fn runs_on_host(&self) -> bool {
        Self::backend_runs_on_host(self.backend.as_deref())
    }

    /// Whether a send or receive outside a batch has a two-rank communicator of its own.
    #[inline]
    pub fn has_pairs(&self) -> bool {
        self.pairs.unwrap_or(self.init != Init::Eager)
    }

    /// [`Self::runs_on_host`], for a group of which only the backend is known yet.
    #[inline]
    pub fn backend_runs_on_host(backend: Option<&str>) -> bool {
        backend == Some("gloo")
    }
}

impl Stack {
    /// The frame that its [`crate::Site`] names.
    pub fn site(&self) -> Option<&Frame> {
        crate::Site::own_frames(&self.frames).first().copied()
    }
}

impl Frame {
    /// `train.py:41`. An absolute path is cut down to the file's name.
    pub fn site(&self) -> String {
        let path = Path::new(&*self.file);
        let file = path.file_name().filter(|_| path.is_absolute()).and_then(|name| name.to_str()).unwrap_or(&self.file);
        self.line.map_or_else(|| file.to_owned(), |line| format!("{file}:{line}"))
    }

    /// The frame that a text such as `train.py:41` names.
    pub fn from_site(site: &str) -> Self {
        let parts = site.rsplit_once(':').and_then(|(file, line)| Some((file, Some(line.parse().ok()?))));
        let (file, line) = parts.unwrap_or((site, None));
        Self { file: file.into(), line, ..Self::default() }
    }
}
