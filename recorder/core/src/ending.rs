//! How a rank ends.

use std::sync::{Arc, Once};

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{End, EndState};

use crate::chain::Chain;
use crate::log::warn;
use crate::{Recorder, WorldId, signals};

/// How long the end of a recording waits for its spools to be copied.
const PATIENCE_NS: u64 = 10_000_000_000;

/// The recorders that end with a process, and its id. A forked child has the list, and none of their threads.
static BOUND: Chain<(Arc<Recorder>, u32)> = Chain::new();

fn bound() -> impl Iterator<Item = &'static Recorder> {
    let is_running = |(recorder, pid): &&(Arc<Recorder>, u32)| *pid == std::process::id() && recorder.is_active();
    BOUND.iter().filter(is_running).map(|(recorder, _)| &**recorder)
}

impl Recorder {
    /// Has the recorder told of the process's exit status and fatal signals. The library that calls this must stay
    /// loaded.
    pub fn end_with_process(self: &Arc<Self>) {
        unsafe extern "C" {
            /// glibc's `atexit` that is also told the status.
            fn on_exit(function: extern "C" fn(i32, usize), argument: usize) -> i32;
        }
        extern "C" fn exiting(status: i32, _: usize) {
            Recorder::exit_all(status);
        }
        static HOOKS: Once = Once::new();
        BOUND.push((self.clone(), std::process::id()));
        HOOKS.call_once(|| {
            // SAFETY: the function has the signature that glibc asks for.
            unsafe { on_exit(exiting, 0) };
            signals::listen(|signal, fate| bound().for_each(|recorder| recorder.note_signal(signal, fate)));
        });
    }

    /// Ends every recording that is to end with the process.
    pub fn exit_all(status: i32) {
        for recorder in bound() {
            recorder.contain(|| {
                recorder.flush_device(status != 0);
                recorder.exit(status);
            });
        }
    }

    /// Writes that the rank is dying. The process may yet linger or be killed, so this cannot wait for its exit.
    pub fn dying(&self, end: End) {
        let mut state = self.state();
        state.log.write_everywhere(Some(now_ns()), &end.clone().into());
        state.cause = Some(end);
    }

    /// Keeps what to blame in case the process goes on to exit with a failing status.
    pub fn suspect(&self, end: End) {
        self.state().cause = Some(end);
    }

    /// Ends the process's part in one world, which it has left for another.
    pub fn close_world(&self, world: WorldId) {
        self.save_vanished();
        self.state().log.close(world, End::new(EndState::Finished));
    }

    /// Ends the recording because the process exits.
    pub fn exit(&self, status: i32) {
        let cause = self.state().cause.take();
        self.finish(match status & 0xff {
            0 => End::new(EndState::Finished),
            code => End { exit_code: Some(code), ..cause.unwrap_or(End::new(EndState::Died)) },
        });
    }

    /// Writes `end` to every shard, and closes them.
    pub fn finish(&self, end: End) {
        self.save_vanished();
        if end.state != EndState::Finished {
            self.witness_neighbour();
        }
        let mut state = self.state();
        state.log.worlds().for_each(|world| state.log.close(world, end.clone()));
        drop(state);
        self.await_sentinels();
        let deadline_ns = now_ns() + PATIENCE_NS;
        for copier in self.statuses.copiers().filter(|copier| !copier.wait(copier.close(), deadline_ns)) {
            let (copy, spool) = (copier.copy.display(), copier.spool.display());
            warn(&format!("{copy} could not be brought up to date; its newest ops are in the shard {spool}"));
        }
        self.deactivate();
    }
}
