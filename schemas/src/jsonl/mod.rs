//! The text form of a trace: one JSON object a record, for grepping and for writing by hand.

mod line;
mod read;
mod schema;
mod write;

pub(crate) use read::read;
pub use schema::schema;
pub use write::{write, write_entries};
