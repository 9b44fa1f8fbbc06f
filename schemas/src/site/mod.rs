//! Call sites: what a stack is shown as. The rule goes by the frames alone, so it serves any trace, however it was made.
//!
//! A site is the innermost line of the job's own code, and beside it the operation of the library that this line called.
//! A stack with no code but libraries' belongs to the one that is being run, which is the outermost that is no
//! launcher. That one then counts as the job, but for its layer over collectives.

mod source;

use std::fmt;

use rustc_hash::FxHashMap;
use serde::Serializer;
use serde::ser::SerializeMap;
pub use source::Library;

use crate::Frame;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Site {
    /// `train.py:41`.
    pub line: String,
    pub operation: Option<Operation>,
    /// The job's lines further out that tell this site from others like it, innermost first.
    pub callers: Vec<String>,
}

/// What a library was doing for the job.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Operation {
    pub library: String,
    pub function: String,
    /// The library's innermost line outside its layer over collectives.
    pub line: String,
    /// Whether only that line tells this site from another.
    is_ambiguous: bool,
}

impl Site {
    /// Of a stack taken alone, innermost frame first.
    pub fn of<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> Option<Self> {
        Parts::of(frames).site()
    }

    /// Of each of a job's distinct stacks, with what tells apart those that would look alike.
    pub fn of_each(stacks: &[&[Frame]]) -> Vec<Option<Self>> {
        let parts = Vec::from_iter(stacks.iter().map(|frames| Parts::of(*frames)));
        let mut sites = Vec::from_iter(parts.iter().map(Parts::site));
        let mut alike = FxHashMap::<_, Vec<usize>>::default();
        for (index, site) in sites.iter().enumerate() {
            let Some(Self { line, operation, .. }) = site else { continue };
            alike.entry((line, operation.as_ref().map(|it| (&it.library, &it.function)))).or_default().push(index);
        }
        for indexes in Vec::from_iter(alike.into_values().filter(|indexes| indexes.len() > 1)) {
            let path = |index: usize| {
                let inner = sites[index].as_ref().and_then(|site| site.operation.as_ref()).map(|it| it.line.clone());
                let mut lines = Vec::from_iter(parts[index].own.iter().map(|frame| frame.site()));
                // A comprehension or a lambda has a frame of its own on its caller's line.
                lines.dedup();
                lines[0] = inner.unwrap_or_default();
                Path { lines, index }
            };
            let mut paths = Vec::from_iter(indexes.into_iter().map(path));
            paths.sort_unstable();
            tell_apart(&paths, &mut sites);
        }
        sites
    }

    /// The job's own frames, innermost first. A stack with none but the runtime's gives its innermost.
    pub fn own_frames<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> Vec<&'a Frame> {
        Parts::of(frames).own
    }

    /// For `#[serde(flatten, serialize_with)]`: `site` is the line or null, and the other fields come where they apply.
    pub fn fields<S: Serializer>(site: &Option<Self>, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("site", &site.as_ref().map(|site| &site.line))?;
        if let Some(site) = site.as_ref().filter(|site| site.operation.is_some() || !site.callers.is_empty()) {
            map.serialize_entry("site_text", &site.to_string())?;
            if let Some(Operation { library, function, line, .. }) = &site.operation {
                map.serialize_entry("library", library)?;
                map.serialize_entry("operation", function)?;
                map.serialize_entry("library_site", line)?;
            }
            if !site.callers.is_empty() {
                map.serialize_entry("callers", &site.callers)?;
            }
        }
        map.end()
    }
}

impl From<&Frame> for Site {
    fn from(frame: &Frame) -> Self {
        Self { line: frame.site(), operation: None, callers: Vec::new() }
    }
}

/// `utils.py:9 (deepspeed: allreduce_bucket, called from train.py:41)`.
impl fmt::Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operation = self.operation.as_ref().map(|Operation { library, function, line, is_ambiguous }| {
            match (function.is_empty(), is_ambiguous) {
                (true, _) => format!("{library}: {line}"),
                (false, true) => format!("{library}: {function} at {line}"),
                (false, false) => format!("{library}: {function}"),
            }
        });
        let callers = (!self.callers.is_empty()).then(|| format!("called from {}", self.callers.join(" from ")));
        let remarks = Vec::from_iter(operation.into_iter().chain(callers)).join(", ");
        if remarks.is_empty() { out.write_str(&self.line) } else { write!(out, "{} ({remarks})", self.line) }
    }
}

/// A stack without the runtime's frames. Both lists are innermost first.
struct Parts<'a> {
    /// The libraries' frames inside the job's innermost.
    inner: Vec<&'a Frame>,
    own: Vec<&'a Frame>,
}

impl<'a> Parts<'a> {
    fn of(frames: impl IntoIterator<Item = &'a Frame>) -> Self {
        let mut frames = frames.into_iter().peekable();
        let innermost = frames.peek().copied();
        let mut frames = Vec::from_iter(frames.filter(|frame| !frame.internal).map(|frame| (frame, frame.library())));
        if matches!(frames[..], [.., (_, Some(_)), (last, _)] if last.is_entry_point()) {
            frames.pop();
        }
        let is_all_libraries = frames.iter().all(|(_, library)| library.is_some());
        let outermost = frames.iter().rposition(|(_, library)| library.is_some_and(|it| !it.is_launcher()));
        let outermost = outermost.unwrap_or(0);
        let job = frames.get(outermost).and_then(|&(_, library)| library).filter(|_| is_all_libraries);
        let is_own = |&(frame, library): &(&Frame, Option<Library>)| {
            library.is_none_or(|it| job.is_some_and(|job| job.root == it.root) && !frame.is_plumbing())
        };
        let (inner, outer) = frames.split_at(frames.iter().position(is_own).unwrap_or(outermost));
        let Some((&(first, _), outer)) = outer.split_first() else {
            return Self { inner: Vec::new(), own: Vec::from_iter(innermost) };
        };
        let own = [first].into_iter().chain(outer.iter().filter(|it| is_own(it)).map(|&(frame, _)| frame));
        Self { inner: inner.iter().map(|&(frame, _)| frame).collect(), own: own.collect() }
    }

    fn site(&self) -> Option<Site> {
        Some(Site { operation: self.operation(), ..Site::from(*self.own.first()?) })
    }

    /// It is named for the function that calls the layer over collectives, or the nearest with a telling name.
    fn operation(&self) -> Option<Operation> {
        let at = self.inner.iter().position(|frame| !frame.is_plumbing()).or(self.inner.len().checked_sub(1))?;
        let mut nearest = self.inner[..=at].iter().rev().chain(&self.inner[at + 1..]);
        let named = nearest.find(|frame| !frame.has_common_name()).unwrap_or(&self.inner[at]);
        let (library, function) = (named.library()?.name.to_owned(), named.function.to_string());
        Some(Operation { library, function, line: self.inner[at].site(), is_ambiguous: false })
    }
}

/// The lines that may tell a stack from others with its site: the library's, and then the callers'.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Path {
    lines: Vec<String>,
    index: usize,
}

/// Adds to each site the lines at which its path forks from others. `paths` are sorted.
fn tell_apart(paths: &[Path], sites: &mut [Option<Site>]) {
    let mut pending = vec![(paths, 0)];
    while let Some((paths, start)) = pending.pop() {
        let [first, .., last] = paths else { continue };
        let depths = start..first.lines.len().max(last.lines.len());
        let Some(depth) = depths.into_iter().find(|&at| first.lines.get(at) != last.lines.get(at)) else { continue };
        for path in paths {
            match (&mut sites[path.index], depth) {
                (Some(Site { operation: Some(operation), .. }), 0) => operation.is_ambiguous = true,
                (Some(site), _) => site.callers.extend(path.lines.get(depth).cloned()),
                (None, _) => {}
            }
        }
        pending.extend(paths.chunk_by(|a, b| a.lines.get(depth) == b.lines.get(depth)).map(|it| (it, depth + 1)));
    }
}
