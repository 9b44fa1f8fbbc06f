//! Lets the NCCL plugin record into the session.

use commtrace_recorder::{Caller, Recorder, WorldId};
use nccl_profiler_commtrace::{Cover, Host, Table, table_for};

use crate::api::custom::in_custom_op;
use crate::session::Session;

/// The plugin that NCCL has loaded looks this up, and passes all its calls on.
#[unsafe(no_mangle)]
extern "C" fn commtrace_nccl_table() -> &'static Table {
    table_for(|| Some(Session::latest()?))
}

impl Host for Session {
    fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    fn is_idle(&self, description: &str) -> bool {
        self.idle_groups.iter().any(|name| name == description)
    }

    fn world(&self) -> Option<WorldId> {
        self.recorder.largest_world()
    }

    fn caller(&'static self, device: Option<u32>) -> Caller {
        device.into_iter().for_each(|device| self.use_device(device));
        Session::caller(self, None)
    }

    fn cover(&self) -> Cover {
        // What NCCL chose for a part of a custom op says nothing of the whole.
        if in_custom_op() { Cover::Other } else { crate::call::cover() }
    }
}
