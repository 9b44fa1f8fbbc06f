//! The `nccl` backend: a process for each rank, started and watched by the process that was asked for the replay.

mod calls;
mod communicator;
mod cuda;
mod gpu;
mod protocol;
mod stretches;
mod supervisor;
mod timeline;
mod verifier;
mod worker;

pub(crate) use calls::refuses;
pub use cuda::{Gpus, NoGpu};
pub(crate) use supervisor::run;
pub use worker::{WORKER_FLAG, run_worker};
