//! Turns the markers that one device has reached into `done`, `waited` and `reached` records.

use std::collections::VecDeque;

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Done, OpKey, PgId, Reached, Waited};
use rustc_hash::FxHashMap;

use super::clock::Clock;
use super::markers::{Marker, Purpose, Signal, Stamp};
use super::{Driver, Event};
use crate::Recorder;
use crate::progress::Subject;
use crate::recorder::State;

/// The library launches an op somewhere inside the call: in the middle, it is assumed, but at most this long before
/// the end.
const LAUNCH_TO_RETURN_NS: u64 = 500_000;

/// All times here are the device's.
#[derive(Default)]
pub(super) struct Readings {
    clock: Clock,
    streams: FxHashMap<usize, StreamState>,
    /// When each group's last collective completed. The next cannot start before, whatever its stream.
    groups: FxHashMap<PgId, i64>,
    /// When the ops that this poll and the last one found had completed. A wait that such an op held up was reached
    /// before it completed, and so is found by the next poll at the latest.
    landed: [FxHashMap<OpKey, i64>; 2],
}

#[derive(Default)]
struct StreamState {
    /// When its last op completed, and when its last wait was over.
    op_done: Option<i64>,
    wait_over: Option<i64>,
    /// The waits that it has reached, or will as soon as the one before is over.
    waits: VecDeque<(OpKey, Option<i64>)>,
}

struct Reading<'a> {
    stream: usize,
    marker: &'a Marker,
    is_reached: bool,
    at: Option<i64>,
    start: Option<i64>,
    /// For a twin's launch, how long after the start it came to each point.
    points: Vec<Option<i64>>,
}

impl Readings {
    /// Writes what one poll has found, and returns the events that are free again: the untimed ones, and the timed.
    pub fn take_in(
        &mut self,
        recorder: &Recorder,
        driver: &dyn Driver,
        device: u32,
        found: &[(usize, Marker, bool)],
    ) -> [Vec<Event>; 2] {
        let (mut spare, now) = (Vec::new(), now_ns());
        let untimed =
            |(_, it, _): &(_, Marker, _)| if let Signal::Untimed(event) = it.signal { Some(event) } else { None };
        let mut read = |stamp: Option<Stamp>, pending_ns: u64, is_reached: bool| {
            let Stamp { event, host_ns } = stamp?;
            if !is_reached {
                spare.push(event);
                return None;
            }
            let at = self.clock.read(driver, device, event, &mut spare)?;
            self.clock.bound(at, host_ns.max(pending_ns), now);
            Some(at)
        };
        let readings = found.iter().map(|&(stream, ref marker, is_reached)| {
            let before = if let Purpose::End(_, before) = marker.purpose { before } else { None };
            let twin = marker.twin.as_ref().zip(before.filter(|_| is_reached));
            let points = twin.map_or_else(Vec::new, |(twin, before)| twin.read(driver, device, before.event));
            let start = read(before, 0, is_reached);
            Reading {
                stream,
                marker,
                is_reached,
                start,
                points,
                at: read(marker.stamp(), marker.pending_ns, is_reached),
            }
        });
        let (mut ends, calls): (Vec<_>, Vec<_>) =
            readings.partition(|it| matches!(it.marker.purpose, Purpose::End(..)));
        ends.sort_by_key(|reading| reading.at);
        self.landed.swap(0, 1);
        self.landed[0].clear();
        ends.extend(calls);
        recorder.state.for_each_giving_way(&ends, |state, reading| self.write(state, reading, now));
        self.write_waits(recorder);
        [found.iter().filter_map(untimed).collect(), spare]
    }

    fn write(&mut self, state: &mut State, reading: &Reading<'_>, now: u64) {
        match (reading.marker.purpose, reading.at) {
            (Purpose::End(subject, _), _) => {
                let times = reading.is_reached.then(|| self.times(subject, reading).unwrap_or_default());
                self.write_twin(state, subject, reading, times.as_ref());
                state.land(subject, times, now);
            }
            (Purpose::Wait(key), at) => self.streams.entry(reading.stream).or_default().waits.push_back((key, at)),
            (Purpose::Call { call_ns, passed }, Some(at)) => {
                let lag_ns = self.clock.on_host(at).saturating_sub(call_ns);
                state.log.write_everywhere(None, &Reached { call_ns, lag_ns, passed }.into());
            }
            (Purpose::Call { .. }, None) => {}
        }
    }

    fn times(&mut self, subject: Subject, reading: &Reading<'_>) -> Option<Done> {
        let Purpose::End(_, Some(before)) = reading.marker.purpose else { return None };
        let (reached, done, returned_ns) = (reading.start?, reading.at?, reading.marker.stamp()?.host_ns);
        let mut ahead = self.streams.entry(reading.stream).or_default().op_done.replace(done);
        if let Subject::Op(key) = subject {
            self.landed[0].insert(key, done);
            if !key.is_p2p {
                ahead = ahead.max(self.groups.insert(key.pg_id, done));
            }
        }
        let launched_ns = returned_ns - (returned_ns.saturating_sub(before.host_ns) / 2).min(LAUNCH_TO_RETURN_NS);
        let launched = done - self.clock.on_host(done).saturating_sub(launched_ns) as i64;
        let ready = launched.max(reached).max(ahead.unwrap_or(reached)).min(done);
        Some(Done {
            done_ns: Some(self.clock.on_host(done)),
            duration_ns: Some((done - ready) as u64),
            queued_ns: Some((ready - reached).max(0) as u64),
            ..Done::default()
        })
    }

    /// Writes when each op of a twin's launch was ready and complete. `whole` has the launch's own times.
    fn write_twin(
        &self,
        state: &mut State,
        subject: Subject,
        reading: &Reading<'_>,
        whole: Option<&Done>,
    ) -> Option<()> {
        let (Subject::Launch { world, number, .. }, twin) = (subject, reading.marker.twin.as_ref()?) else {
            return None;
        };
        let (began_ns, start) = (whole?.done_ns? - whole?.duration_ns?, reading.start?);
        let at = |point: usize| Some(self.clock.on_host(start + (*reading.points.get(point)?)?).max(began_ns));
        let (launch, mut groups) = (Some(number), FxHashMap::default());
        for op in &twin.ops {
            let (key, reached_ns) = (Some(op.key), at(op.reached)?);
            let done_ns = at(op.done.unwrap_or(op.reached))?.max(reached_ns);
            let ahead_ns = (!op.key.is_p2p).then(|| groups.insert(op.key.pg_id, done_ns)).flatten();
            let ready_ns = ahead_ns.unwrap_or(0).clamp(reached_ns, done_ns);
            let (duration_ns, queued_ns) = (Some(done_ns - ready_ns), Some(ready_ns - reached_ns));
            let done = Done { key, done_ns: Some(done_ns), duration_ns, queued_ns, launch, ..Done::default() };
            state.log.write(world, None, &done.into());
            if let Some(reached_ns) = op.awaited.and_then(at) {
                let waited =
                    Waited { key, stalled_ns: done_ns.saturating_sub(reached_ns), reached_ns: Some(reached_ns) };
                state.log.write(world, None, &waited.into());
            }
        }
        Some(())
    }

    /// Writes the waits whose ops are no longer in flight.
    fn write_waits(&mut self, recorder: &Recorder) {
        for stream in self.streams.values_mut() {
            while let Some(&(key, at)) = stream.waits.front() {
                let state = &mut *recorder.state();
                if state.flights.has(Subject::Op(key)) {
                    break;
                }
                stream.waits.pop_front();
                let Some(reached) = at.max(stream.wait_over) else { continue };
                let over = self.landed.iter().find_map(|ops| ops.get(&key)).map_or(reached, |&done| done.max(reached));
                stream.wait_over = Some(over);
                let (stalled_ns, reached_ns) = ((over - reached) as u64, Some(self.clock.on_host(reached)));
                let waited = Waited { key: Some(key), stalled_ns, reached_ns };
                state.log.write(state.groups[key.pg_id.index()].world, None, &waited.into());
            }
        }
    }
}
