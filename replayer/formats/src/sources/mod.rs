//! Finds files in folders and archives, unpacks them as they are read, and tells their syntax from their first bytes.

mod allowance;
pub mod json;
pub mod pickle;
pub mod values;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use allowance::Allowance;
use commtrace_schemas::Trace;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use walkdir::WalkDir;

/// A tar archive's first header, which is the longest of the signatures.
const HEAD: usize = 512;
const BUFFER: usize = 64 << 10;
/// The most wrappings around one file. A compressed archive of compressed files has three.
const MOST_LAYERS: usize = 6;

#[derive(Clone)]
pub struct Label {
    /// Its path, which goes on into an archive.
    pub name: String,
    layers: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Json,
    Pickle,
    /// A trace file, a shard or JSON Lines.
    Own,
    Unknown,
    /// With what it is instead.
    Other(&'static str),
}

pub type Visit<'a> = dyn FnMut(&Label, Syntax, &mut dyn BufRead) + 'a;

/// The path itself, or the files under it in the order of their names. Hidden ones are left out.
pub fn files(path: &Path) -> Vec<Result<PathBuf, (PathBuf, io::Error)>> {
    let is_shown = |it: &walkdir::DirEntry| it.depth() == 0 || !it.file_name().as_encoded_bytes().starts_with(b".");
    let is_file = |it: &walkdir::DirEntry| if it.depth() == 0 { !it.path().is_dir() } else { it.path().is_file() };
    let found = WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(is_shown);
    let failure = |error: walkdir::Error| {
        (error.path().unwrap_or(path).to_owned(), error.into_io_error().unwrap_or(io::ErrorKind::Other.into()))
    };
    found
        .filter(|it| it.as_ref().map_or(true, is_file))
        .map(|it| it.map(walkdir::DirEntry::into_path).map_err(failure))
        .collect()
}

/// The syntax of a file that is neither compressed nor an archive.
pub fn plain_syntax(path: &Path) -> Option<Syntax> {
    let (mut head, mut found) = (File::open(path).ok()?.take(2 * HEAD as u64), None);
    let label = Label { name: String::new(), layers: 0 };
    unwrap(label, &mut head, &Allowance::default(), &mut |label, syntax, _| {
        found = (label.layers == 0).then_some(syntax)
    })
    .ok()?;
    found
}

/// Visits the file, or each file in it. After an error, those before it have been visited.
///
/// The error is `FileTooLarge` if it unpacks to more than is allowed.
pub fn unpack(path: &Path, visit: &mut Visit<'_>) -> io::Result<()> {
    let (file, allowance) = (File::open(path)?, Allowance::default());
    let label = Label { name: path.display().to_string(), layers: 0 };
    let outcome = unwrap(label, &mut allowance.earning(file), &allowance, visit);
    allowance.check().and(outcome)
}

fn unwrap(label: Label, bytes: &mut dyn Read, allowance: &Allowance, visit: &mut Visit<'_>) -> io::Result<()> {
    let mut head = Vec::with_capacity(HEAD);
    // What comes before an error may still be of use, and the error comes again.
    if let Err(error) = bytes.take(HEAD as u64).read_to_end(&mut head)
        && head.is_empty()
    {
        return Err(error);
    }
    let mut all = BufReader::with_capacity(BUFFER, head.as_slice().chain(bytes));
    let inner = Label { layers: label.layers + 1, ..label.clone() };
    match head[..] {
        _ if label.layers > MOST_LAYERS => visit(&label, Syntax::Other("too many archives within archives"), &mut all),
        [0x1f, 0x8b, ..] => unwrap(inner, &mut allowance.spending(MultiGzDecoder::new(all)), allowance, visit)?,
        // pzstd begins with a frame to skip.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            unwrap(inner, &mut allowance.spending(zstd::Decoder::with_buffer(all)?), allowance, visit)?;
        }
        _ if head.get(257..262) == Some(b"ustar") => untar(&inner, &mut all, allowance, visit)?,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0xef, 0xbb, 0xbf, ..] => {
            let mut text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(all);
            let mut head = Vec::new();
            _ = text.by_ref().take(HEAD as u64).read_to_end(&mut head);
            visit(&label, syntax(&head), &mut BufReader::with_capacity(BUFFER, head.as_slice().chain(text)));
        }
        _ => visit(&label, syntax(&head), &mut all),
    }
    Ok(())
}

fn untar(archive: &Label, bytes: &mut dyn Read, allowance: &Allowance, visit: &mut Visit<'_>) -> io::Result<()> {
    for entry in tar::Archive::new(bytes).entries()? {
        let mut entry = entry?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let is_hidden = path.rsplit('/').next().is_some_and(|name| name.starts_with('.'));
        if entry.header().entry_type().is_file() && !is_hidden {
            let name = format!("{}/{}", archive.name, path.trim_start_matches("./"));
            let label = Label { name, layers: archive.layers };
            if unwrap(label.clone(), &mut entry, allowance, visit).is_err() {
                visit(&label, Syntax::Other("damaged data"), &mut io::empty());
            }
        }
    }
    Ok(())
}

fn syntax(head: &[u8]) -> Syntax {
    match head.trim_ascii_start() {
        _ if Trace::is_signed(head) || head.starts_with(b"commtrace shard") => Syntax::Own,
        [] if head.len() < HEAD => Syntax::Other("an empty file"),
        [b'{', rest @ ..] if rest.windows(7).any(|word| word == b"\"event\"") => Syntax::Own,
        [b'{', ..] | [] => Syntax::Json,
        [0x80, 2..=5, ..] => Syntax::Pickle,
        [b'P', b'K', 3, 4, ..] => Syntax::Other("a zip archive, which has to be unpacked first"),
        _ => Syntax::Unknown,
    }
}
