//! Where CPython keeps its threads, frames and code, and how to read them without the GIL.

use commtrace_recorder::OsThread;
use commtrace_schemas::Frame;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::memory::Memory;
use super::{MAX_DEPTH, lines, this_thread_state, with_gil};
use crate::interruptions::Interruptible;

const OBJECT_TYPE: usize = 8;
const OBJECT_LENGTH: usize = 16;
const BYTES_DATA: usize = 32;
const STRING_STATE: usize = 32;
const NEXT_THREAD: usize = 8;
/// Bounds on what is read, since a thread that is running can make any field look like anything.
const MAX_THREADS: usize = 4096;
const MAX_TEXT: usize = 4096;
const MAX_LINE_TABLE: usize = 16 << 20;

unsafe extern "C" {
    fn PyInterpreterState_ThreadHead(interpreter: usize) -> usize;
}

/// Byte offsets in one release of 64-bit CPython.
#[derive(Clone, Copy)]
pub struct Layout {
    minor: u8,
    /// The pointers to follow from a thread's state to its innermost frame.
    to_frame: &'static [usize],
    thread_id: usize,
    previous: usize,
    code: usize,
    instruction: usize,
    first_line: usize,
    file: usize,
    name: usize,
    line_table: usize,
    bytecode: usize,
    code_type: usize,
}

impl Layout {
    /// A guess at this interpreter's layout. A release later than those listed is tried with the last one's.
    pub fn of(py: Python<'_>) -> Option<Self> {
        let minor = py.version_info().minor;
        let (to_frame, previous, code, instruction, first_line, file, line_table): (&[_], _, _, _, _, _, _) =
            match minor {
                10 => (&[24], 24, 32, 96, 40, 104, 120),
                11 => (&[56, 8], 48, 32, 56, 72, 112, 136),
                12 => (&[56, 0], 8, 0, 56, 68, 112, 136),
                _ => (&[72], 8, 0, 56, 68, 112, 136),
            };
        let code_type = py.import("types").or_pass_on()?.getattr("CodeType").ok()?.cast_into::<PyType>().ok()?;
        let bytecode = code_type.getattr("__basicsize__").ok()?.extract().ok()?;
        let ident: usize =
            py.import("threading").or_pass_on()?.call_method0("get_ident").or_pass_on()?.extract().ok()?;
        let (memory, code_type) = (Memory::open(), code_type.as_ptr() as usize);
        let thread_id = (0..512).step_by(8).find(|at| memory.word(this_thread_state() + at) == Some(ident))?;
        let name = file + 8;
        Some(Self {
            minor,
            to_frame,
            thread_id,
            previous,
            code,
            instruction,
            first_line,
            file,
            name,
            line_table,
            bytecode,
            code_type,
        })
    }

    /// Whether it gives this thread the stack that Python does.
    pub fn agrees_with_python(&self, py: Python<'_>) -> bool {
        let found = self.frames(&Memory::open(), this_thread_state());
        with_gil::this_thread(py).or_pass_on().is_some_and(|frames| !frames.is_empty() && frames == found)
    }

    /// Calls `visit` with each frame's address and its code's, from the innermost, for as long as `word` can read.
    fn walk(&self, thread: usize, word: impl Fn(usize) -> Option<usize>, mut visit: impl FnMut(usize, usize) -> bool) {
        let follow = |base: usize, offset: &usize| word(base.wrapping_add(*offset)).filter(|&next| next != 0);
        let frames = std::iter::successors(self.to_frame.iter().try_fold(thread, follow), |&frame| {
            follow(frame, &self.previous)
        });
        // Calls from C have frames of their own, which may have no code. The pointer's low bits can hold flags.
        for frame in frames.take(2 * MAX_DEPTH) {
            let code = follow(frame, &self.code).map(|code| code & !7).filter(|&code| code != 0);
            if let Some(code) = code.filter(|&code| follow(code, &OBJECT_TYPE) == Some(self.code_type))
                && !visit(frame, code)
            {
                return;
            }
        }
    }

    /// A hash of where in the source each of a thread's frames is. This is on the hot path.
    ///
    /// # Safety
    ///
    /// `thread` must be the calling thread's state, and the layout must agree with Python.
    pub unsafe fn own_fingerprint(&self, thread: usize) -> u64 {
        // SAFETY: only this thread changes its frames, and it is here. Each frame keeps its code alive, and the
        // fields that are read from the code never change.
        let word = |address: usize| unsafe { (address as *const usize).read_unaligned() };
        let instruction_mask = if self.minor == 10 { u32::MAX as usize } else { usize::MAX };
        let mut hash = 0;
        self.walk(
            thread,
            |address| Some(word(address)),
            |frame, code| {
                // A code object's address alone would not do, since addresses are reused.
                let source = word(code + self.file).rotate_left(16) ^ word(code + self.name).rotate_left(32);
                let identity = code ^ source ^ (word(code + self.first_line) << 48);
                let place = mix(identity as u64) ^ (word(frame + self.instruction) & instruction_mask) as u64;
                hash = mix(hash ^ place);
                true
            },
        );
        mix(hash)
    }

    /// Any thread's frames. One that changes while it is read is left out.
    pub fn frames(&self, memory: &Memory, thread: usize) -> Vec<Frame> {
        let mut frames = Vec::new();
        self.walk(
            thread,
            |address| memory.word(address),
            |frame, code| {
                frames.extend(self.frame(memory, frame, code).filter(|frame| !is_trampoline(frame)));
                frames.len() < MAX_DEPTH
            },
        );
        frames
    }

    fn frame(&self, memory: &Memory, frame: usize, code: usize) -> Option<Frame> {
        let text = |field| self.text(memory, memory.word(code + field)?);
        let (table, instruction) = (memory.word(code + self.line_table)?, memory.word(frame + self.instruction)?);
        let length = memory.word(table.wrapping_add(OBJECT_LENGTH))?.min(MAX_LINE_TABLE);
        let table = memory.bytes(table.wrapping_add(BYTES_DATA), length)?;
        let first_line = memory.word(code + self.first_line)? as i32;
        let line = if self.minor == 10 {
            lines::from_line_table(&table, first_line, (instruction as i32).max(0) as usize * 2)
        } else {
            lines::from_location_table(&table, first_line, instruction.saturating_sub(code + self.bytecode))
        };
        Some(super::frame(text(self.file)?, line, text(self.name)?))
    }

    /// The characters of a `str`.
    fn text(&self, memory: &Memory, string: usize) -> Option<String> {
        let length = memory.word(string.checked_add(OBJECT_LENGTH)?)?.min(MAX_TEXT);
        let state = memory.word(string + STRING_STATE)?;
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        let header = match (self.minor, is_ascii) {
            _ if !is_compact || ![1, 2, 4].contains(&width) => return Some("?".to_owned()),
            (..12, true) => 48,
            (..12, false) => 72,
            (_, true) => 40,
            (_, false) => 56,
        };
        let character = |bytes: &[u8]| char::from_u32(bytes.iter().rfold(0, |sum, &byte| sum << 8 | u32::from(byte)));
        let bytes = memory.bytes(string + header, length * width)?;
        Some(bytes.chunks(width).map(|bytes| character(bytes).unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
    }

    /// Each thread's id and state.
    fn threads(&self, memory: &Memory, interpreter: usize) -> impl Iterator<Item = (OsThread, usize)> {
        // SAFETY: this reads one field of the interpreter, which the caller knows to be alive.
        let head = unsafe { PyInterpreterState_ThreadHead(interpreter) };
        let next = |thread: &usize| memory.word(thread.wrapping_add(NEXT_THREAD));
        let threads = std::iter::successors(Some(head), next).take_while(|&thread| thread != 0).take(MAX_THREADS);
        threads.filter_map(|thread| Some((OsThread(memory.word(thread.wrapping_add(self.thread_id))? as u64), thread)))
    }

    pub fn all_threads(&self, interpreter: usize) -> Vec<(OsThread, Vec<Frame>)> {
        let memory = Memory::open();
        let stacks = self.threads(&memory, interpreter).map(|(id, thread)| (id, self.frames(&memory, thread)));
        stacks.filter(|(_, frames)| !frames.is_empty()).collect()
    }

    /// The innermost frame of a library, if any, and then the job's own innermost. The rest is not read.
    pub fn place(&self, interpreter: usize, os_thread: OsThread) -> Vec<Frame> {
        let (memory, mut frames) = (Memory::open(), Vec::new());
        let Some((_, thread)) = self.threads(&memory, interpreter).find(|&(id, _)| id == os_thread) else {
            return frames;
        };
        self.walk(
            thread,
            |address| memory.word(address),
            |frame, code| {
                let frame = self.frame(&memory, frame, code).filter(|it| !it.internal && !is_trampoline(it));
                let is_own = frame.as_ref().is_some_and(|it| it.library().is_none());
                let is_kept = frames.is_empty() || is_own;
                frames.extend(frame.filter(|_| is_kept));
                !is_own
            },
        );
        frames
    }
}

/// Lets every bit of the result depend on every bit of `value`.
#[inline]
pub fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

/// Whether a frame is one that the interpreter makes for itself and hides.
fn is_trampoline(frame: &Frame) -> bool {
    frame.file == "<shim>" || frame.file == "__init__"
}
