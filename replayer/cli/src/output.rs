//! Results go to standard output or to a file, and everything else to standard error.

mod draft;
pub mod folder;
pub mod next;
pub mod progress;
pub mod trace;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use commtrace_report::plain;
use commtrace_schemas::Trace;
use commtrace_schemas::text::harmless;
use draft::Draft;
use serde::Serialize;

/// Says something on standard error. It may hold text from a trace.
pub fn tell(message: impl Display) {
    let lines: Vec<_> = message.to_string().lines().map(plain).collect();
    let _ = writeln!(io::stderr(), "{}", lines.join("\n"));
}

pub fn warn(message: impl Display) {
    tell(format_args!("warning: {}", plain(&message.to_string())));
}

/// Prints a result, as JSON or as text. A reader that stops early is no error, so the exit code still tells the result.
pub fn report(json: bool, result: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
    print(&harmless(&if json { serde_json::to_string_pretty(result)? + "\n" } else { text() }))
}

/// Prints text on standard output, of which the reader need not take all.
pub fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(()),
    }
}

/// Whether all that went wrong is that the reader of the output has stopped, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// A name in the current folder that no file has: `stem.extension`, or else with a number.
pub fn free_name(stem: &str, extension: &str) -> PathBuf {
    let numbers = std::iter::once(String::new()).chain((2..).map(|number| format!("-{number}")));
    let mut names = numbers.map(|number| PathBuf::from(format!("{stem}{number}.{extension}")));
    names.find(|name| name.symlink_metadata().is_err()).expect("the numbers have no end")
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Where to write; - is standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    pub force: bool,
}

impl OutputArgs {
    pub fn destination(&self) -> anyhow::Result<Destination> {
        Destination::new(&self.output, self.force)
    }
}

/// A file that is yet to be written. It appears whole or not at all, so a failure never harms an earlier file.
pub struct Destination {
    pub path: PathBuf,
    force: bool,
    /// The file whose permissions it gets, if it replaces none.
    model: Option<PathBuf>,
    is_wanted: Box<dyn Fn() -> bool>,
}

impl Destination {
    /// Fails now, before any long work, if the file cannot be written then.
    pub fn new(path: &Path, force: bool) -> anyhow::Result<Self> {
        let this = Self { path: path.to_owned(), force, model: None, is_wanted: Box::new(|| true) };
        if path.is_dir() {
            bail!("{} is a folder; name a file", path.display());
        } else if !this.is_stream() {
            if !force && path.symlink_metadata().is_ok() {
                bail!("{} exists; pass --force to replace it", path.display());
            }
            Draft::new(this.folder()).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(this)
    }

    /// Gives a new file the permissions of `model`, if that exists. One that replaces another has the other's.
    pub fn with_permissions_of(self, model: &Path) -> Self {
        Self { model: Some(model.to_owned()), ..self }
    }

    /// Has the writing fail unless `is_wanted` still holds once the file is whole.
    pub fn only_while(self, is_wanted: impl Fn() -> bool + 'static) -> Self {
        Self { is_wanted: Box::new(is_wanted), ..self }
    }

    /// Refuses to fill a terminal with what only a program can read.
    pub fn for_binary(self) -> anyhow::Result<Self> {
        if self.is_stdout() && io::stdout().is_terminal() {
            bail!("this output is binary, and standard output is a terminal; name a file with -o");
        }
        Ok(self)
    }

    /// Its path, if a later command can read it there.
    pub fn file(&self) -> Option<&Path> {
        (!self.is_stream()).then_some(&self.path)
    }

    pub fn is_stdout(&self) -> bool {
        self.path == Path::new("-")
    }

    /// Whether it is written in place, as a pipe or a device is.
    pub fn is_stream(&self) -> bool {
        self.is_stdout() || self.path.metadata().is_ok_and(|found| !found.is_file())
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    /// Writes what is made from a trace, and shows how far it has got unless that would garble it.
    pub fn write_from(
        &self,
        trace: &Trace,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        if self.is_stdout() && io::stdout().is_terminal() {
            return self.write(write);
        }
        progress::during("writing", Some(trace), || self.write(write))
    }

    pub fn write(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
        let result = if self.is_stdout() {
            buffered(&mut io::stdout().lock(), write)
        } else if self.is_stream() {
            File::create(&self.path).and_then(|mut file| buffered(&mut file, write))
        } else {
            Draft::new(self.folder()).and_then(|mut draft| {
                buffered(&mut draft.file, write)?;
                if !(self.is_wanted)() {
                    return Err(io::Error::other("another command has taken over"));
                }
                let model = self.model.as_ref().filter(|_| !self.path.exists()).unwrap_or(&self.path);
                draft.publish(&self.path, model, self.force)
            })
        };
        result.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// As [`Self::write`], for a command with a verdict, which a reader that stops early must not hide.
    pub fn offer(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
        self.write(write).or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
    }
}

fn buffered(out: &mut dyn Write, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    write(&mut out).and_then(|()| out.flush())
}
