//! Writes what one rank of a replay does to its shard, through the same writer as the recorder.

use std::io;
use std::path::Path;

use commtrace_plan::{CallId, Comm, CommKind, LaneId, LaunchId};
use commtrace_schemas::shard::{ShardWriter, Status, now_ns};
use commtrace_schemas::{Communicator, Device, Done, End, EndState, Process, Record, Return, ThreadId};
use parking_lot::Mutex;

use crate::script::{Logged, Script};

pub(crate) struct Journal<'a> {
    script: &'a Script,
    pub status: Status,
    state: Mutex<State>,
}

struct State {
    /// An error stops the writing. The shard then says so, and the run goes on.
    writer: io::Result<ShardWriter>,
    /// A copy of the script's, whose keys are rewritten in place so that no round allocates.
    calls: Vec<Logged>,
    has_ended: bool,
}

impl State {
    fn write(writer: &mut io::Result<ShardWriter>, t_ns: Option<u64>, record: &Record) {
        if let Ok(Err(error)) = writer.as_mut().map(|writer| writer.append(t_ns, record)) {
            *writer = Err(error);
        }
    }
}

impl<'a> Journal<'a> {
    pub fn create(folder: &Path, script: &'a Script, mut process: Process, device: Device) -> io::Result<Self> {
        let mut writer = ShardWriter::create(folder, &script.run, script.program.rank)?;
        process.host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok().map(|name| name.trim().to_owned());
        process.pid = Some(std::process::id());
        writer.append(None, &process.into())?;
        writer.append(None, &Device { tracks_completion: true, ..device }.into())?;
        script.preamble.iter().try_for_each(|entry| writer.append(None, &entry.record))?;
        let status = writer.status().clone();
        Ok(Self {
            script,
            status,
            state: Mutex::new(State { writer: Ok(writer), calls: script.calls.clone(), has_ended: false }),
        })
    }

    pub fn write(&self, record: impl Into<Record>) {
        let (record, mut state) = (record.into(), self.state.lock());
        state.has_ended |= matches!(record, Record::End(_));
        State::write(&mut state.writer, Some(now_ns()), &record);
    }

    /// Ends a rank that is still running as Ctrl-C would, so that it is not taken for a stalled one.
    pub fn interrupt(&self) {
        if !self.state.lock().has_ended {
            self.write(End { signal: Some(libc::SIGINT), ..End::new(EndState::Died) });
        }
    }

    /// Writes a call's records, and says whether it has any that need a return.
    pub fn enter(&self, call: CallId, round: u32) -> bool {
        let State { writer, calls, .. } = &mut *self.state.lock();
        let (key, now) = (calls[call.index()].key_in(round), Some(now_ns()));
        let mut returns = false;
        for entry in &mut calls[call.index()].entries {
            match (&mut entry.record, key) {
                (Record::Op(op), Some(key)) => op.key = key,
                (Record::Wait(wait), _) => wait.key = key,
                _ => {}
            }
            returns = !matches!(entry.record, Record::EventRecord(_) | Record::StreamWait(_));
            State::write(writer, now, &entry.record);
        }
        returns
    }

    pub fn leave(&self, lane: LaneId) {
        self.write(Return { thread: ThreadId(lane.0), failed: false });
    }

    /// Notes that a communicator has been created or connected, which began at `start_ns`.
    pub fn connected(&self, comm: &Comm, start_ns: u64) {
        let other = comm.ranks.iter().copied().find(|&rank| rank != self.script.program.rank);
        let (peer, duration_ns) = (other.filter(|_| comm.kind != CommKind::Group), Some(now_ns() - start_ns));
        self.write(Communicator { pg_id: comm.pg_id, duration_ns, peer, ..Communicator::default() });
        self.moved();
    }

    pub fn done(&self, launch: LaunchId, round: u32, done_ns: u64, duration_ns: u64) {
        let batch = self.script.batch(launch);
        let (key, done_ns, duration_ns) = (self.script.key_of(launch, round), Some(done_ns), Some(duration_ns));
        let record = Done { key, done_ns, duration_ns, member: batch.member, ..Done::default() };
        State::write(&mut self.state.lock().writer, None, &record.into());
        self.status.add_progress(batch.items.len() as u64);
        self.moved();
    }

    /// Tells the watchdog that the rank has moved: it is stuck, if at all, only from now.
    pub fn moved(&self) {
        self.status.set_stuck_since(Some(now_ns()));
    }
}
