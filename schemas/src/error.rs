//! Why a trace could not be opened. Damage inside a trace is no error: it reads as a [`crate::Lost`] record.

use std::io;
use std::path::{Path, PathBuf};

use crate::FORMAT_VERSION;
use crate::limits::Excess;
use crate::text::plain;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", plain(&path.to_string_lossy()))]
    Read { path: PathBuf, cause: io::Error },

    #[error(
        "{} is not a trace: needed a trace file, a folder of shards or JSON Lines, and found {found}; \
         make one with `commtrace record -o trace.msgpack -- COMMAND`",
        path.display()
    )]
    NotATrace { path: PathBuf, found: String },

    #[error(
        "{} has format version {found}, and this commtrace reads up to version {FORMAT_VERSION}; upgrade commtrace",
        path.display()
    )]
    NewerFormat { path: PathBuf, found: u32 },

    #[error("{} {excess}", path.display())]
    TooLarge { path: PathBuf, excess: Excess },

    #[error("{} holds {count} worlds; choose one with --world NUMBER:\n{list}", path.display())]
    SeveralWorlds { path: PathBuf, count: usize, list: String },

    #[error("{} has no world {wanted:?}; it holds:\n{list}", path.display())]
    NoSuchWorld { path: PathBuf, wanted: String, list: String },

    #[error("{}, line {line}: {}", path.display(), plain(problem))]
    Line { path: PathBuf, line: usize, problem: String },
}

impl Error {
    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Read { path: path.to_owned(), cause }
    }

    pub fn too_large(path: &Path) -> impl Fn(Excess) -> Self {
        move |excess| Self::TooLarge { path: path.to_owned(), excess }
    }

    pub(crate) fn not_a_trace(path: &Path, found: impl Into<String>) -> Self {
        Self::NotATrace { path: path.to_owned(), found: plain(&found.into()) }
    }
}
