//! Decides when an op's buffers are read, for `record --data`.
//!
//! A buffer that is read too early or too late would show as a fault. So where no moment is known to be right, it is not
//! read at all.
//!
//! | Op | Input | Output |
//! |---|---|---|
//! | On the caller's stream | There, before it | There, after it |
//! | On NCCL's stream | There, once torch has made that wait for the caller's | There, after it |
//! | Any other | Before the call | When its first wait is over |
//!
//! torch has recorded its events on NCCL's stream before the output's kernel is put there. So a stream that waits for
//! one of those is made to wait for a fence behind the kernel too, or the job could overwrite what is being read.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use commtrace_kernels::View;
use commtrace_recorder::data::{Buffer, Subject};
use commtrace_recorder::device::{Fence, Stream};
use commtrace_recorder::{Caller, Ticket, lock};
use commtrace_schemas::{Op, OpKey, OpKind, PgId, ReduceOp};
use rustc_hash::FxHashMap;

use crate::forms::Location;
use crate::session::{Session, current_stream};
use crate::torch_abi::gpu;

/// A tensor that can be asked about later.
pub trait Held: Send {
    /// `None` if it is gone, or has no elements of its own in memory.
    fn view(&self) -> Option<View>;
    /// torch's count of the writes to it.
    fn version(&self) -> Option<u64> {
        None
    }
}

/// For memory that the job vouches for only until the call returns, or its stream has come that far.
impl Held for View {
    fn view(&self) -> Option<View> {
        Some(self.clone())
    }
}

/// An op's input or output. It is empty if it is not to be read.
pub type Tensors = Vec<Box<dyn Held>>;

pub struct Member {
    input: Tensors,
    output: Tensors,
    /// Whether the library itself writes to the output with torch's ops, as gloo does, after the call has returned.
    is_copied_to: bool,
    in_place: bool,
    versions: Vec<Option<u64>>,
}

impl Member {
    /// `is_root` says whether this rank is the op's root.
    fn new(op: &Op, is_root: bool, input: Tensors, output: Tensors) -> Self {
        let (has_input, has_output) = match op.like.unwrap_or(op.kind) {
            OpKind::Barrier => (false, false),
            OpKind::Broadcast => (is_root, !is_root),
            OpKind::Scatter => (is_root, true),
            OpKind::Reduce | OpKind::Gather => (true, is_root),
            _ => (true, true),
        };
        let is_copied_to = !matches!(op.kind, OpKind::AllReduce | OpKind::Broadcast | OpKind::Send | OpKind::Recv)
            || op.reduce_op == Some(ReduceOp::Avg);
        let kept = |tensors, is_kept| if is_kept { tensors } else { Vec::new() };
        let (input, output) = (kept(input, has_input), kept(output, has_output));
        Self { input, output, is_copied_to, in_place: op.in_place, versions: Vec::new() }
    }

    fn versions(&self, on_host: bool, on_device: bool) -> Vec<Option<u64>> {
        let is_written_by_library = on_host && (self.is_copied_to || on_device);
        let output = if is_written_by_library { &[][..] } else { &self.output };
        let input = if is_written_by_library && self.in_place { &[][..] } else { &self.input };
        input.iter().chain(output).map(|tensor| tensor.version()).collect()
    }
}

/// The ops of one call.
struct Issued {
    ticket: Ticket,
    members: Vec<Member>,
    /// Whether it goes through torch's dispatcher, and is no custom op or direct call.
    is_torch_op: bool,
    has_read_inputs: bool,
}

#[derive(Default)]
pub struct Data {
    /// By the library's event, the fence that a wait for it must wait for too.
    fences: Mutex<FxHashMap<usize, Arc<dyn Fence>>>,
    /// The ops for which DDP will wait at the end of a backward pass.
    in_backward: Mutex<Vec<Arc<InFlight>>>,
}

/// The call that a thread is in, and the earlier members of its coalescing blocks.
#[derive(Default)]
struct Open {
    calls: Vec<Issued>,
    /// What the library has recorded in the call: each event with its stream.
    events: Vec<(usize, usize)>,
}

thread_local!(static OPEN: RefCell<Open> = RefCell::default());

/// An op or batch that has been launched, and not waited for.
pub struct InFlight {
    key: OpKey,
    rest: Mutex<Vec<Issued>>,
    /// Whether its outputs' kernels are on a stream already.
    has_read_outputs: bool,
    fence: Option<Arc<dyn Fence>>,
}

/// How the job has learnt that an op is complete.
#[derive(Clone, Copy, PartialEq)]
pub enum Completion {
    Wait,
    /// Libraries write to an op's tensors from its future's callbacks.
    Future,
    /// No stream has been made to wait.
    Poll,
}

impl Session {
    /// What [`Self::enter_data`] needs, unless nothing is to be read. `tensors` gives each op's input and output.
    pub fn members(
        &self,
        pg_id: PgId,
        ops: &[Op],
        location: Location,
        caller: Caller,
        tensors: impl FnOnce() -> Vec<[Tensors; 2]>,
    ) -> Option<Vec<Member>> {
        self.data.as_ref()?;
        let on_device = !matches!(location, Location::Host);
        (self.recorder.takes_data(on_device) && on_device == caller.stream.is_some()).then_some(())?;
        let member = |(op, [input, output]): (&Op, [Tensors; 2])| {
            Member::new(op, self.recorder.is_at(pg_id, op.root), input, output)
        };
        Some(ops.iter().zip(tensors()).map(member).collect())
    }

    /// For a call that has just been written, with a member for each of its ops.
    pub fn enter_data(&self, ticket: Ticket, members: Vec<Member>, is_torch_op: bool) {
        ticket.stream.into_iter().for_each(|stream| self.recorder.prepare_fingerprints(stream.device));
        let mut issued = Issued { ticket, members, is_torch_op, has_read_inputs: false };
        // The input may be the output of an earlier op on the same stream, for which nothing has waited.
        if !(is_torch_op && ticket.is_async() && self.sees_stream(&ticket)) {
            self.read_inputs(&mut issued, ticket.stream);
        }
        OPEN.with_borrow_mut(|open| {
            open.events.clear();
            open.calls.push(issued);
        });
    }

    /// Leaves an op, or the launch of a block. `has_work` says whether torch may have returned something to wait on.
    #[cold]
    pub fn leave_data(&self, ticket: &Ticket, failed: bool, has_work: bool) -> Option<Arc<InFlight>> {
        let (mut calls, events) = OPEN.with_borrow_mut(|open| {
            let is_over = |call: &mut Issued| call.ticket.key == ticket.key && (failed || !ticket.is_in_block());
            (Vec::from_iter(open.calls.extract_if(.., is_over)), std::mem::take(&mut open.events))
        });
        if failed || calls.is_empty() {
            return None;
        }
        let (on_host, is_torch_op) = (self.recorder.runs_on_host(ticket), calls[0].is_torch_op);
        let has_wait = if is_torch_op { has_work } else { ticket.is_async() };
        let ran_on = events.last().filter(|_| is_torch_op && self.sees_stream(ticket)).map(|&(_, handle)| handle);
        let own = ticket.stream.zip(ran_on).map(|(stream, handle)| Stream { handle, ..stream });
        let mut fence = None;
        if own.is_some() || !has_wait {
            calls.iter().for_each(|call| self.read_outputs(call, own.or(ticket.stream)));
            let has_outputs = calls.iter().flat_map(|call| &call.members).any(|member| !member.output.is_empty());
            let own = own.filter(|&own| Some(own) != ticket.stream)?;
            fence = has_outputs.then(|| self.recorder.fence(own)).flatten();
            let guarded = events.iter().filter(|&&(_, stream)| stream == own.handle);
            let guards = guarded.filter_map(|&(event, _)| Some((event, fence.clone()?)));
            lock(&self.data.as_ref()?.fences).extend(guards);
        }
        for member in calls.iter_mut().flat_map(|call| &mut call.members) {
            member.versions = member.versions(on_host, ticket.stream.is_some());
        }
        Some(Arc::new(InFlight { key: ticket.key, rest: Mutex::new(calls), has_read_outputs: own.is_some(), fence }))
    }

    /// Reads what is left to read of an op. Whoever comes second waits for the first, and then has nothing to do.
    pub fn complete_data(&self, op: &InFlight, how: Completion) {
        let mut rest = lock(&op.rest);
        let calls = std::mem::take(&mut *rest);
        for call @ Issued { ticket, members, .. } in &calls {
            let stream = ticket.stream.and_then(|stream| current_stream(stream.device));
            let on_host = self.recorder.runs_on_host(ticket);
            if how != Completion::Future && ticket.is_async() {
                let is_touched = |it: &Member| it.versions != it.versions(on_host, ticket.stream.is_some());
                self.recorder.touched(ticket, (0..).zip(members).filter(|(_, it)| is_touched(it)).map(|(at, _)| at));
            }
            match (stream, &op.fence) {
                (Some(stream), Some(fence)) if how == Completion::Poll && self.recorder.is_beside(ticket, stream) => {
                    fence.hold(stream.handle)
                }
                // gloo's copy to the device may still be running when its `Work` says that it is complete.
                (Some(_), _) if how == Completion::Poll && on_host => {}
                _ if op.has_read_outputs || stream.is_some() != ticket.stream.is_some() => {}
                _ => self.read_outputs(call, stream),
            }
        }
        // Letting go of a tensor can take the GIL.
        drop(rest);
    }

    /// DDP has taken an op's future.
    pub fn complete_with_backward(&self, op: &Arc<InFlight>) {
        if let Some(data) = self.data.as_ref().filter(|_| !op.has_read_outputs) {
            lock(&data.in_backward).push(op.clone());
        }
    }

    /// Takes the ops of DDP's that have these keys, or with none all of them.
    pub fn take_from_backward(&self, keys: Option<&[OpKey]>) -> Vec<Arc<InFlight>> {
        let is_taken = |op: &mut Arc<InFlight>| keys.is_none_or(|keys| keys.contains(&op.key));
        self.data.iter().flat_map(|data| Vec::from_iter(lock(&data.in_backward).extract_if(.., is_taken))).collect()
    }

    /// torch has recorded an event on a stream or, without one, is about to destroy it.
    pub fn event_changed(&self, event: usize, stream: Option<usize>) {
        let Some(data) = &self.data else { return };
        let fence = lock(&data.fences).remove(&event);
        drop(fence);
        let _ = OPEN.try_with(|open| {
            if let Ok(mut open) = open.try_borrow_mut() {
                open.events.retain(|&(other, _)| other != event);
                let is_in_op = !open.calls.is_empty() && crate::call::is_inside();
                open.events.extend(stream.filter(|_| is_in_op).map(|stream| (event, stream)));
            }
        });
    }

    /// torch has made a stream wait for an event.
    pub fn event_awaited(&self, event: usize, handle: usize) {
        let Some(data) = &self.data else { return };
        let fence = lock(&data.fences).get(&event).cloned();
        fence.into_iter().for_each(|fence| fence.hold(handle));
        OPEN.with_borrow_mut(|Open { calls, events }| {
            // `nccl2` makes its stream wait only once for a block, at the launch.
            for call in calls.iter_mut().filter(|call| !call.has_read_inputs) {
                if let Some(caller) = call.ticket.stream.filter(|caller| events.contains(&(event, caller.handle))) {
                    self.read_inputs(call, Some(Stream { handle, ..caller }));
                }
            }
        });
    }

    fn sees_stream(&self, ticket: &Ticket) -> bool {
        gpu::is_traced() && self.recorder.shows_op_stream(ticket)
    }

    fn read_inputs(&self, call: &mut Issued, stream: Option<Stream>) {
        let (places, buffers) = buffers(call.members.iter().map(|member| &member.input));
        call.has_read_inputs = true;
        // SAFETY: the job has just passed the tensors to an op, which reads them later than this.
        unsafe { self.recorder.fingerprint(Subject::Inputs(call.ticket, places), &buffers, stream) }
    }

    fn read_outputs(&self, call: &Issued, stream: Option<Stream>) {
        let (places, buffers) = buffers(call.members.iter().map(|member| &member.output));
        // SAFETY: the tensors have their memory now. torch gives a device's back to the driver only after a sync.
        unsafe { self.recorder.fingerprint(Subject::Outputs(call.ticket, places), &buffers, stream) }
    }
}

/// Those that can be read, each with its place.
fn buffers<'a>(sides: impl Iterator<Item = &'a Tensors>) -> (Vec<u32>, Vec<Buffer>) {
    let views = |tensors: &Tensors| tensors.iter().map(|tensor| tensor.view()).collect::<Option<Buffer>>();
    (0..).zip(sides).filter(|(_, it)| !it.is_empty()).filter_map(|(place, it)| Some((place, views(it)?))).unzip()
}
