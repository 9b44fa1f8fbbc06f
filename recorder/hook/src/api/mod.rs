//! The functions and classes of `commtrace._native`. Those that record do nothing when no session is recording.

pub mod abi;
pub mod bracket;
pub mod calls;
pub mod custom;
pub mod data;
pub mod endings;
pub mod graphs;
pub mod hangs;
pub mod host_spans;
pub mod latecomer;
pub mod nccl;
pub mod passes;
pub mod reading;
pub mod setup;
mod values;

use crate::session::Session;

/// Runs `body` if a session is recording.
pub fn record(body: impl FnOnce(&'static Session)) {
    Session::with(|session| {
        body(session);
        Some(())
    });
}
