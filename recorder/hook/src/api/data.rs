//! What Python tells of optimizers' steps, for `record --data`.

use std::collections::BTreeMap;

use commtrace_recorder::Caller;
use commtrace_recorder::data::Subject;
use commtrace_schemas::{Parameter, Parameters, Rank, Update};
use pyo3::prelude::*;

use super::values::view_of;
use crate::forms::{Location, Value};
use crate::session::{Session, current_stream};

/// So that a record stays small, and the kernels of a large model find slots.
const TENSORS_A_RECORD: usize = 1024;

/// Without an optimizer's id and number, it is a loss scaler's. Returns whether it has been written.
#[pyfunction]
pub fn updated(step: Option<(u32, u64)>) -> bool {
    let (optimizer, number) = step.unwrap_or_default();
    let write = |session: &'static Session| {
        let Caller { stack, stream, .. } = session.caller(session.device());
        session.recorder.updated(Update { optimizer, number, by_scaler: step.is_none(), stack }, stream)
    };
    Session::with(|session| session.data.is_some().then(|| write(session))).unwrap_or(false)
}

/// A plain tensor, its index, its name, and the lowest rank among its replicas.
#[derive(FromPyObject)]
pub struct Described<'py>(Bound<'py, PyAny>, u32, Option<String>, Option<u32>);

#[pyfunction]
pub fn parameters(optimizer: u32, number: u64, tensors: Vec<Described<'_>>) {
    let mut by_device = BTreeMap::<_, Vec<_>>::new();
    for Described(tensor, index, name, replica_of) in &tensors {
        let device = match tensor.location() {
            Some(Location::Host) => None,
            Some(Location::Cuda(index)) => Some(index),
            _ => continue,
        };
        let Some((view, described)) = view_of(tensor).zip(tensor.tensor()) else { continue };
        let (index, count, name, replica_of) = (*index, described.count, name.clone(), replica_of.map(Rank));
        let parameter = Parameter { index, count, name, replica_of, ..Parameter::default() };
        by_device.entry(device).or_default().push((parameter, vec![view]));
    }
    for (device, all) in by_device {
        // On a device that has had no op, loading the kernel could wait for one on another.
        let stream = |session: &Session| device.filter(|&it| session.device().is_none_or(|own| own == it));
        for chunk in all.chunks(TENSORS_A_RECORD) {
            let (tensors, buffers): (_, Vec<_>) = chunk.iter().cloned().unzip();
            let subject = Subject::Parameters(Parameters { optimizer, number, tensors });
            Session::with(|session| {
                let stream = stream(session).inspect(|&index| session.use_device(index)).and_then(current_stream);
                // SAFETY: the caller holds the tensors, and the optimizer has just used them on this stream.
                (stream.is_some() == device.is_some())
                    .then(|| unsafe { session.recorder.fingerprint(subject, &buffers, stream) })
            });
        }
    }
}
