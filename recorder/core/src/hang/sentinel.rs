//! The thread that follows a world's rounds, answers them, and calls one when its own rank stands still.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use commtrace_schemas::shard::{OWNER_VARIABLE, now_ns};
use commtrace_schemas::{End, EndState};

use super::board::{FOLDER_POLL, TICK};
use super::connection::Connection;
use super::round::{self, Hang, Judge};
use super::schedule::{SECOND_NS, Schedule, Standstill};
use super::state::{Phase, WorldState};
use super::{HangOptions, JobStore, Link};
use crate::log::warn;
use crate::{Recorder, lock};

/// The status with which `abort` ends each rank. It is that of `check` and `record` for a job that is at fault.
const ABORT_STATUS: i32 = 3;
/// How often the rank is asked whether it stands still.
const LOOK_NS: u64 = SECOND_NS / 5;
/// A judge that has said nothing for this long, and 20 ms a rank, has itself died or frozen.
const JUDGE_PATIENCE_NS: u64 = 20 * SECOND_NS;

pub(super) struct Sentinel<'a> {
    recorder: &'a Recorder,
    link: &'a Link,
    options: &'a HangOptions,
    shard: File,
    connection: Connection<'a>,
    schedule: Schedule,
    /// As it was last read, and when it became so.
    state: WorldState,
    changed_ns: u64,
    has_answered: bool,
    /// The standstill for which this rank has printed a hang, and since when that has been over.
    reported: Option<(Standstill, Option<u64>)>,
    has_warned: bool,
}

impl<'a> Sentinel<'a> {
    pub fn start(recorder: &'a Recorder, link: &'a Link, options: &'a HangOptions) -> Option<Self> {
        let path = recorder.state().log.shard(link.world)?.writer.path().to_owned();
        let (state, changed_ns, has_answered, reported, has_warned) = Default::default();
        Some(Self {
            recorder,
            link,
            options,
            shard: File::open(path).ok()?,
            connection: Connection::new(JobStore::Other, &recorder.settings.folder, options),
            schedule: Schedule::new(options.world_size),
            state,
            changed_ns,
            has_answered,
            reported,
            has_warned,
        })
    }

    pub fn run(mut self) {
        let mut looked_ns = 0;
        while self.recorder.state().log.shard(self.link.world).is_some() {
            let now = now_ns();
            let looks = now >= looked_ns + LOOK_NS;
            looked_ns = if looks { now } else { looked_ns };
            if let Err(error) = self.follow().and_then(|()| if looks { self.look() } else { Ok(()) }) {
                if self.connection.fail(&error) {
                    self.state = WorldState::default();
                }
                std::thread::sleep(TICK);
            }
        }
        let _ = self.leave();
    }

    /// Listens for a moment.
    fn follow(&mut self) -> io::Result<()> {
        let next_store = lock(&self.link.next_store).take();
        if let Some(store) = next_store {
            self.connection = Connection::new(store, &self.recorder.settings.folder, self.options);
        }
        let is_new = self.connection.connect_if_due();
        self.link.is_connected.store(self.connection.tcp.is_some(), SeqCst);
        if is_new || self.state.listen(self.connection.board())? { self.catch_up() } else { Ok(()) }
    }

    /// Reads the world's state, and does what a new one asks of every rank.
    fn catch_up(&mut self) -> io::Result<()> {
        let state = WorldState::read(self.connection.board())?;
        if state == self.state {
            return Ok(());
        }
        (self.state, self.changed_ns) = (state, now_ns());
        if self.state.phase == Phase::Hung && self.options.aborts {
            self.abort();
        }
        let had_answered = std::mem::replace(&mut self.has_answered, self.state.phase == Phase::Asking);
        if self.has_answered {
            self.schedule.answered(now_ns());
            round::answer(self.connection.board(), self.state.number, &self.shard, self.options)?;
        } else if had_answered {
            round::withdraw(self.connection.board(), self.options)?;
        }
        Ok(())
    }

    fn look(&mut self) -> io::Result<()> {
        let (standstill, now) = (Standstill::of(self.recorder, self.link.world, self.options.is_default), now_ns());
        let is_due = self.schedule.is_due(standstill, now);
        if self.reported.is_some() {
            return self.retract_if_over(now);
        }
        let patience_ns = JUDGE_PATIENCE_NS + self.world_size() * SECOND_NS / 50;
        let is_free = match self.state.phase {
            Phase::Calm => true,
            Phase::Asking => now > self.changed_ns + patience_ns,
            Phase::Hung => false,
        };
        match standstill.filter(|_| is_due && is_free) {
            Some(standstill) => self.call_round(standstill),
            None => Ok(()),
        }
    }

    fn world_size(&self) -> u64 {
        self.options.world_size.into()
    }

    /// Moves the world on from the state that this rank has seen, unless another rank has.
    fn advance(&mut self, phase: Phase) -> io::Result<bool> {
        self.state.advance(self.connection.board(), phase, self.options.rank)
    }

    fn call_round(&mut self, standstill: Standstill) -> io::Result<()> {
        let has_won = self.advance(Phase::Asking)?;
        self.catch_up()?;
        if !has_won || self.state.judge != self.options.rank {
            return Ok(());
        }
        let (recorder, world, options) = (self.recorder, self.link.world, self.options);
        let lasts = || standstill.lasts(recorder, world);
        let is_overdue = standstill.is_overdue(now_ns());
        let mut judge = Judge::start(options);
        if let Ok(judge) = &mut judge {
            judge.gather(self.connection.board(), self.state.number, options, is_overdue, &lasts)?;
        }
        let hang = judge
            .and_then(|judge| judge.verdict(&lasts))
            .unwrap_or_else(|error| self.without_verdict(&error, is_overdue && standstill.is_stuck));
        match hang.filter(|_| lasts()) {
            Some(hang) if self.advance(Phase::Hung)? => self.report(&hang, standstill),
            Some(_) => {}
            None => _ = self.advance(Phase::Calm)?,
        }
        self.catch_up()
    }

    /// A wait that has outlasted the hang timeout is a hang even so.
    fn without_verdict(&mut self, error: &io::Error, is_hang: bool) -> Option<Hang> {
        let why = format!("{} cannot diagnose a wait: {error}", self.options.executable.display());
        if !is_hang && !std::mem::replace(&mut self.has_warned, true) {
            warn(&why);
        }
        let diagnosis =
            format!("It has waited for the hang timeout, and {why}. Run `commtrace check` on the shards.\n");
        is_hang.then(|| Hang { title: "a wait that could not be diagnosed".to_owned(), diagnosis })
    }

    fn report(&mut self, hang: &Hang, standstill: Standstill) {
        let (rank, age_s) = (self.options.rank, now_ns().saturating_sub(standstill.since_ns) / SECOND_NS);
        let caveat = self.connection.caveat().map(|text| format!(" {text}")).unwrap_or_default();
        let sequel = match self.options.aborts {
            true => format!("each rank now exits with status {ABORT_STATUS}, since COMMTRACE_ON_HANG is abort"),
            false => "the job is left as it is; COMMTRACE_ON_HANG=abort would end it".to_owned(),
        };
        let diagnosis = &hang.diagnosis;
        warn(&format!(
            "the job hangs. Rank {rank} has stood still for {age_s} s.{caveat}\n\n{diagnosis}\ncommtrace: {sequel}"
        ));
        if self.options.variable(OWNER_VARIABLE).is_some() {
            // By this `commtrace record` knows not to print it again.
            self.recorder.note(&hang.title);
        }
        self.reported = Some((standstill, None));
    }

    /// A hang that was only a long wait makes room for the next. A rank whose op has failed is gone before it says so.
    fn retract_if_over(&mut self, now: u64) -> io::Result<()> {
        let Some((standstill, over_ns)) = &mut self.reported else { return Ok(()) };
        let is_over = !standstill.lasts(self.recorder, self.link.world);
        let state = self.recorder.state();
        let has_moved = state.worked_ns() > self.changed_ns && state.cause.is_none();
        drop(state);
        if !(is_over && has_moved) || now < *over_ns.get_or_insert(now) + SECOND_NS {
            return Ok(());
        }
        self.reported = None;
        warn(&format!("rank {}'s wait has ended after all", self.options.rank));
        self.advance(Phase::Calm).and_then(|_| self.catch_up())
    }

    /// The shards are closed first, so that they show the hang and not its teardown. No rank exits before all have had
    /// time to do that, since its peers' ops would fail, and the store may go with it.
    fn abort(&self) -> ! {
        let (mut state, now) = (self.recorder.state(), now_ns());
        let stands = now.saturating_sub(state.worked_ns()) >= self.recorder.settings.stall_after.as_nanos() as u64;
        let is_stuck = state.stuck_since(self.link.world).is_some_and(|since_ns| now > since_ns + SECOND_NS);
        let end = End::new(if stands || is_stuck { EndState::Stalled } else { EndState::Running });
        let end = End { reason: Some("the job hung, and COMMTRACE_ON_HANG=abort ended it".to_owned()), ..end };
        let statuses = Vec::from_iter(state.log.shards().map(|shard| shard.writer.status().clone()));
        let quiet_ns = Some(self.recorder.sentinels.quiet_since_ns.load(SeqCst)).filter(|&ns| ns > 0);
        self.recorder.sentinels.is_aborting.store(true, SeqCst);
        state.log.worlds().for_each(|world| state.log.close(world, end.clone()));
        statuses.iter().for_each(|status| status.set_quiet_since(quiet_ns));
        drop(state);
        let lag =
            if self.connection.tcp.is_some() { Duration::from_millis(self.world_size() / 4) } else { FOLDER_POLL };
        std::thread::sleep(Duration::from_secs(1) + lag);
        self.connection.folder.clear();
        // SAFETY: it has no preconditions. Handlers of the exit would wait for the GIL or the device.
        unsafe { libc::_exit(ABORT_STATUS) }
    }

    fn leave(&mut self) -> io::Result<()> {
        self.connection.folder.clear();
        let Some(tcp) = &mut self.connection.tcp else { return Ok(()) };
        if self.has_answered {
            round::withdraw(tcp, self.options)?;
        }
        if round::leave(tcp, &self.shard, self.options)? { WorldState::clear(tcp) } else { Ok(()) }
    }
}
