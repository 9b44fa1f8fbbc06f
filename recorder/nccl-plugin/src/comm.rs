//! A communicator, as one of its ranks sees it.

use std::sync::{Arc, Mutex};

use commtrace_recorder::device::{Connections, Cuda, Stream};
use commtrace_recorder::{Recorder, Ticket, lock};
use commtrace_schemas::{Group, Init, OpKey, PgId, Rank, Seat};
use rustc_hash::FxHashMap;

use crate::launch::Launches;
use crate::{Host, alone, framework, framework_has_ended};

/// What a group is called in reports if the job has not named its communicator.
const DESCRIPTION: &str = "direct";
/// More calls than can be in flight. The rest are those whose tuning NCCL never tells, as it tells no launch.
const MOST_AWAITED: usize = 1 << 16;

pub(crate) struct Identity {
    /// The same on all its ranks.
    pub id: String,
    pub name: Option<String>,
    pub size: u32,
    pub rank: u32,
    pub handle_of_ops: usize,
    pub connections: Arc<Connections>,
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
    launches: Launches,
}

impl Comm {
    /// `None` if the process is not being recorded. `nccl` is an address in the library.
    pub fn join(identity: Identity, nccl: *const ()) -> Option<Self> {
        // SAFETY: no stream or event is passed to it.
        let device = unsafe { Cuda::load() }.and_then(|cuda| cuda.current_device());
        let host = framework().or_else(|| (!framework_has_ended()).then(|| alone::join(&identity, device, nccl))?)?;
        let place = Place::of(&identity, host)?;
        let state = Mutex::new(State { place, awaited: FxHashMap::default(), launches: Launches::new() });
        Some(Self { identity, device, state })
    }

    /// Where the call goes. A communicator can outlive one `commtrace.record` block, and is then taken up by the next.
    pub fn call_begins(&self) -> Option<Place> {
        let state = &mut *lock(&self.state);
        if !state.place.host.recorder().is_active() {
            state.launches.clear();
            state.awaited.clear();
            state.place = Place::of(&self.identity, framework()?)?;
        }
        state.launches.call_begins();
        Some(state.place)
    }

    pub fn expect(&self, token: usize, awaited: Awaited) {
        let all = &mut lock(&self.state).awaited;
        if all.len() >= MOST_AWAITED {
            all.retain(|_, awaited| matches!(awaited, Awaited::Peer(..)));
        }
        all.insert(token, awaited);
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

    /// NCCL is about to launch the op.
    pub fn begin_launch(&self, ticket: &Ticket) {
        let mut state = lock(&self.state);
        let stream = ticket.stream.filter(|_| ticket.needs_marker && !ticket.is_captured());
        let (host, earlier) = (state.place.host, state.launches.group_ends(stream));
        drop(state);
        follow_earlier(host, earlier, stream);
    }

    pub fn launch_reported(&self) {
        let tickets = lock(&self.state).launches.reported();
        tickets.into_iter().for_each(|ticket| self.follow(ticket));
    }

    /// Follows an op on the device, as soon as it is on the stream.
    pub fn call_returns(&self, ticket: Ticket) {
        if ticket.needs_marker && lock(&self.state).launches.call_returns(ticket) {
            self.follow(ticket);
        }
    }

    fn follow(&self, mut ticket: Ticket) {
        let mut state = lock(&self.state);
        // A marker that went into a capture would never be reached.
        let earlier = if ticket.is_captured() { Vec::new() } else { state.launches.take_overdue() };
        let host = state.place.host;
        drop(state);
        follow_earlier(host, earlier, ticket.stream);
        if host.recorder().is_active() {
            host.recorder().contain(|| host.recorder().launched(&mut ticket));
        }
    }

    pub fn end(&self) {
        // What has not been launched by now never will be, and its stream may be gone.
        let mut state = lock(&self.state);
        state.launches.clear();
        let host = state.place.host;
        drop(state);
        host.recorder().contain(|| host.recorder().forget_connections(&self.identity.connections));
        host.comm_ends();
    }

    fn with_state(&self, body: impl FnOnce(&Recorder, &mut State)) {
        let state = &mut *lock(&self.state);
        let host = state.place.host;
        host.recorder().contain(|| body(host.recorder(), state));
    }
}

fn follow_earlier(host: &dyn Host, tickets: Vec<Ticket>, stream: Option<Stream>) {
    let recorder = host.recorder();
    if let Some(stream) = stream.filter(|_| recorder.is_active()) {
        recorder.contain(|| tickets.into_iter().for_each(|ticket| recorder.launched_earlier(ticket, stream)));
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
        let world = host.world()?;
        host.recorder().follow_connections(world, identity.connections.clone());
        Some(Self { host, pg_id: host.recorder().define_group(world, group) })
    }
}
