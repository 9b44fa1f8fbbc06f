//! Keeps credentials out of a trace, and out of whatever is made of one.
//!
//! They come by three ways: variables, labels, and messages that quote a URL, a command or a header. Of a variable that
//! is not [known](crate::variables) only the name is kept. From all else, `text` takes what has a credential's place
//! or shape, and leaves the rest as it is.
//!
//! A shard's writer strips each record that it is given. So does an aligned trace as it is read, since a trace that was
//! stored earlier or written by hand may hold anything.

mod names;
mod text;
mod tokens;

use std::collections::BTreeMap;

use crate::{
    End, Frame, Handling, HostSpan, Lost, Note, Process, Record, Run, Shared, Stack, Stall, Thread, ThreadStack,
    variables,
};

/// What stands in a credential's place, and for the value of a variable that is not known. It is nobody's setting.
pub const WITHHELD: &str = "<withheld>";

/// Whether [`strip`] may change the record. No call does.
#[inline]
pub(crate) fn may_be_in(record: &Record) -> bool {
    use Record::*;
    matches!(
        record,
        Run(_) | Process(_) | Stack(_) | Thread(_) | Note(_) | Stall(_) | Lost(_) | End(_) | Handling(_) | HostSpan(_)
    )
}

pub fn strip(record: &mut Record) {
    match record {
        Record::Run(run) => strip_run(run),
        Record::Process(Process { settings, .. }) => strip_shared(settings, strip_settings),
        Record::Stack(Stack { frames, .. }) | Record::HostSpan(HostSpan { frames, .. }) => strip_frames(frames),
        Record::Thread(Thread { name, idles_on, .. }) => name.iter_mut().chain(idles_on).for_each(text::strip_message),
        Record::Note(Note { text }) | Record::Lost(Lost { reason: text }) => text::strip_message(text),
        Record::Stall(Stall { threads, .. }) => {
            strip_shared(threads, |threads| threads.iter_mut().for_each(strip_thread))
        }
        Record::End(End { exception, traceback, reason, .. }) => {
            exception.iter_mut().chain(reason).for_each(text::strip_message);
            strip_frames(traceback);
        }
        Record::Handling(Handling { exception, traceback, .. }) => {
            exception.iter_mut().for_each(text::strip_message);
            strip_frames(traceback);
        }
        _ => {}
    }
}

pub fn strip_run(Run { labels, replay_options, job_id, failure, .. }: &mut Run) {
    labels.iter_mut().chain(replay_options).for_each(|(name, value)| text::strip_value(name, value));
    job_id.iter_mut().for_each(|id| text::strip_value("job_id", id));
    failure.iter_mut().for_each(text::strip_message);
}

pub(crate) fn stripped_message(mut message: String) -> String {
    text::strip_message(&mut message);
    message
}

/// It stays shared unless it changes.
fn strip_shared<T: Clone + PartialEq>(shared: &mut Shared<T>, strip: impl FnOnce(&mut T)) {
    let mut stripped = T::clone(shared);
    strip(&mut stripped);
    if stripped != **shared {
        *shared = stripped.into();
    }
}

fn strip_thread(ThreadStack { frames, name, .. }: &mut ThreadStack) {
    strip_frames(frames);
    name.iter_mut().for_each(text::strip_message);
}

fn strip_settings(settings: &mut BTreeMap<String, String>) {
    for (name, value) in settings {
        if variables::is_known(name) { text::strip_value(name, value) } else { WITHHELD.clone_into(value) }
    }
}

/// A file is a path, unless its code was fetched or compiled from a text.
pub(crate) fn may_be_in_frame(frame: &Frame) -> bool {
    frame.file.bytes().fold(false, |found, byte| found | matches!(byte, b'@' | b'=' | b' ' | b':'))
}

pub(crate) fn strip_frames(frames: &mut [Frame]) {
    let odd = frames.iter_mut().filter(|frame| may_be_in_frame(frame));
    odd.for_each(|frame| strip_shared(&mut frame.file, |file| text::strip_value("file", file)));
}
