//! How a rank ends.

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{End, EndState};

use crate::log::warn;
use crate::{Recorder, WorldId};

/// How long the end of a recording waits for its spools to be copied.
const PATIENCE_NS: u64 = 10_000_000_000;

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
        let mut state = self.state();
        state.log.worlds().for_each(|world| state.log.close(world, end.clone()));
        drop(state);
        let deadline_ns = now_ns() + PATIENCE_NS;
        for copier in self.statuses.copiers().filter(|copier| !copier.wait(copier.close(), deadline_ns)) {
            let (copy, spool) = (copier.copy.display(), copier.spool.display());
            warn(&format!("{copy} could not be brought up to date; its newest ops are in the shard {spool}"));
        }
        self.deactivate();
    }
}
