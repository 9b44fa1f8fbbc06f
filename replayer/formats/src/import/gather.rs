//! Reads every file that some paths lead to, several at a time.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use commtrace_schemas::Frame;
use rayon::prelude::*;

use super::{Error, reading};
use crate::capture::{Capture, Table, intern};
use crate::sources::{self, Syntax};

/// How many files of one kind are named.
const SHOWN: usize = 3;
/// What comes before the name of an archive that could be read only in part.
pub const THE_REST_OF: &str = "the rest of ";

#[derive(Clone)]
pub struct LeftOut {
    pub name: String,
    /// What it is instead.
    pub what: String,
}

#[derive(Default)]
pub struct Found {
    /// In the order of their names.
    pub captures: Vec<Capture>,
    pub left_out: Vec<LeftOut>,
    /// It is left out too.
    pub packed: Option<Packed>,
}

/// A trace of commtrace's own that came compressed or through a pipe.
pub struct Packed {
    pub name: String,
    pub content: Vec<u8>,
    /// Whether unpacking it ended in an error.
    pub is_cut_off: bool,
}

pub fn gather(paths: &[PathBuf]) -> Result<Found, Error> {
    let (mut files, mut all) = (Vec::new(), Found::default());
    for path in paths {
        for file in sources::files(path) {
            match file {
                Ok(file) => files.push(file),
                Err((_, cause)) if !path.is_dir() => {
                    return Err(commtrace_schemas::Error::Read { path: path.clone(), cause }.into());
                }
                Err((file, cause)) => all.leave_out(file.display(), format!("unreadable: {cause}")),
            }
        }
    }
    files.sort();
    files.dedup();
    let stacks = Mutex::default();
    for found in files.par_iter().map(|file| read(file, paths == [file.clone()], &stacks)).collect::<Vec<_>>() {
        let found = found?;
        all.captures.extend(found.captures);
        all.left_out.extend(found.left_out);
        all.packed = found.packed;
    }
    all.captures.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(all)
}

/// `stacks` has those of all files, since the ranks mostly have the same.
fn read(file: &Path, is_alone: bool, stacks: &Mutex<Table<Arc<[Frame]>>>) -> Result<Found, Error> {
    let (mut found, mut no_memory) = (Found::default(), None);
    let outcome = sources::unpack(file, &mut |label, syntax, bytes| {
        if syntax == Syntax::Own && is_alone && found.packed.is_none() {
            let mut content = Vec::new();
            // A trace that is cut off is read as far as it goes.
            let error = bytes.read_to_end(&mut content).err();
            found.packed = Some(Packed { name: label.name.clone(), content, is_cut_off: error.is_some() });
            no_memory = error.filter(|error| error.kind() == ErrorKind::OutOfMemory);
        }
        match reading::read(label, syntax, bytes) {
            Ok(mut capture) => {
                let mut stacks = stacks.lock().unwrap_or_else(PoisonError::into_inner);
                let shared = |own| {
                    let id = intern(&mut stacks, own);
                    Arc::clone(&stacks[id as usize])
                };
                capture.stacks = capture.stacks.into_iter().map(shared).collect();
                found.captures.push(capture);
            }
            Err(what) => found.leave_out(&label.name, what.to_owned()),
        }
    });
    if let Some(cause) = no_memory.or(outcome.err()) {
        if cause.kind() == ErrorKind::OutOfMemory || (is_alone && cause.kind() == ErrorKind::FileTooLarge) {
            return Err(commtrace_schemas::Error::Read { path: file.to_owned(), cause }.into());
        }
        let is_begun = !found.captures.is_empty() || !found.left_out.is_empty();
        let name = format!("{}{}", if is_begun { THE_REST_OF } else { "" }, file.display());
        found.leave_out(name, format!("unreadable: {cause}"));
    }
    Ok(found)
}

impl Found {
    fn leave_out(&mut self, name: impl ToString, what: String) {
        self.left_out.push(LeftOut { name: name.to_string(), what });
    }
}

/// A line for each kind of file: `a.log, b.log (neither JSON nor a pickle)`.
pub fn describe(left_out: &[LeftOut]) -> Vec<String> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    left_out.iter().for_each(|file| by_kind.entry(&file.what).or_default().push(file.name.as_str()));
    let line = |(what, names): (_, Vec<_>)| match names.len().checked_sub(SHOWN) {
        Some(more @ 1..) => format!("{} and {more} more ({what})", names[..SHOWN].join(", ")),
        _ => format!("{} ({what})", names.join(", ")),
    };
    by_kind.into_iter().map(line).collect()
}
