//! A communicator, as one of its ranks sees it.

use std::sync::Mutex;

use commtrace_recorder::device::Cuda;
use commtrace_recorder::{Recorder, Ticket, lock};
use commtrace_schemas::{Group, Init, OpKey, PgId, Rank, Seat};
use rustc_hash::FxHashMap;

use crate::{Host, alone, framework, framework_has_ended};

/// What a group is called in reports if the job has not named its communicator.
const DESCRIPTION: &str = "direct";

pub(crate) struct Identity {
    /// The same on all its ranks.
    pub id: String,
    pub name: Option<String>,
    pub size: u32,
    pub rank: u32,
}

pub(crate) struct Comm {
    pub identity: Identity,
    /// `None` unless it works in a device's primary context, where alone the recorder can put its markers.
    pub device: Option<u32>,
    state: Mutex<State>,
}

/// Where a communicator's calls are written.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub host: &'static dyn Host,
    pub pg_id: PgId,
}

/// What a call is waiting to be told when NCCL plans it.
pub(crate) enum Awaited {
    Tuning(OpKey),
    /// With its place in its batch.
    Peer(Ticket, Option<u32>),
}

struct State {
    place: Place,
    /// By token.
    awaited: FxHashMap<usize, Awaited>,
    /// Whether a kernel has been launched since the last group was entered.
    has_launched: bool,
    /// The ops whose calls returned before their launch, as on a non-blocking communicator.
    unlaunched: Vec<Ticket>,
}

impl Comm {
    /// `None` if the process is not being recorded. `nccl` is an address in the library.
    pub fn join(identity: Identity, nccl: *const ()) -> Option<Self> {
        // SAFETY: no stream or event is passed to it.
        let device = unsafe { Cuda::load() }.and_then(|cuda| cuda.current_device());
        let host = framework().or_else(|| (!framework_has_ended()).then(|| alone::join(&identity, device, nccl))?)?;
        let state = Mutex::new(State::at(Place::of(&identity, host)?));
        Some(Self { identity, device, state })
    }

    /// A communicator can outlive one `commtrace.record` block, and is then taken up by the next.
    pub fn place(&self) -> Option<Place> {
        let state = &mut *lock(&self.state);
        if !state.place.host.recorder().is_active() {
            *state = State::at(Place::of(&self.identity, framework()?)?);
        }
        Some(state.place)
    }

    pub fn expect(&self, token: usize, awaited: Awaited) {
        lock(&self.state).awaited.insert(token, awaited);
    }

    /// NCCL may tell this, and a peer, on a thread that must not call CUDA, and again at each launch of a graph.
    pub fn tuned(&self, token: usize, algorithm: Option<&str>, protocol: Option<&str>) {
        let known = |word: Option<&str>| word.filter(|word| *word != "Unknown").map(str::to_owned);
        self.with_state(|recorder, state| {
            if let Some(Awaited::Tuning(key)) = state.awaited.remove(&token) {
                recorder.tuned(key, known(algorithm), known(protocol));
            }
        });
    }

    pub fn peer_found(&self, token: usize, peer: u32) {
        self.with_state(|recorder, state| {
            if let Some(Awaited::Peer(ticket, member)) = state.awaited.remove(&token) {
                recorder.peer_found(&ticket, member, Rank(peer));
            }
        });
    }

    pub fn begin_launch(&self) {
        lock(&self.state).has_launched = false;
    }

    pub fn kernel_launched(&self) {
        let mut state = lock(&self.state);
        state.has_launched = true;
        let (host, tickets) = (state.place.host, std::mem::take(&mut state.unlaunched));
        drop(state);
        tickets.into_iter().for_each(|ticket| follow(host, ticket));
    }

    /// Follows an op on the device, as soon as its kernel is on the stream.
    pub fn call_returns(&self, host: &dyn Host, ticket: Ticket) {
        let mut state = lock(&self.state);
        if state.has_launched {
            drop(state);
            follow(host, ticket);
        } else if ticket.needs_marker {
            state.unlaunched.push(ticket);
        }
    }

    pub fn end(&self) {
        // What has not been launched by now never will be, and its stream may be gone.
        let mut state = lock(&self.state);
        state.unlaunched.clear();
        let host = state.place.host;
        drop(state);
        host.comm_ends();
    }

    fn with_state(&self, body: impl FnOnce(&Recorder, &mut State)) {
        let state = &mut *lock(&self.state);
        let host = state.place.host;
        host.recorder().contain(|| body(host.recorder(), state));
    }
}

fn follow(host: &dyn Host, mut ticket: Ticket) {
    if host.recorder().is_active() {
        host.recorder().contain(|| host.recorder().launched(&mut ticket));
    }
}

impl State {
    fn at(place: Place) -> Self {
        Self { place, awaited: FxHashMap::default(), has_launched: false, unlaunched: Vec::new() }
    }
}

impl Place {
    /// Every member writes the group at once, so that one that never calls is known to be a member.
    fn of(identity: &Identity, host: &'static dyn Host) -> Option<Self> {
        let description = identity.name.as_deref().unwrap_or(DESCRIPTION);
        let group = Group {
            backend: Some("nccl".to_owned()),
            init: Init::Eager,
            description: Some(description.to_owned()),
            idle: host.is_idle(description),
            comm_id: Some(identity.id.clone()),
            seat: Some(Seat { rank: identity.rank, size: identity.size, used: false }),
            ..Group::default()
        };
        Some(Self { host, pg_id: host.recorder().define_group(host.world()?, group) })
    }
}
