//! The `nccl` backend: a process for each rank, started and watched by the process that was asked for the replay.

mod calls;
mod communicator;
mod compute;
mod cuda;
mod environment;
mod gpu;
mod gpus;
mod graphs;
mod protocol;
mod stretches;
mod supervisor;
mod timeline;
mod verifier;
mod worker;

pub(crate) use calls::refuses;
pub use gpus::{Gpus, NoGpu};
pub(crate) use supervisor::run;
pub use worker::{WORKER_FLAG, run_worker};
