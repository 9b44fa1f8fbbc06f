//! What a node does that is not the supervisor's: it runs the ranks that it is sent, and sends their records back.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use commtrace_schemas::folder::shard_paths;
use commtrace_schemas::{Record, Trace};

use super::Tools;
use super::processes::Workers;
use crate::cluster::{Dismissal, Outbox};
use crate::protocol::{Command, Event, Pulse};
use crate::{Error, read_shards, shard_folder};

const POLL: Duration = Duration::from_millis(100);
/// How many records go in one message.
const BATCH: usize = 4096;

/// Obeys `commands` until it is dismissed, or they end. Its errors go to the supervisor, which ends the run.
pub(crate) fn serve(
    node: usize,
    tools: &Tools,
    commands: &Receiver<Command>,
    events: &Outbox<Event>,
    cancelled: &AtomicBool,
) -> Result<Option<Dismissal>, Error> {
    let folder = shard_folder()?;
    let (mut workers, mut last_pulse) = (None::<Workers<'_>>, Pulse::default());
    let mut poll_at = Instant::now() + POLL;
    loop {
        // A soak's commands may never leave a pause.
        let rest = poll_at.checked_duration_since(Instant::now());
        let command = rest.map_or(Err(RecvTimeoutError::Timeout), |rest| commands.recv_timeout(rest));
        if command.is_err() {
            poll_at = Instant::now() + POLL;
        }
        let done = match command {
            Ok(Command::Dismiss(status, reason)) => return Ok(Some(Dismissal { status, reason })),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Ok(Command::Start(worker_env, order)) => workers
                .get_or_insert_with(|| Workers::new(tools, folder.path(), events.clone()))
                .start(&worker_env, &order),
            Ok(Command::Go(ids)) => workers.iter_mut().try_for_each(|workers| workers.go(&ids)),
            Ok(Command::Next(goes_on)) => {
                workers.iter().for_each(|workers| workers.next(goes_on));
                Ok(())
            }
            Ok(Command::Interrupt | Command::Stop) => {
                workers.iter_mut().for_each(Workers::stop);
                Ok(())
            }
            Ok(Command::Reset) => {
                workers.take().into_iter().for_each(Workers::discard);
                last_pulse = Pulse::default();
                let cleared = clear(folder.path());
                events.send(Event::Cleared(node));
                cleared
            }
            Ok(Command::Collect) => {
                let sent = workers.iter().try_for_each(|_| send_records(folder.path(), events));
                events.send(Event::Collected(node));
                sent
            }
            Err(RecvTimeoutError::Timeout) if cancelled.swap(false, Relaxed) => {
                Err(Error::Start("it was told to stop".to_owned()))
            }
            Err(RecvTimeoutError::Timeout) => workers.iter().try_for_each(|workers| {
                let pulse = workers.pulse()?;
                if std::mem::replace(&mut last_pulse, pulse) != pulse {
                    events.send(Event::Pulse(node, pulse));
                }
                Ok(())
            }),
        };
        if let Err(error) = done {
            events.send(Event::Failed(node, error.to_string()));
        }
    }
}

fn clear(folder: &Path) -> Result<(), Error> {
    shard_paths(folder)?.iter().try_for_each(std::fs::remove_file).map_err(Error::records(folder))
}

fn send_records(folder: &Path, events: &Outbox<Event>) -> Result<(), Error> {
    let world = read_shards(folder)?;
    let ranks: Vec<_> = world.shards().map(|shard| (shard.header.rank, shard.header.status.progress)).collect();
    let trace = Trace::from(world);
    for (rank, ops_completed) in ranks {
        let mut batch = Vec::new();
        trace.for_each_record(rank, |entry| {
            // The shard that they go to keeps counts of its own.
            batch.extend(Some(entry).filter(|entry| !matches!(entry.record, Record::Counts(_))));
            if batch.len() == BATCH {
                events.send(Event::Records(rank, std::mem::take(&mut batch), 0));
            }
        });
        events.send(Event::Records(rank, batch, ops_completed));
    }
    Ok(())
}
