//! Drives the model from many threads: who sleeps, who is woken, and when nobody can move.

mod host;
mod watch;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use commtrace_model::sim::{Notice, SimState, Until};
use commtrace_model::{LaneId, MatchedOpId, Plan, QueueId};
use commtrace_schemas::Rank;
pub(super) use host::Host;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::RankState;
use super::exchange::{Exchange, Task};
use crate::Ending;
use crate::pause::clock::{self, now_ns};
use crate::pause::{may_sleep, sleep_among};

pub(crate) struct Machine<'a> {
    plan: &'a Plan,
    ranks: &'a [RankState<'a>],
    movers: usize,
    state: Mutex<State<'a>>,
    /// For each rank's hosts, for the movers, for the timer, and for the watcher.
    host_wakers: Vec<Condvar>,
    mover_waker: Condvar,
    timer_waker: Condvar,
    watcher_waker: Condvar,
    /// Whether the state has an ending, for hosts that need nothing else of it.
    has_ended: AtomicBool,
}

struct State<'a> {
    sim: SimState<'a>,
    ranks: Vec<HostState>,
    tasks: VecDeque<(Arc<Exchange<'a>>, Task)>,
    /// When each queue that is computing will be done.
    computing: BinaryHeap<Reverse<(u64, Rank, QueueId)>>,
    /// The hosts that have not reached their end.
    hosts: usize,
    /// The hosts that are awake, the queues that compute and the matched ops that run. At 0, nothing will ever move
    /// again.
    moving: usize,
    completed: u64,
    gate: watch::Gate,
    ending: Option<Ending>,
}

struct HostState {
    round: u32,
    /// When each queue's head became ready.
    ready_ns: Vec<u64>,
    lines: Vec<u64>,
    /// What each of its sleeping lanes waits for.
    asleep: Vec<Condition>,
}

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Model(Until),
    Lines(LaneId, u64),
    /// The gate after this round of a soak has opened.
    Answered(u32),
}

impl<'a> Machine<'a> {
    pub fn new(plan: &'a Plan, ranks: &'a [RankState<'a>], movers: usize) -> Self {
        let hosts = plan.programs.iter().map(|program| program.lanes.len()).sum();
        let host_states = plan.programs.iter().map(|program| HostState {
            round: 0,
            ready_ns: vec![0; program.queues],
            lines: vec![0; program.lanes.len()],
            asleep: Vec::new(),
        });
        let (sim, tasks, computing) = (SimState::new(plan), VecDeque::new(), BinaryHeap::new());
        let state = State {
            sim,
            ranks: host_states.collect(),
            tasks,
            computing,
            hosts,
            moving: hosts,
            completed: 0,
            gate: watch::Gate::default(),
            ending: None,
        };
        let host_wakers = ranks.iter().map(|_| Condvar::new()).collect();
        Self {
            plan,
            ranks,
            movers,
            state: Mutex::new(state),
            host_wakers,
            mover_waker: Condvar::new(),
            timer_waker: Condvar::new(),
            watcher_waker: Condvar::new(),
            has_ended: AtomicBool::new(false),
        }
    }

    pub fn end(&self, ending: Ending) {
        self.finish(&mut self.state.lock(), ending);
    }

    pub fn host_has_left(&self) {
        let mut state = self.state.lock();
        state.hosts -= 1;
        self.one_stops(&mut state);
    }

    /// The life of a mover thread.
    pub fn move_data(&self) {
        let mut state = self.state.lock();
        while state.ending.is_none() {
            let Some((exchange, task)) = state.tasks.pop_front() else {
                self.mover_waker.wait(&mut state);
                continue;
            };
            match MutexGuard::unlocked(&mut state, || exchange.run(task)) {
                Err(wrong) => self.finish(&mut state, Ending::WrongData(wrong)),
                Ok(false) => {}
                Ok(true) if self.schedule(&mut state, &exchange, Some(task)) => {}
                Ok(true) => {
                    state.sim.complete(exchange.matched);
                    self.act_on_notices(&mut state);
                    self.one_stops(&mut state);
                }
            }
        }
    }

    /// The life of the thread that ends each queue's compute on time.
    pub fn keep_time(&self) {
        sleep_among(self.ranks.len() / self.movers);
        let mut state = self.state.lock();
        while state.ending.is_none() {
            let Some(&Reverse((due_ns, rank, queue))) = state.computing.peek() else {
                self.timer_waker.wait(&mut state);
                continue;
            };
            if let Some(rest) = may_sleep(due_ns) {
                clock::sleep_on(&self.timer_waker, &mut state, rest);
            } else if now_ns() < due_ns {
                MutexGuard::unlocked(&mut state, clock::spin);
            } else {
                state.computing.pop();
                state.sim.end_compute(rank, queue);
                self.act_on_notices(&mut state);
                self.one_stops(&mut state);
            }
        }
    }

    /// Queues the tasks of the phase after that of `last`, and says whether there is one.
    fn schedule(&self, state: &mut State<'a>, exchange: &Arc<Exchange<'a>>, last: Option<Task>) -> bool {
        let before = state.tasks.len();
        state.tasks.extend(exchange.tasks_after(last).map(|task| (Arc::clone(exchange), task)));
        // A mover that has just finished a phase takes the first task of the next one itself.
        for _ in before + usize::from(last.is_some())..state.tasks.len() {
            self.mover_waker.notify_one();
        }
        state.tasks.len() > before
    }

    fn act_on_notices(&self, state: &mut State<'a>) {
        while let Some(notice) = state.sim.next_notice() {
            match notice {
                Notice::Runnable(matched) => self.start(state, matched),
                Notice::Ready(rank, id) => {
                    state.ranks[rank.index()].ready_ns[self.plan.program(rank).launch(id).queue.index()] = now_ns();
                }
                Notice::Done(rank, id) => {
                    let (host, launch, now) =
                        (&state.ranks[rank.index()], self.plan.program(rank).launch(id), now_ns());
                    self.ranks[rank.index()].journal.done(
                        id,
                        host.round,
                        now,
                        Some(now - host.ready_ns[launch.queue.index()]),
                    );
                    state.completed += launch.parts.len() as u64;
                }
                Notice::Computing(rank, queue, ns) => {
                    state.moving += 1;
                    let due = Reverse((now_ns() + ns, rank, queue));
                    state.computing.push(due);
                    if state.computing.peek() == Some(&due) {
                        self.timer_waker.notify_one();
                    }
                }
                Notice::Wake(rank) => self.wake(state, rank),
            }
        }
    }

    fn start(&self, state: &mut State<'a>, matched: MatchedOpId) {
        let ready = state.sim.ready_in(matched);
        let round = state.ranks[ready[0].0.index()].round;
        let exchange = Exchange::new(self.ranks, matched, ready, round, self.movers);
        if exchange.is_small {
            return match exchange.run_whole() {
                Ok(()) => state.sim.complete(matched),
                Err(wrong) => self.finish(state, Ending::WrongData(wrong)),
            };
        }
        state.moving += 1;
        self.schedule(state, &Arc::new(exchange), None);
    }

    /// Wakes those of a rank's lanes whose wait is over.
    fn wake(&self, state: &mut State<'a>, rank: Rank) {
        let mut asleep = std::mem::take(&mut state.ranks[rank.index()].asleep);
        let before = asleep.len();
        asleep.retain(|&condition| !state.holds(rank, condition));
        if asleep.len() < before {
            state.moving += before - asleep.len();
            self.host_wakers[rank.index()].notify_all();
        }
        state.ranks[rank.index()].asleep = asleep;
    }

    fn one_stops(&self, state: &mut State<'a>) {
        state.moving = state.moving.saturating_sub(1);
        if state.moving == 0 {
            self.finish(state, if state.hosts == 0 { Ending::Completed } else { Ending::Hung });
        }
    }

    /// The first ending stands.
    fn finish(&self, state: &mut State<'a>, ending: Ending) {
        if state.ending.is_none() {
            state.ending = Some(ending);
            self.has_ended.store(true, Relaxed);
            for waker in self.host_wakers.iter().chain([&self.mover_waker, &self.timer_waker, &self.watcher_waker]) {
                waker.notify_all();
            }
        }
    }
}

impl State<'_> {
    fn holds(&self, rank: Rank, condition: Condition) -> bool {
        match condition {
            Condition::Model(until) => self.sim.holds(rank, until),
            Condition::Lines(lane, lines) => self.ranks[rank.index()].lines[lane.index()] >= lines,
            Condition::Answered(round) => self.gate.answers > round,
        }
    }
}
