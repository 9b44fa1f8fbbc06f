//! Device streams, the events that order them, and the host's waits for them.

use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::{
    self as schemas, Device, EventId, EventRecord, GraphId, HostSync, StreamId, StreamWait, ThreadId,
};
use rustc_hash::FxHashMap;

use crate::device::{Purpose, Signal, Stamp, Stream};
use crate::threads::Blocker;
use crate::{Caller, Recorder};

#[derive(Default)]
pub(crate) struct Streams {
    /// The device that the rank uses. torch does not say on which one an event is.
    pub device: Option<u32>,
    pub gpu_uuid: Option<String>,
    ids: FxHashMap<usize, StreamId>,
    /// By the driver's handle: each live event that has been recorded, and the graph in which that was.
    events: FxHashMap<usize, (EventId, Option<GraphId>)>,
    free_events: Vec<EventId>,
}

/// Where work that is queued on a stream now goes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    pub stream: StreamId,
    pub graph: Option<GraphId>,
}

/// What the host waits for, by the driver's handle.
#[derive(Clone, Copy, Debug)]
pub enum SyncTarget {
    Device,
    Stream(usize),
    Event(usize),
}

impl Recorder {
    #[inline]
    pub(crate) fn place(&self, stream: Option<Stream>) -> Place {
        stream.map_or_else(Place::default, |stream| self.place_of(stream.handle))
    }

    pub(crate) fn place_of(&self, handle: usize) -> Place {
        if handle == 0 {
            return Place::default(); // the default stream cannot be captured
        }
        let driver = self.settings.driver.as_deref();
        let capture = driver.map(|driver| driver.capture(handle));
        let mut state = self.state();
        let graph = state.graph_of(capture);
        if let Some(&stream) = state.streams.ids.get(&handle) {
            return Place { stream, graph };
        }
        drop(state);
        // Some drivers end a capture with an error when they are asked about its stream.
        let priority = driver.filter(|_| graph.is_none()).and_then(|driver| driver.priority(handle)).unwrap_or(0);
        let state = &mut *self.state();
        let id = StreamId(state.streams.ids.len() as u32 + 1);
        let stream = *state.streams.ids.entry(handle).or_insert_with(|| {
            state.log.define(schemas::Stream { id, priority });
            id
        });
        Place { stream, graph }
    }

    /// Writes which device the rank uses. `sees_streams` says whether the hook can tell where async ops run.
    pub fn use_device(&self, kind: &str, index: u32, sees_streams: bool) {
        let driver = self.settings.driver.as_deref();
        let (name, uuid) = driver.and_then(|driver| driver.identify(index)).unzip();
        let tracks_completion = driver.is_some() && sees_streams;
        self.markers.in_use.store(true, Relaxed);
        let mut state = self.state();
        state.streams.device = Some(index);
        state.streams.gpu_uuid.clone_from(&uuid);
        state.log.define(Device { kind: kind.to_owned(), index: Some(index), name, uuid, tracks_completion });
    }

    pub fn record_event(&self, event: usize, handle: usize, thread: ThreadId) {
        if !self.writes_calls() {
            return self.forget_event(event);
        }
        let Place { stream, graph } = self.place_of(handle);
        if graph.is_some() {
            self.release_event(event); // it is the library's if the job has called a backend directly
        }
        let mut state = self.state();
        let Streams { events, free_events, .. } = &mut state.streams;
        let known = events.get(&event).map(|&(id, _)| id);
        let id = known.or_else(|| free_events.pop()).unwrap_or(EventId(events.len() as u32));
        events.insert(event, (id, graph));
        let call_ns = state.log.write_call(&EventRecord { event: id, stream, thread, graph }.into());
        drop(state);
        if let Some(stream) = (self.times_device() && graph.is_none()).then(|| self.stream_of(handle)).flatten() {
            self.put_marker(stream, Purpose::Call { call_ns, passed: false });
        }
    }

    /// Marks the point at which a stream is about to wait for an event. The result goes to [`Self::wait_event`], or to
    /// [`Self::forgo`] if no wait comes of it.
    pub fn before_stream_wait(&self, handle: usize) -> Option<Stamp> {
        self.times_device().then_some(())?;
        self.stamp(self.stream_of(handle).filter(|_| self.place_of(handle).graph.is_none())?)
    }

    pub fn forgo(&self, before: Stamp) {
        if let Some(stream) = self.stream_of(0) {
            self.discard(stream, Some(before));
        }
    }

    /// Writes a wait that a stream has just been given, and takes `before` if it has a use for it. A wait for an event
    /// that was not recorded here, such as a library's own, is left out.
    pub fn wait_event(&self, event: usize, handle: usize, thread: ThreadId, before: &mut Option<Stamp>) {
        let Some((event, recorded_in)) = self.state().streams.events.get(&event).copied() else { return };
        let Place { stream, graph } = self.place_of(handle);
        // It is by such a wait that a stream joins a capture.
        let graph = graph.or(recorded_in);
        let call_ns = self.state().log.write_call(&StreamWait { event, stream, thread, graph }.into());
        let is_timed = graph.is_none() && (before.is_some() || self.times_device());
        let Some(stream) = is_timed.then(|| self.stream_of(handle)).flatten() else { return };
        match before.take() {
            Some(stamp) => {
                self.state().markers.push(stream, Signal::Timed(stamp), Purpose::Call { call_ns, passed: false })
            }
            None => self.put_marker(stream, Purpose::Call { call_ns, passed: true }),
        }
    }

    fn stream_of(&self, handle: usize) -> Option<Stream> {
        Some(Stream { device: self.state().streams.device?, handle })
    }

    /// Frees an event's id for the next new event.
    pub fn forget_event(&self, event: usize) {
        let streams = &mut self.state().streams;
        streams.free_events.extend(streams.events.remove(&event).map(|(id, _)| id));
    }

    /// For an event that is about to be destroyed.
    pub fn delete_event(&self, event: usize) {
        self.forget_event(event);
        self.release_event(event);
    }

    /// Records a wait of the host that the job is just about to make, and returns when it is over.
    ///
    /// The hook hears of such a wait only beforehand. So the recorder makes it in the job's stead, and the job's own
    /// call then finds nothing left to wait for.
    pub fn synchronize(&self, target: SyncTarget, Caller { thread, stack, .. }: Caller) {
        let Some(driver) = self.settings.driver.as_ref().filter(|_| self.follows_device()) else { return };
        let sync = HostSync { stack, thread, ..HostSync::default() };
        let (sync, on) = match target {
            SyncTarget::Device => (sync, Blocker::Device),
            SyncTarget::Stream(handle) => {
                (HostSync { stream: Some(self.place_of(handle).stream), ..sync }, Blocker::Stream)
            }
            SyncTarget::Event(handle) => {
                let Some((event, _)) = self.state().streams.events.get(&handle).copied() else { return };
                (HostSync { event: Some(event), ..sync }, Blocker::Stream)
            }
        };
        self.state().enter(thread, on, &sync.into());
        let succeeded = driver.synchronize(target);
        self.leave(thread, !succeeded);
    }
}
