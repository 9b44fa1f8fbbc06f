//! Fingerprints of ops' buffers and of parameters, for `record --data`.
//!
//! The hook says when a buffer is ready to be read. One in the host's memory is read then and there. For one on a GPU a
//! kernel is put on a stream, and the polling thread writes the record when that has reported.

mod reports;

use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use commtrace_kernels::device::Scanner;
use commtrace_kernels::{View, host};
use commtrace_schemas::{Data, Fingerprint, GraphId, Parameters, PgId, Rank, Record, Update};
use reports::{Reading, Readings};

use crate::device::{Fence, Stream};
use crate::{Recorder, Ticket, WorldId, lock};

/// Tensors that count as one, end to end.
pub type Buffer = Vec<View>;

/// What some buffers are.
pub enum Subject {
    /// Those of the members of a call, by their places in it.
    Inputs(Ticket, Vec<u32>),
    Outputs(Ticket, Vec<u32>),
    /// One for each of its tensors, whose `values` are yet to be filled in.
    Parameters(Parameters),
}

/// The kernel on one device, or why it could not be loaded.
type Loaded = Arc<OnceLock<Result<Scanner, String>>>;

/// By device. The kernel and its slots are the process's, and serve one recording after another.
static SCANNERS: Mutex<Vec<(u32, Loaded)>> = Mutex::new(Vec::new());
static READINGS: LazyLock<Mutex<Readings>> = LazyLock::new(Mutex::default);

impl Subject {
    fn ticket(&self) -> Option<&Ticket> {
        if let Self::Inputs(ticket, _) | Self::Outputs(ticket, _) = self { Some(ticket) } else { None }
    }

    fn graph(&self) -> Option<GraphId> {
        self.ticket()?.graph
    }

    fn records(&self, found: Vec<Fingerprint>, launch: Option<u64>) -> Vec<Record> {
        let data = |ticket: &Ticket, place: &u32| Data {
            key: ticket.key,
            member: ticket.first_member + place,
            launch,
            ..Data::default()
        };
        match self {
            Self::Inputs(ticket, places) => {
                places.iter().zip(found).map(|(at, it)| Data { input: Some(it), ..data(ticket, at) }.into()).collect()
            }
            Self::Outputs(ticket, places) => {
                places.iter().zip(found).map(|(at, it)| Data { output: Some(it), ..data(ticket, at) }.into()).collect()
            }
            Self::Parameters(parameters) => {
                let mut parameters = parameters.clone();
                parameters.tensors.iter_mut().zip(found).for_each(|(tensor, values)| tensor.values = values);
                vec![parameters.into()]
            }
        }
    }
}

impl Recorder {
    /// Reads buffers: in the host's memory now, or else on a device when `stream` has come this far.
    ///
    /// # Safety
    ///
    /// The buffers must be there, and stay until they have been read.
    pub unsafe fn fingerprint(&self, subject: Subject, buffers: &[Buffer], stream: Option<Stream>) {
        if buffers.is_empty() {
            return;
        }
        let world = subject.ticket().map(|ticket| self.state().groups[ticket.key.pg_id.index()].world);
        let Some(stream) = stream else {
            let mut found = vec![Fingerprint::default(); buffers.len()];
            // SAFETY: the caller vouches for the buffers.
            pieces(buffers).for_each(|it| found[it.buffer].add(&unsafe { host::fingerprint(&it.view) }, it.offset));
            return self.write_data(world, subject.records(found, None));
        };
        // A kernel belongs in its op's graph or in none, and only a capture whose launches are seen is given one.
        let graph = subject.graph();
        if self.place(Some(stream)).graph != graph || graph.is_some_and(|it| !self.state().graphs.is_followed(it)) {
            return;
        }
        let (Some(driver), Some(scanner)) = (self.driver_in_use(), self.scanner(stream.device)) else { return };
        let (Some(scanner), pieces) = (scanner.get().and_then(|it| it.as_ref().ok()), Vec::from_iter(pieces(buffers)))
        else {
            return;
        };
        if !pieces.iter().all(|piece| Scanner::takes(&piece.view)) {
            return self.note("some tensors have no data, since they have too many dimensions or are not aligned");
        } else if pieces.is_empty() {
            let found = vec![Fingerprint::default(); buffers.len()];
            return self.write_data(world, if graph.is_none() { subject.records(found, None) } else { Vec::new() });
        }
        let views = Vec::from_iter(pieces.iter().map(|piece| piece.view.clone()));
        let Some(slots) = lock(&READINGS).add(Reading::new(subject, world, buffers.len(), pieces)) else {
            return self.note("some ops have no data, since too many are in graphs or in flight");
        };
        let mut launch = || {
            // SAFETY: the kernel takes the views, the slots are their own, and the caller vouches for the memory.
            views
                .iter()
                .zip(&slots)
                .try_for_each(|(view, &slot)| unsafe { scanner.launch(view, slot, stream.handle as _) })
        };
        if let Err(error) = driver.run_in(stream.device, &mut launch) {
            lock(&READINGS).give_up(&slots);
            self.note(&format!("some ops have no data, because {error}"));
        }
    }

    /// Loads the kernel, which waits for the whole device. Before a rank's first op, that waits for no other rank.
    pub fn prepare_fingerprints(&self, device: u32) {
        self.scanner(device);
    }

    /// Whether an op's backend tells of its stream before and after the op, and is waited for by events.
    pub fn shows_op_stream(&self, ticket: &Ticket) -> bool {
        let group = &self.state().groups[ticket.key.pg_id.index()];
        ticket.stream.is_some() && (group.keeps_end_events || group.record.nccl2)
    }

    /// Whether this rank is the member at `place` in a group.
    pub fn is_at(&self, pg_id: PgId, place: Option<Rank>) -> bool {
        let state = self.state();
        let group = &state.groups[pg_id.index()];
        let own = group.record.seat.as_ref().map_or(state.log.rank(group.world), |seat| Rank(seat.rank));
        place.and_then(|place| group.global(place)) == Some(own)
    }

    /// Whether the data of an op that is issued now, on a CUDA device or else on the host, can be recorded.
    pub fn takes_data(&self, on_device: bool) -> bool {
        let has_driver = !on_device || self.settings.driver.is_some();
        if !has_driver {
            self.note("ops on this device have no data, since its driver is not CUDA's");
        }
        has_driver && self.writes_calls()
    }

    pub fn runs_on_host(&self, ticket: &Ticket) -> bool {
        self.state().groups[ticket.key.pg_id.index()].on_host
    }

    /// The point that a stream has come to.
    pub fn fence(&self, stream: Stream) -> Option<Arc<dyn Fence>> {
        self.driver_in_use()?.fence(stream)
    }

    /// Whether a stream's work goes where that of an op went: into the same graph, or into none.
    pub fn is_beside(&self, ticket: &Ticket, stream: Stream) -> bool {
        self.place(Some(stream)).graph == ticket.graph
    }

    /// Writes that the job wrote to the tensors of these members of a call while it was in flight.
    pub fn touched(&self, ticket: &Ticket, places: impl Iterator<Item = u32>) {
        let data =
            |place| Data { key: ticket.key, member: ticket.first_member + place, touched: true, ..Data::default() };
        let records = Vec::from_iter(places.filter(|_| ticket.graph.is_none()).map(|place| data(place).into()));
        let world = self.state().groups[ticket.key.pg_id.index()].world;
        self.write_data(Some(world), records);
    }

    /// Returns whether it has been written, so that the parameters are worth reading.
    pub fn updated(&self, update: Update, stream: Option<Stream>) -> bool {
        let is_written = self.is_in_range() && self.place(stream).graph.is_none();
        if is_written {
            self.write_data(None, vec![update.into()]);
        }
        is_written
    }

    /// Notes the number of a graph's launch in a world, which its kernels' reports do not have.
    pub(crate) fn launched_with_data(&self, graph: GraphId, world: WorldId, number: u64) {
        if self.has_device_data.is_completed() {
            lock(&READINGS).launched(graph, world, self.is_in_range().then_some(number));
        }
    }

    /// Writes what the kernels have reported, and returns whether any outside a graph have yet to.
    pub(crate) fn collect_fingerprints(&self) -> bool {
        if !self.has_device_data.is_completed() || !self.is_active() {
            return false;
        }
        let (scanners, mut has_gap) = (lock(&SCANNERS).clone(), false);
        for scanner in scanners.iter().filter_map(|(_, scanner)| scanner.get()?.as_ref().ok()) {
            // One report at a time, so that the job's threads never wait long for the lock.
            loop {
                let mut readings = lock(&READINGS);
                let Some(report) = scanner.next_report() else { break };
                has_gap |= report.follows_gap;
                let done = readings.take_in(&report);
                drop(readings);
                done.into_iter().for_each(|(world, records)| self.write_data(world, records));
            }
        }
        if has_gap {
            self.note("some ops have no data, since the GPU reported it faster than it was read");
        }
        lock(&READINGS).awaits_reports()
    }

    fn scanner(&self, device: u32) -> Option<Loaded> {
        let driver = self.settings.driver.as_deref()?;
        self.has_device_data.call_once(|| lock(&READINGS).begin_recording());
        let mut scanners = lock(&SCANNERS);
        if scanners.iter().all(|(known, _)| *known != device) {
            scanners.push((device, Arc::default()));
        }
        let scanner = scanners.iter().find(|(known, _)| *known == device)?.1.clone();
        drop(scanners);
        let load = || {
            let mut loaded = Err(String::new());
            driver.run_in(device, &mut || Scanner::load().map(|it| loaded = Ok(it))).and(loaded)
        };
        if let Err(error) = scanner.get_or_init(load) {
            self.note(&format!("ops on the GPU have no data, because {error}"));
        }
        Some(scanner)
    }

    fn write_data(&self, world: Option<WorldId>, records: Vec<Record>) {
        for record in &records {
            match world {
                Some(world) => self.state().log.write(world, None, record),
                None => self.state().log.write_everywhere(None, record),
            }
        }
    }
}

/// What one kernel reads.
struct Piece {
    view: View,
    buffer: usize,
    /// In bytes, from its buffer's start.
    offset: u64,
}

/// The tensors that are not empty, with those of a buffer joined that lie end to end in memory.
fn pieces(buffers: &[Buffer]) -> impl Iterator<Item = Piece> {
    buffers.iter().enumerate().flat_map(|(buffer, views)| {
        let (mut pieces, mut offset) = (Vec::<Piece>::new(), 0);
        for view in views.iter().filter(|view| view.bytes() > 0) {
            if !pieces.last_mut().is_some_and(|last| last.view.join(view)) {
                pieces.push(Piece { view: view.clone(), buffer, offset });
            }
            offset += view.bytes();
        }
        pieces
    })
}
