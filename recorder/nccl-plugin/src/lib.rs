//! An NCCL profiler plugin that records collectives, sends and receives, whoever calls them.
//!
//! A process has one recorder for its torch calls, in the Python module, and direct calls belong in the same shard. So
//! that module is linked with a second copy of this crate. NCCL loads the first, which passes everything on to the
//! second if the process has it. The copy that is in charge records into the torch recording if there is one
//! ([`Host`]), and else on its own ([`alone`]).
//!
//! The first copy also passes everything on to the plugin that NCCL would have loaded in its place ([`chain`]).

mod abi;
mod alone;
mod calls;
mod chain;
mod comm;
mod events;
mod exports;
mod launch;
mod objects;
mod proxy;

use std::ffi::CStr;
use std::sync::OnceLock;

pub use abi::Table;
use commtrace_recorder::{Caller, Recorder, WorldId};
use commtrace_schemas::OpKey;

/// The Python module, which lies beside the plugin, and its function that gives its copy's [`Table`].
const MODULE: &str = "_native.abi3.so";
const MODULE_ENTRY: &CStr = c"commtrace_nccl_table";

static FRAMEWORK: OnceLock<Framework> = OnceLock::new();

/// Gives the process's latest torch recording, also if that has ended.
type Framework = fn() -> Option<&'static dyn Host>;

/// A recording that direct calls go into.
pub trait Host: Sync {
    fn recorder(&self) -> &Recorder;

    fn world(&self) -> Option<WorldId>;

    /// Whether the user has said that a long wait on a group of this description is no hang.
    fn is_idle(&self, description: &str) -> bool;

    /// The calling thread and its stack, for a call on `device`.
    fn caller(&'static self, device: Option<u32>) -> Caller;

    fn cover(&self) -> Cover {
        Cover::None
    }

    /// One of its communicators is being destroyed.
    fn comm_ends(&self) {}
}

/// The recorded call, if any, that the calling thread is in. What NCCL is asked to do there is in the trace already.
pub enum Cover {
    None,
    Op(OpKey),
    Other,
}

/// This copy's functions, which from now on record into the host that `framework` gives, whenever that is recording.
pub fn table_for(framework: Framework) -> &'static Table {
    FRAMEWORK.get_or_init(|| framework);
    &events::TABLE
}

fn framework() -> Option<&'static dyn Host> {
    FRAMEWORK.get()?().filter(|host| host.recorder().is_active() && host.world().is_some())
}

/// As after its steps, or with a full disk. No recording of direct calls alone may then take its place.
fn framework_has_ended() -> bool {
    FRAMEWORK.get().and_then(|latest| latest()).is_some_and(|host| !host.recorder().is_active())
}

/// The functions of the copy that is in charge.
fn in_charge() -> &'static Table {
    static CHOSEN: OnceLock<&Table> = OnceLock::new();
    CHOSEN.get_or_init(|| {
        // NCCL unloads a plugin with its last communicator, and this one has threads and signal handlers.
        let own = objects::containing(in_charge as *const ()).inspect(|own| _ = objects::keep_loaded(&own.path));
        let entry = own.and_then(|own| objects::keep_loaded(&own.path.with_file_name(MODULE))?.symbol(MODULE_ENTRY));
        // SAFETY: the module comes from the same build, defines the function with this signature, and stays loaded.
        entry.map_or(&events::TABLE, |entry| unsafe {
            std::mem::transmute::<*const (), extern "C" fn() -> &'static Table>(entry)()
        })
    })
}
