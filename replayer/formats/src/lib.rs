//! Other formats that a trace can be written in, one module each.

pub mod perfetto;
pub mod pytorch;
