//! Registers a rank's pool with the communicators with which the job had registered memory.

use commtrace_model::{CommId, CommKind};
use commtrace_nccl_sys::Nccl;
use commtrace_schemas::Registration;

use super::{Buffer, Communicator, Gpu, Result, Stream};
use crate::protocol::Report;
use crate::script::Script;

/// `NCCL_WIN_REQUIRED_ALIGNMENT`.
const PAGE: usize = 4096;

/// Memory that is to be registered comes from NCCL's allocator, as the job's did. NVLS and windows take no other.
pub(super) fn allocate(nccl: &Nccl, script: &Script, bytes: usize, stream: Stream) -> Result<Buffer> {
    let is_registered = script.comms.keys().any(|&id| wanted(script, id).is_some());
    let Some(allocate) = nccl.mem_alloc.filter(|_| is_registered) else { return Buffer::zeroed(bytes, stream) };
    let (mut address, bytes) = (std::ptr::null_mut(), bytes.checked_next_multiple_of(PAGE).unwrap_or(bytes));
    // SAFETY: the first call writes one address, of so many bytes, which are never freed.
    unsafe {
        nccl.check(allocate(&mut address, bytes))?;
        Buffer::zeroed_at(address as u64, bytes, stream)
    }
}

/// torch registers memory with a group's own communicator, and not with those of its pairs.
fn wanted(script: &Script, id: CommId) -> Option<Registration> {
    let comm = Some(&script.comms[&id]).filter(|comm| comm.kind == CommKind::Group)?;
    script.group(comm.pg_id)?.registered
}

impl Gpu<'_> {
    /// For a window, returns when all the communicator's ranks have called it.
    pub(super) fn register(&self, id: CommId, comm: &Communicator<'_>) -> Result<()> {
        let Some(wanted) = wanted(self.script, id) else { return Ok(()) };
        let lacks = |what: &str| {
            let version = self.nccl.version();
            (self.tell)(Report::Note(format!("NCCL {version} {what}, so ops may run on other kernels than the job's")));
        };
        if wanted == Registration::Windows {
            if comm.register_window(&self.memory)? {
                return Ok(());
            }
            lacks("makes no symmetric window on these GPUs");
        }
        if !comm.register(&self.memory)? {
            lacks("cannot register buffers");
        }
        Ok(())
    }
}
