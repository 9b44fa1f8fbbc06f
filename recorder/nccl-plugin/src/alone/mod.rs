//! Records a process that has no torch world, such as a C++ program. Each device that it uses is a rank.
//!
//! A rank takes its first communicator for its world. The merge then unites the worlds that share a later one.

mod options;
mod stacks;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock};

use commtrace_recorder::{Caller, OsThread, Recorder, WorldId, environment, lock};
use commtrace_schemas::folder::DIRECT_WORLD;
use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{End, EndState, Origin, Process, Rank, Run};
use options::{MAIN_THREAD, Options};
use stacks::Stacks;

use crate::comm::Identity;
use crate::{Host, objects};

const UNSEEN: &str = "without torch, host syncs, waits between streams and steps are not in the trace";

/// They are never freed, since a communicator holds its host without counting.
static RANKS: Mutex<Vec<&'static Alone>> = Mutex::new(Vec::new());

struct Alone {
    recorder: Arc<Recorder>,
    world: WorldId,
    device: Option<u32>,
    stacks: Stacks,
    /// The one that called first. NCCL may create a communicator on a thread of its own.
    main_thread: OnceLock<OsThread>,
    comms: Mutex<Comms>,
}

struct Comms {
    ids: Vec<String>,
    alive: usize,
}

/// The rank that a new communicator belongs to. `nccl` is an address in the library.
pub(crate) fn join(comm: &Identity, device: Option<u32>, nccl: *const ()) -> Option<&'static dyn Host> {
    let mut ranks = lock(&RANKS);
    // A rank whose communicators are all gone has let go of the device, so a new one begins a new world.
    for over in ranks.extract_if(.., |rank| rank.device == device && lock(&rank.comms).alive == 0) {
        over.recorder.finish(End::new(EndState::Finished));
    }
    if let Some(&known) = ranks.iter().find(|rank| rank.device == device && rank.admit(&comm.id)) {
        return Some(known);
    }
    let new = Box::leak(Box::new(Alone::start(comm, device, nccl)?));
    ranks.push(new);
    Some(new)
}

impl Alone {
    fn start(comm: &Identity, device: Option<u32>, nccl: *const ()) -> Option<Self> {
        let Options { settings, labels } = Options::from_environment()?;
        let recorder = Recorder::start(settings, Box::new(stacks::Unreadable));
        recorder.end_with_process();
        let run = Run {
            world_size: comm.size,
            world: format!("{DIRECT_WORLD}{}", comm.id),
            origin: Origin::Recorded,
            tool_version: env!("CARGO_PKG_VERSION").to_owned(),
            started_ns: Some(now_ns()),
            job_id: environment::job_id(),
            labels,
            ..Run::default()
        };
        let world = recorder.open_world(&run, Rank(comm.rank), process(nccl))?;
        recorder.note(UNSEEN);
        if let Some(device) = device {
            recorder.use_device("cuda", device, true);
        }
        let comms = Mutex::new(Comms { ids: vec![comm.id.clone()], alive: 1 });
        Some(Self { recorder, world, device, stacks: Stacks::default(), main_thread: OnceLock::new(), comms })
    }

    /// Takes on a communicator, unless it is a rank of that one already.
    fn admit(&self, id: &String) -> bool {
        let mut comms = lock(&self.comms);
        let is_new = !comms.ids.contains(id);
        if is_new {
            comms.ids.push(id.clone());
            comms.alive += 1;
        }
        is_new
    }
}

impl Host for Alone {
    fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    fn world(&self) -> Option<WorldId> {
        Some(self.world)
    }

    fn is_idle(&self, description: &str) -> bool {
        std::env::var("COMMTRACE_IDLE_GROUPS")
            .is_ok_and(|names| names.split(',').any(|name| name.trim() == description))
    }

    fn caller(&'static self, _: Option<u32>) -> Caller {
        let this = OsThread::current();
        let thread = if this == *self.main_thread.get_or_init(|| this) { MAIN_THREAD } else { this };
        Caller { thread: self.recorder.thread(thread, None), stack: self.stacks.current(&self.recorder), stream: None }
    }

    /// After its last communicator a program may reset the device, which destroys the recorder's events.
    fn comm_ends(&self) {
        let mut comms = lock(&self.comms);
        comms.alive -= 1;
        if comms.alive == 0 {
            self.recorder.flush_device(false);
        }
    }
}

fn process(nccl: *const ()) -> Process {
    let library = objects::containing(nccl).map(|object| object.path);
    let get_version = library.as_ref().and_then(|path| objects::keep_loaded(path)?.symbol(c"ncclGetVersion"));
    let version = get_version.map(|function| {
        let mut code = 0;
        // SAFETY: NCCL has always had this function with this signature.
        unsafe { std::mem::transmute::<*const (), extern "C" fn(&mut c_int) -> c_int>(function)(&mut code) };
        ("nccl".to_owned(), format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
    });
    Process {
        host: std::fs::read_to_string("/proc/sys/kernel/hostname").ok().map(|name| name.trim().to_owned()),
        pid: Some(std::process::id()),
        hook: Some("nccl".to_owned()),
        versions: BTreeMap::from_iter(version).into(),
        settings: environment::settings().into(),
        library: library.map(|path| path.to_string_lossy().into_owned()),
        ..Process::default()
    }
}
