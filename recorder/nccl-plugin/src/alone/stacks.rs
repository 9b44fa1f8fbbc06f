//! Native call stacks: with files and lines where the program has debug information, and else as `program+0x1a2b`.

use std::sync::Mutex;

use commtrace_recorder::{OsThread, Recorder, StackSource, lock};
use commtrace_schemas::{Frame, StackId};
use rustc_hash::FxHashMap;

use crate::objects;

const MOST_FRAMES: usize = 64;
const MOST_STACKS: usize = 10_000;
/// How the files' names begin whose frames are left out unread: NCCL's and the plugin's, and the runtime's.
const NOT_THE_JOBS: [&str; 6] = ["libnccl", "_native.", "libc.so", "libstdc++", "libpthread", "libffi"];

#[derive(Default)]
pub(super) struct Stacks(Mutex<FxHashMap<Vec<usize>, StackId>>);

impl Stacks {
    pub fn current(&self, recorder: &Recorder) -> Option<StackId> {
        let mut addresses = Vec::with_capacity(MOST_FRAMES);
        backtrace::trace(|frame| {
            addresses.push(frame.ip().addr());
            addresses.len() < MOST_FRAMES
        });
        let mut known = lock(&self.0);
        if let Some(&id) = known.get(&addresses) {
            return Some(id);
        } else if known.len() == MOST_STACKS {
            recorder.note("the job has too many different call stacks, so later ones are missing");
            return None;
        }
        let id = recorder.stack(addresses.iter().flat_map(|&address| frames_at(address)).collect());
        known.insert(addresses, id);
        Some(id)
    }
}

/// The frames at a return address, innermost first. There are several where functions have been inlined.
fn frames_at(address: usize) -> Vec<Frame> {
    let mut frames = Vec::new();
    let Some(object) = objects::containing(address as *const ()) else { return frames };
    let name = object.path.file_name().unwrap_or_default().to_string_lossy();
    if NOT_THE_JOBS.iter().any(|start| name.starts_with(start)) {
        return frames;
    }
    let offset = format!("{name}+{:#x}", address - object.base);
    backtrace::resolve(address as *mut _, |symbol| {
        let function = symbol.name().map(|name| name.to_string()).unwrap_or_default();
        let file = symbol.filename().map_or(offset.clone(), |file| file.to_string_lossy().into_owned());
        // NCCL may be linked into the program.
        let internal = ["nccl", "pnccl", "taskAppend"].iter().any(|start| function.starts_with(start));
        frames.push(Frame { file: file.into(), line: symbol.lineno(), function: function.into(), internal });
    });
    if frames.is_empty() {
        frames.push(Frame { file: offset.into(), ..Frame::default() });
    }
    frames
}

/// Another thread's native stack cannot be read without stopping it.
pub(super) struct Unreadable;

impl StackSource for Unreadable {
    fn all_threads(&self) -> Vec<(OsThread, Vec<Frame>)> {
        Vec::new()
    }
}
