//! Why nothing could be imported.

use std::path::PathBuf;

use commtrace_schemas::text::plain;

use super::gather::{self, LeftOut};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Trace(#[from] commtrace_schemas::Error),

    #[error(
        "{sources} is not a trace: needed a trace file, a folder of shards, JSON Lines, Flight Recorder dumps, Execution \
         Traces or profiler traces, and found {}; make one with `commtrace record -o trace.msgpack -- COMMAND`",
        plain(found)
    )]
    Nothing { sources: String, found: String },

    #[error(
        "{} does not say which rank wrote it, and its name has no number that can be one{limit}; put the rank at the \
         end of each name, or say what comes before it with --prefix TEXT",
        plain(name)
    )]
    NoRank { name: String, limit: String },

    #[error(
        "{} was written by rank {rank}, which is not in its name, so the names do not tell the other files' ranks; put \
         the rank at the end of each name",
        plain(name)
    )]
    Misnamed { name: String, rank: u32 },

    #[error("no file's name has {0:?} and then a number; check --prefix")]
    NoPrefix(String),

    #[error("the files are of {count} worlds; choose one with --world NUMBER, or name only its files:\n{list}")]
    SeveralWorlds { count: usize, list: String },

    #[error("the files have no single world {wanted:?}; they are of:\n{list}")]
    NoSuchWorld { wanted: String, list: String },

    #[error("--world-size is {given}, and the files are of a world of {found} ranks")]
    WorldSize { given: u32, found: String },
}

impl Error {
    /// The same, but where it lists what could have been read, it lists other tools' files too.
    pub(super) fn with_all_formats(self) -> Self {
        match self {
            Self::Trace(commtrace_schemas::Error::NotATrace { path, found }) => {
                Self::Nothing { sources: path.display().to_string(), found }
            }
            // Such a file may as well be a damaged dump.
            Self::Trace(commtrace_schemas::Error::Line { path, line: 1, problem }) => Self::Nothing {
                sources: path.display().to_string(),
                found: format!("JSON that is damaged or of another kind (as JSON Lines, line 1: {problem})"),
            },
            other => other,
        }
    }

    pub(super) fn nothing_in(paths: &[PathBuf], left_out: &[LeftOut]) -> Self {
        let sources = Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ");
        let found = match left_out {
            [] => "no file".to_owned(),
            [only] if only.name == sources => only.what.clone(),
            _ => format!("only {}", gather::describe(left_out).join("; ")),
        };
        Self::Nothing { sources, found }
    }
}
