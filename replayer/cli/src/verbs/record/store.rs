//! Turns a job's shards into its trace, once, however many `record` commands the job has.
//!
//! A command whose job has ended waits a little for the job's other commands, and then takes its turn. The first to get
//! one writes the trace for all, and the others find a receipt. If some go on for longer, the trace is written all the
//! same, since they may yet be killed, and the last of them writes it again.
//!
//! A command that finds a hang waits for nobody, and ends no rank before the trace is written. Its receipt has the
//! others end theirs, and keeps them from replacing the hang with its teardown.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use commtrace_analysis::findings::{CheckOptions, Diagnosis};
use commtrace_report::ranks;
use commtrace_schemas::folder::World;
use commtrace_schemas::shard::{Header, owner_of, seat_of};
use commtrace_schemas::{EndState, Origin, Rank, Run, Trace};

use super::meeting::{BEAT, Receipt, SILENCE, State, Turn};
use super::places::Places;
use super::shards::{Shards, name_of};
use crate::output::trace::write_trace;
use crate::output::{tell, warn};
use crate::verbs::check::diagnose;

/// How long a command waits for the others of its job: long enough to see that one has been killed.
const PATIENCE: Duration = SILENCE.saturating_add(BEAT.saturating_mul(2));
const POLL: Duration = Duration::from_millis(200);

/// What became of a job's records.
pub(super) enum Stored {
    Nothing,
    /// Another command has written them, or will write them again.
    ByAnother,
    Finished(PathBuf),
    /// With the diagnosis, and that as text.
    Unfinished(PathBuf, Diagnosis, String),
}

/// The receipt of a command that found this one's job to hang.
pub(super) fn hang_receipt(shards: &Shards) -> Option<Receipt> {
    shards.meeting.receipts().find(|receipt| !receipt.hung_worlds.is_empty() && receipt.members.contains(shards.id()))
}

/// Whether the job may have commands that write to a `--dir` of this name on another disk.
pub(super) fn is_scattered(shards: &Shards) -> bool {
    shards.is_named && shards.lacks_ranks() && !shards.meeting.present().is_empty()
}

/// Says that this command's job has ended, and waits for the job's other commands, unless it `is_hurried`.
pub(super) fn await_partners(shards: &Shards, mut is_hurried: impl FnMut() -> bool) {
    if is_scattered(shards)
        && let Err(error) = shards.hand_over()
    {
        warn(format_args!("cannot copy the shards to {}: {error}", shards.meeting.folder.display()));
    }
    shards.meeting.end();
    if shards.meeting.others(State::Running).next().is_none() {
        return;
    }
    // Ranks without a shard may be any command's.
    let (partners, lacks_ranks, start) = (shards.partners(), shards.lacks_ranks(), Instant::now());
    while shards.meeting.others(State::Running).any(|id| lacks_ranks || partners.contains(&id))
        && start.elapsed() < PATIENCE
        && hang_receipt(shards).is_none()
        && !is_hurried()
    {
        sleep(POLL);
    }
}

/// Sees to it that this command's shards are in a trace. `is_hung` says that its ranks still stand in a hang.
pub(super) fn store(shards: &Shards, places: &Places, is_hung: bool) -> anyhow::Result<Stored> {
    let by_another = |receipt: Receipt| {
        tell(format_args!("another `commtrace record` of this job wrote {}", receipt.trace));
        Ok(Stored::ByAnother)
    };
    loop {
        let turn = shards.meeting.try_turn().map(Rc::new);
        if let Some(receipt) = shards.meeting.receipts().find(|receipt| receipt.served.contains(shards.id())) {
            return by_another(receipt);
        }
        let hang = hang_receipt(shards);
        let settled = hang.as_ref().map(|receipt| receipt.hung_worlds.clone()).unwrap_or_default();
        let is_settled = |path: PathBuf| seat_of(&path).is_some_and(|(world, _)| settled.contains(world));
        if let Some(receipt) = hang.filter(|_| shards.own().all(is_settled)) {
            return by_another(receipt);
        }
        match turn.map(|turn| (write(shards, places, &turn, &settled, is_hung), turn)) {
            Some((stored, turn)) if stored.is_ok() || turn.is_held() => return stored,
            _ => sleep(POLL),
        }
    }
}

/// What is known of one shard when the trace is taken.
struct Source {
    path: PathBuf,
    rank: Rank,
    is_alive: bool,
    is_gone: bool,
}

/// Writes each world of the job. The one that is stuck, or else the last, takes the name that was asked for.
fn write(
    shards: &Shards,
    places: &Places,
    turn: &Rc<Turn>,
    settled: &BTreeSet<String>,
    is_hung: bool,
) -> anyhow::Result<Stored> {
    // Before the shards, so that a command that counts as ended has nothing more than they show.
    let present = shards.meeting.present();
    let worlds = shards.worlds(&present.keys().cloned().collect(), settled)?;
    let still_ns = |header: &Header| header.status.stuck_ns().or(header.status.quiet_ns().filter(|_| is_hung));
    let stuck_ns = |index: usize| worlds[index].shards().filter_map(|shard| still_ns(&shard.header)).max();
    let Some(main) = (0..worlds.len()).max_by_key(|&index| stuck_ns(index)) else {
        return write_nothing(shards, places);
    };
    let sources = Vec::from_iter(worlds.iter().map(sources_of));
    let owners = sources.iter().flatten().filter_map(|source| owner_of(&source.path));
    let members = BTreeSet::from_iter(owners.chain([shards.id()]).map(str::to_owned));
    let in_state = |state| members.iter().filter(|&id| present.get(id) == Some(&state)).cloned().collect();
    let (served, running): (BTreeSet<_>, BTreeSet<_>) = (in_state(State::Ended), in_state(State::Running));
    let is_last = is_hung || running.is_empty();
    if worlds.len() > 1 {
        tell(format_args!("the job had {} worlds, and each gets a trace of its own", worlds.len()));
    }
    let traces = Vec::from_iter(worlds.into_iter().map(Trace::from));
    traces.iter().flat_map(|trace| &trace.warnings).collect::<BTreeSet<_>>().into_iter().for_each(warn);

    let (mut spent, mut may_grow, mut is_whole) = (BTreeSet::new(), false, true);
    let (mut file, mut is_finished) = (PathBuf::new(), true);
    for index in (0..traces.len()).filter(|&index| index != main).chain([main]) {
        let (number, turn) = ((index != main).then_some(index + 1), turn.clone());
        let destination = places.choose(number, &traces)?.only_while(move || turn.is_held());
        if destination.path != places.wanted(number) {
            let (wanted, path) = (places.wanted(number), destination.path.display());
            warn(format_args!("{} holds other records by now, so these go to {path}", wanted.display()));
        }
        let wrote = write_trace(&traces[index], &destination)?;
        for Source { path, rank, is_alive, is_gone } in &sources[index] {
            let has_ended = matches!(wrote.ends.get(rank.index()), Some(EndState::Finished | EndState::Died));
            let will_be_ended = is_hung && owner_of(path).is_none_or(|it| it == shards.id() || running.contains(it));
            let is_over = *is_gone || (has_ended && !is_alive) || will_be_ended;
            may_grow |= !is_over;
            spent.extend((is_over && !wrote.holed.contains(rank)).then(|| name_of(path)));
        }
        is_whole &= sources[index].len() == traces[index].run.world_size as usize;
        (is_finished, file) = (wrote.is_finished(), destination.path);
    }
    if is_last && !is_whole {
        explain_absence(shards, &traces, &sources);
    } else if is_last && may_grow {
        warn(format_args!(
            "ranks may have outlived the command, so the shards are kept in {}",
            shards.folder.display()
        ));
    }
    // Whoever writes the trace again needs all of the shards.
    if !is_last || may_grow || !is_whole || (shards.is_named && is_same_folder(&shards.folder, &shards.meeting.folder))
    {
        spent.clear();
    }
    let stored = if is_finished {
        Stored::Finished(file.clone())
    } else {
        let checked = diagnose(&traces[main], &CheckOptions { data: true, ..CheckOptions::default() }, false);
        if is_last || checked.diagnosis.has_error() {
            let text = commtrace_report::findings::text(&checked.job, &checked.diagnosis);
            Stored::Unfinished(file.clone(), checked.diagnosis, text)
        } else {
            Stored::ByAnother
        }
    };
    if !is_last {
        tell("the job goes on under another `commtrace record`, which will write the trace again when it ends");
    }
    let named = sources.iter().flatten().filter_map(|source| Some(seat_of(&source.path)?.0.to_owned()));
    let hung_worlds = named.filter(|_| is_hung).collect();
    let receipt = Receipt { trace: file.display().to_string(), members, served, hung_worlds, spent };
    if let Err(error) = shards.meeting.post(&receipt) {
        warn(format_args!("cannot write to {}, so its shards are kept: {error}", shards.meeting.folder.display()));
    }
    Ok(stored)
}

fn sources_of(world: &World) -> Vec<Source> {
    let sources = world.shards().map(|shard| Source {
        path: shard.path.clone(),
        rank: shard.header.rank,
        is_alive: shard.header.live_pid().is_some(),
        is_gone: shard.header.status.gone_ns.is_some(),
    });
    sources.collect()
}

fn is_same_folder(one: &Path, other: &Path) -> bool {
    one.canonicalize().ok() == other.canonicalize().ok()
}

fn explain_absence(shards: &Shards, traces: &[Trace], sources: &[Vec<Source>]) {
    let mut absent = BTreeSet::new();
    for (trace, sources) in traces.iter().zip(sources) {
        let found = BTreeSet::from_iter(sources.iter().map(|source| source.rank));
        absent.extend(trace.ranks().filter(|rank| !found.contains(rank)));
    }
    warn(format_args!(
        "found no shard of rank(s) {}, so the others are kept in {}. If those ranks ran on hosts that do not share this \
         folder, copy each host's shards into one, and run `commtrace merge FOLDER -o FILE`",
        ranks(&Vec::from_iter(absent)),
        shards.folder.display()
    ));
}

/// An empty trace takes the place of no other command's.
fn write_nothing(shards: &Shards, places: &Places) -> anyhow::Result<Stored> {
    if shards.own().next().is_some() {
        warn(format_args!("none of the job's shards can be read; they are kept in {}", shards.folder.display()));
    } else if !shards.notice_vanishing() {
        warn(
            "nothing was recorded. Either the command made no process group, or its Python has no commtrace: \
             `pip install` it, not with -e, into the environment that runs the job. A job that calls NCCL itself \
             needs --nccl-direct, and NCCL 2.28 or later",
        );
    }
    if !places.is_taken() {
        let run = Run { origin: Origin::Recorded, ..Run::default() };
        write_trace(&Trace::from_records(run, Vec::new(), BTreeMap::new()), &places.choose(None, &[])?)?;
    }
    Ok(Stored::Nothing)
}
