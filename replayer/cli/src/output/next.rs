//! The line with which a command ends: the likely next one, ready to be pasted into a shell.

use std::env;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

use commtrace_report::plain;

use super::{free_name, tell};

/// A command line, or none once it has a word that could not be pasted, or a file that cannot be read again.
#[must_use]
pub struct Next(Option<String>);

impl Next {
    /// `command` is taken as it is.
    pub fn new(command: &str) -> Self {
        Self(Some(command.to_owned()))
    }

    /// Adds a file or a folder for it to read.
    pub fn input(self, path: &Path) -> Self {
        self.about(path).path(path)
    }

    /// Gives up unless the path is still there to be read, which a pipe is not.
    pub fn about(self, path: &Path) -> Self {
        let is_stream =
            path == Path::new("-") || ["/dev/stdin", "/dev/fd", "/proc"].iter().any(|it| path.starts_with(it));
        Self(self.0.filter(|_| !is_stream && (path.is_file() || path.is_dir())))
    }

    /// Adds `-o` and a name in the current folder that is free, after that of `source`.
    pub fn output(self, source: &Path, extension: &str) -> Self {
        let stem = source.file_stem().and_then(|stem| stem.to_str()).unwrap_or("trace");
        self.word("-o").path(&free_name(stem, extension))
    }

    /// Adds the option if it has a value.
    pub fn option(self, flag: &str, value: Option<impl Display>) -> Self {
        match value.map(|value| value.to_string()) {
            Some(value) if value.starts_with('-') => self.word(&format!("{flag}={value}")),
            Some(value) => self.word(flag).word(&value),
            None => self,
        }
    }

    pub fn word(self, word: &str) -> Self {
        let quoted = shlex::try_quote(word).ok().filter(|_| plain(word) == word);
        Self(self.0.zip(quoted).map(|(line, word)| format!("{line} {word}")))
    }

    fn path(self, path: &Path) -> Self {
        match path.to_str() {
            Some(path) if path.starts_with('-') => self.word(&format!("./{path}")),
            Some(path) => self.word(path),
            None => Self(None),
        }
    }

    /// Prints it, if a person is likely to read it. It has a line to itself, since not every shell takes a comment.
    pub fn suggest(self, purpose: impl Display) {
        if let Some(line) = self.0.filter(|_| is_wanted()) {
            tell(format_args!("next, {}:\n  {line}", plain(&purpose.to_string())));
        }
    }
}

/// A person reads a terminal or a log. Output that goes to a pipe, or nowhere, is a script's.
fn is_wanted() -> bool {
    let is_off = |value: String| ["off", "0", "no", "false"].contains(&value.trim().to_lowercase().as_str());
    let found = io::stdout().as_fd().try_clone_to_owned().and_then(|out| File::from(out).metadata());
    !env::var("COMMTRACE_HINTS").is_ok_and(is_off) && (io::stdout().is_terminal() || found.is_ok_and(|it| it.is_file()))
}
