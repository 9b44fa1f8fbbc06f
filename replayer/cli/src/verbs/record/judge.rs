//! `commtrace judge`: the diagnosis for a job that explains its own hang. A rank runs it, and no person does.
//!
//! Standard input has a line `KIND RANK LENGTH` before each message's bytes. The kinds are `tail`, with the rank's packed
//! tail; `silent`, with its host; and `end`. Standard output has a title and the diagnosis, each with a NUL after it. Both
//! are empty if the job does not hang.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use commtrace_analysis::findings::live::blame_silent;
use commtrace_analysis::findings::{CheckOptions, Diagnosis};
use commtrace_analysis::tails::hang;
use commtrace_report::ranks;
use commtrace_schemas::shard::spool::is_local;
use commtrace_schemas::shard::{EXTENSION, unpack_tail};
use commtrace_schemas::text::harmless;
use commtrace_schemas::{Rank, Trace, folder};

use crate::verbs::check::diagnose;
use crate::{Exit, output};

const PRINTED: &str = "the job's log has the diagnosis of a hang";

#[derive(clap::Args)]
pub struct Args {}

/// The note that a rank under `record` leaves in its shard once it has printed this diagnosis.
fn title(diagnosis: &Diagnosis) -> Option<String> {
    let first = diagnosis.findings.first().filter(|finding| finding.is_error())?;
    let culprits = if first.culprits.is_empty() { String::new() } else { format!(" on {}", ranks(&first.culprits)) };
    Some(format!("{PRINTED}: {}{culprits}.", first.kind))
}

/// Whether a rank has printed the diagnosis of some hang.
pub(super) fn has_printed_any(diagnosis: &Diagnosis) -> bool {
    diagnosis.notes.iter().any(|note| note.contains(PRINTED))
}

/// Whether that was of this one.
pub(super) fn has_printed(diagnosis: &Diagnosis) -> bool {
    title(diagnosis).is_some_and(|title| diagnosis.notes.iter().any(|note| note.contains(&title)))
}

pub fn run(_: Args) -> anyhow::Result<Exit> {
    // A shared file system that has stalled may be why the job stands still.
    let places = [std::env::temp_dir(), PathBuf::from("/tmp"), PathBuf::from("/dev/shm")];
    let mut local = places.iter().filter(|place| is_local(place)).chain(&places);
    let folder = local.find_map(|place| tempfile::Builder::new().prefix("commtrace-tails-").tempdir_in(place).ok());
    let folder = folder.context("found no temporary folder for the ranks' tails; set TMPDIR")?;
    let silent = receive(&mut io::stdin().lock(), folder.path())?;
    let mut world = folder::worlds(folder.path())?.pop().context("no rank's tail can be read")?;
    // Each rank is judged as it was when it answered, by its own clock.
    world.set_silences(|_| Some(Duration::ZERO));

    let mut checked = diagnose(&Trace::from(world), &CheckOptions::default(), false);
    blame_silent(&checked.job, &mut checked.diagnosis, &silent);
    drop(folder);
    let title = title(&checked.diagnosis).filter(|_| hang(&checked.job, &checked.diagnosis).is_some());
    let text = title.as_ref().map(|_| commtrace_report::findings::text(&checked.job, &checked.diagnosis));
    output::print(&format!("{}\0{}\0", title.unwrap_or_default(), harmless(&text.unwrap_or_default())))?;
    Ok(Exit::Fine)
}

/// Makes a shard in `folder` of each tail, and returns the silent ranks with their hosts.
fn receive(input: &mut impl BufRead, folder: &Path) -> anyhow::Result<BTreeMap<Rank, Option<String>>> {
    let mut silent = BTreeMap::new();
    loop {
        let (mut line, mut bytes) = (String::new(), Vec::new());
        input.by_ref().take(64).read_line(&mut line)?;
        let words = Vec::from_iter(line.split_whitespace());
        let parse = || Some((*words.first()?, Rank(words.get(1)?.parse().ok()?), words.get(2)?.parse().ok()?));
        let (kind, rank, length) = parse().with_context(|| format!("needed KIND RANK LENGTH, and found {line:?}"))?;
        input.by_ref().take(length).read_to_end(&mut bytes)?;
        match kind {
            "tail" if bytes.is_empty() => {}
            "tail" => unpack_tail(&bytes, &folder.join(format!("{rank}.{EXTENSION}")))
                .with_context(|| format!("cannot unpack rank {rank}'s tail in {}", folder.display()))?,
            "silent" => _ = silent.insert(rank, String::from_utf8(bytes).ok().filter(|host| !host.is_empty())),
            "end" => return Ok(silent),
            _ => bail!("needed tail, silent or end, and found {kind:?}"),
        }
    }
}
