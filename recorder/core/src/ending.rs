//! How a rank ends.

use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{End, EndState};

use crate::{Recorder, WorldId};

impl Recorder {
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
        if end.state != EndState::Finished {
            self.witness_neighbour();
        }
        let log = &mut self.state().log;
        log.worlds().for_each(|world| log.close(world, end.clone()));
        self.active.store(false, Relaxed);
    }
}
