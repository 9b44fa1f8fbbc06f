//! Other tools' formats, one module each: those that [`import`] reads, and those that a trace can be written in.

mod capture;
pub mod execution_trace;
mod flight_recorder;
pub mod import;
mod kineto;
mod members;
mod memo;
pub mod nccl_tests;
pub mod perfetto;
pub mod pytorch;
pub mod redact;
mod sources;
mod torch;
