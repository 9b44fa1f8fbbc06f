//! A rank's shard, which a soak replaces after each round.

use std::path::{Path, PathBuf};
use std::{fs, io};

use commtrace_schemas::shard::{Bound, ShardWriter, Status};
use commtrace_schemas::{Entry, Record};

use crate::Error;
use crate::script::Script;

pub(super) struct Shard {
    /// An error stops the writing. The shard then says so, and the run goes on.
    writer: io::Result<ShardWriter>,
    path: PathBuf,
    /// What each of its successors says again: the process, the device, and what the communicators cost.
    opening: Vec<Entry>,
}

impl Shard {
    pub fn create(folder: &Path, script: &Script, opening: Vec<Entry>) -> io::Result<(Self, Status)> {
        let mut writer = ShardWriter::create(folder, &script.run, script.program.rank)?;
        open(&mut writer, script, &opening)?;
        let (path, status) = (writer.path().to_owned(), writer.status().clone());
        Ok((Self { writer: Ok(writer), path, opening }, status))
    }

    pub fn write(&mut self, t_ns: Option<u64>, record: &Record) {
        if let Ok(Err(error)) = self.writer.as_mut().map(|writer| writer.append(t_ns, record)) {
            self.writer = Err(error);
        }
        if matches!(record, Record::Communicator(_)) {
            self.opening.push(Entry { t_ns, record: record.clone() });
        }
    }

    /// Puts a shard with no calls in its place, at one stroke, so that a reader always finds one.
    pub fn replace(&mut self, script: &Script, ops_completed: u64) -> Result<Status, Error> {
        let draft = self.path.with_extension("next");
        let create = || {
            let mut writer = ShardWriter::create_at(draft.clone(), &script.run, script.program.rank, Bound::NONE)?;
            open(&mut writer, script, &self.opening)?;
            writer.status().add_progress(ops_completed);
            fs::rename(&draft, &self.path).map(|()| writer)
        };
        let writer = create().map_err(Error::records(self.path.parent().unwrap_or(&self.path)))?;
        let status = writer.status().clone();
        self.writer = Ok(writer);
        Ok(status)
    }
}

fn open(writer: &mut ShardWriter, script: &Script, opening: &[Entry]) -> io::Result<()> {
    // A communicator names its group, so the groups come first.
    let (own, communicators) = opening.split_at(opening.partition_point(|entry| entry.t_ns.is_none()));
    let groups = script.groups.values().cloned().map(Entry::untimed);
    let stacks = script.stacks.entries();
    let mut entries = own.iter().cloned().chain(groups).chain(stacks).chain(communicators.iter().cloned());
    entries.try_for_each(|entry| writer.append(entry.t_ns, &entry.record))
}
