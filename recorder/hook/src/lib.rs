//! `commtrace._native`: connects torch to the recorder.
//!
//! Calls arrive by two hooks. The native one, in [`torch_abi`], is called by torch's C++ without the GIL. The portable
//! one is Python, and calls the functions in [`api`]. Both read an op's arguments through [`forms`] and go on through
//! one [`session`], so they write the same records. `python/commtrace/_native.pyi` describes the module to Python.

mod api;
mod call;
mod data;
mod direct;
mod forms;
mod handled;
mod interruptions;
mod repeats;
mod routes;
mod session;
mod stacks;
mod torch_abi;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::api::abi::{NativeKernels, address_of, locate_torch, probe_gpu_trace, trace_gpu};
    #[pymodule_export]
    use crate::api::bracket::use_autograd_engine;
    #[pymodule_export]
    use crate::api::calls::{
        Call, Form, Handle, announce_batch, enter_backward, enter_creation, enter_destruction, enter_get_future,
        enter_op, enter_stream_wait, enter_wait, expect_future, launch_block, leave_backward, leave_stream_wait,
        open_batch, stepped, take_last_op, times_device, watch_for_op,
    };
    #[pymodule_export]
    use crate::api::custom::{CustomCall, enter_custom_op, enter_custom_wait, enter_unrecorded, in_custom_op};
    #[pymodule_export]
    use crate::api::data::{parameters, updated};
    #[pymodule_export]
    use crate::api::endings::{
        creation_failed, dying, exit, finish, has_issued_ops, intercept_signal, suspect, thread_ended, wind_down,
    };
    #[pymodule_export]
    use crate::api::graphs::{Graph, Launch};
    #[pymodule_export]
    use crate::api::hangs::explain_hangs;
    #[pymodule_export]
    use crate::api::host_spans::{clock_ns, collecting, compiled, waited_for_input};
    #[pymodule_export]
    use crate::api::latecomer::Latecomer;
    #[pymodule_export]
    use crate::api::nccl::{NcclCall, NcclFunction, end_nccl_group, start_nccl_group};
    #[pymodule_export]
    use crate::api::passes::{begin_pass, check_step, end_pass, enter_idle, leave_idle, step};
    #[pymodule_export]
    use crate::api::reading::{Records, read_trace};
    #[pymodule_export]
    use crate::api::setup::{
        abandon, check_spool, close_world, define_group, forget_route, has_cuda_driver, is_recording, job_id,
        job_settings, mark_idle, mark_registered, mark_unseen, name_thread, note, open_world, other_nccl_plugin,
        parse_max_size, set_route, start, use_device,
    };
    #[pymodule_export]
    use crate::interruptions::is_interruption;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const NCCL_PLUGIN_FILE: &str = commtrace_schemas::NCCL_PLUGIN_FILE;
    #[pymodule_export]
    const DEFAULT_MAX_SIZE: &str = commtrace_schemas::shard::DEFAULT_MAX_SIZE;
}
