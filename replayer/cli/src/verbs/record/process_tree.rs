//! The processes that descend from this one. A process group would not do: launchers give each rank a session.

pub(super) use commtrace_schemas::shard::descendants;
use rustix::process::{Pid, Signal, kill_process};

pub(super) fn signal_descendants(signal: Signal) {
    for pid in descendants().into_iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())) {
        let _ = kill_process(pid, signal); // it may have ended by itself
    }
}
