//! Writes what one rank of a replay does to its shard, through the same writer as the recorder.
//!
//! Encoding a call costs a tenth of what NCCL takes to enqueue it. So a lane may only note the time in a backlog, which
//! is written ahead of any other record, or when someone calls [`Journal::flush`].

mod memory;
mod round;
mod shard;
mod virtual_time;

use std::io;
use std::path::Path;

use commtrace_model::{CallId, Comm, CommKind, LaneId, LaunchId};
use commtrace_schemas::shard::{Status, now_ns};
use commtrace_schemas::{
    Communicator, Compute, Device, Done, End, EndState, Entry, Process, Record, Return, StreamId, ThreadId,
};
use memory::{Event, Events};
use parking_lot::{Mutex, MutexGuard, RwLock};
use shard::Shard;
pub(crate) use virtual_time::VirtualJournal;

use crate::RunConfig;
use crate::script::{Batch, CallRecords, Script};
use crate::soak::RoundInputs;

pub(crate) struct Journal<'a> {
    script: &'a Script,
    /// The shard's.
    status: RwLock<Option<Status>>,
    state: Mutex<State>,
    /// Never grows past the capacity that it starts with.
    backlog: Mutex<Vec<(u64, Note)>>,
}

#[derive(Clone, Copy)]
enum Note {
    Enter(CallId, u32),
    Leave(LaneId),
    Step(LaneId, StreamId),
    Compute(LaneId, StreamId, u64),
}

struct State {
    store: Store,
    calls: CallRecords,
    /// Trades places with the backlog while that is written.
    spare: Vec<(u64, Note)>,
    has_ended: bool,
    /// Set when the run is being taken down.
    is_closed: bool,
    ops_completed: u64,
    /// The round's.
    inputs: RoundInputs,
    /// In a soak, how long each launch took when it last ran.
    durations_ns: Vec<u64>,
}

impl Note {
    fn for_each_record(self, calls: &mut CallRecords, mut visit: impl FnMut(&Record)) {
        visit(&match self {
            Self::Enter(call, round) => return calls.in_round(call, round).iter().for_each(|it| visit(&it.record)),
            Self::Leave(lane) => Return { thread: ThreadId(lane.0), failed: false }.into(),
            Self::Step(lane, stream) => calls.next_step(lane, stream).into(),
            Self::Compute(lane, stream, duration_ns) => {
                Compute { duration_ns, stream, thread: ThreadId(lane.0) }.into()
            }
        });
    }
}

enum Store {
    Shard(Box<Shard>),
    Memory(Events),
}

impl State {
    fn write_note(&mut self, t_ns: u64, note: Note) {
        match &mut self.store {
            Store::Shard(shard) => note.for_each_record(&mut self.calls, |record| shard.write(Some(t_ns), record)),
            Store::Memory(events) => events.push(t_ns, Event::Note(note)),
        }
    }
}

impl<'a> Journal<'a> {
    /// `backlog` is how many notes may wait to be written. With 0, a call is in the shard before it is made. Without
    /// a folder there is no shard, and the records are for [`Self::take_records`].
    pub fn create<'f>(
        folder: impl Into<Option<&'f Path>>,
        script: &'a Script,
        config: RunConfig,
        mut process: Process,
        device: Device,
        backlog: usize,
    ) -> io::Result<Self> {
        process.host = Some(crate::cluster::host_name());
        process.pid = Some(std::process::id());
        let opening = vec![Entry::untimed(process), Entry::untimed(Device { tracks_completion: true, ..device })];
        let (store, status) = match folder.into() {
            Some(folder) => {
                Shard::create(folder, script, opening).map(|(it, status)| (Store::Shard(it.into()), Some(status)))?
            }
            None => (Store::Memory(Events::new(opening)), None),
        };
        // Filled once, so that their pages are there when the run begins.
        let [backlog, spare] = [(); 2].map(|()| {
            let mut notes = std::hint::black_box(vec![(u64::MAX, Note::Leave(LaneId(0))); backlog]);
            notes.clear();
            notes
        });
        let mut state = State {
            store,
            calls: script.calls.clone(),
            spare,
            has_ended: false,
            is_closed: false,
            ops_completed: 0,
            inputs: RoundInputs::new(script, config, 0),
            durations_ns: vec![0; config.soak.map_or(0, |_| script.launches.len())],
        };
        state.restate(script);
        Ok(Self { script, status: RwLock::new(status), state: Mutex::new(state), backlog: Mutex::new(backlog) })
    }

    pub fn write(&self, record: impl Into<Record>) {
        let (record, mut state) = (record.into(), self.caught_up());
        state.has_ended |= matches!(record, Record::End(_));
        match &mut state.store {
            Store::Shard(shard) => shard.write(Some(now_ns()), &record),
            Store::Memory(events) => events.push(now_ns(), Event::Record(record.into())),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().has_ended
    }

    /// Shows that the process is alive.
    pub fn beat(&self) {
        self.status.read().iter().for_each(Status::beat);
    }

    pub fn flush(&self) {
        drop(self.caught_up());
    }

    /// Ends a rank that is still running as Ctrl-C would, so that it is not taken for a stalled one.
    pub fn interrupt(&self) {
        self.state.lock().is_closed = true;
        if !self.caught_up().has_ended {
            self.write(End { signal: Some(libc::SIGINT), ..End::new(EndState::Died) });
        }
    }

    /// Notes that a call begins, and says whether it has a record that needs a return.
    pub fn enter(&self, call: CallId, round: u32) -> bool {
        self.note(Note::Enter(call, round));
        self.script.calls.returns(call)
    }

    pub fn leave(&self, lane: LaneId) {
        self.note(Note::Leave(lane));
    }

    pub fn step(&self, lane: LaneId, stream: StreamId) {
        self.note(Note::Step(lane, stream));
    }

    pub fn compute(&self, lane: LaneId, stream: StreamId, ns: u64) {
        self.note(Note::Compute(lane, stream, ns));
    }

    /// Notes that a communicator has been created or connected, which began at `start_ns`.
    pub fn connected(&self, comm: &Comm, start_ns: u64, memory_bytes: Option<u64>) {
        let other = comm.ranks.iter().copied().find(|&rank| rank != self.script.program.rank);
        let (peer, duration_ns) = (other.filter(|_| comm.kind != CommKind::Group), Some(now_ns() - start_ns));
        self.write(Communicator { pg_id: comm.pg_id, duration_ns, memory_bytes, peer });
        self.moved();
    }

    pub fn done(&self, launch: LaunchId, round: u32, done_ns: u64, duration_ns: Option<u64>) {
        let Batch { items, member, .. } = self.script.batch(launch);
        let (call, member) = (self.script.program.launch(launch).call, *member);
        let (mut state, ops) = (self.caught_up(), items.len() as u64);
        match &mut state.store {
            Store::Shard(shard) => {
                let (key, done_ns) = (self.script.calls.key_in(call, round), Some(done_ns));
                shard.write(None, &Done { key, done_ns, duration_ns, member, ..Done::default() }.into());
            }
            Store::Memory(events) => {
                events.push(done_ns, Event::Done { call, round, member, duration_ns: duration_ns.unwrap_or(0) });
            }
        }
        state.ops_completed += ops;
        if let Some(kept) = state.durations_ns.get_mut(launch.index()) {
            *kept = duration_ns.unwrap_or(0);
        }
        self.status.read().iter().for_each(|status| status.add_progress(ops));
        drop(state);
        self.moved();
    }

    /// Tells the watchdog that the rank has moved: it is stuck, if at all, only from now.
    pub fn moved(&self) {
        self.status.read().iter().for_each(|status| status.set_stuck_since(Some(now_ns())));
    }

    fn note(&self, note: Note) {
        let (t_ns, mut backlog) = (now_ns(), self.backlog.lock());
        if backlog.len() < backlog.capacity() {
            return backlog.push((t_ns, note));
        }
        drop(backlog);
        self.caught_up().write_note(t_ns, note);
    }

    /// The state, with the backlog written.
    fn caught_up(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let mut notes = std::mem::take(&mut state.spare);
        std::mem::swap(&mut notes, &mut self.backlog.lock());
        notes.drain(..).for_each(|(t_ns, note)| state.write_note(t_ns, note));
        state.spare = notes;
        state
    }
}
