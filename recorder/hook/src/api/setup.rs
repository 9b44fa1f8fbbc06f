//! Starting a session, and telling it of worlds, groups and threads. Records come as their JSON form.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use commtrace_recorder::device::{Cuda, Driver};
use commtrace_recorder::{OsThread, Recorder, Settings, Steps, WorldId, environment};
use commtrace_schemas::shard::spool::Spooling;
use commtrace_schemas::shard::{max_size, now_ns};
use commtrace_schemas::{NCCL_PLUGIN_FILE, Origin, PgId, Rank, Run, Unseen};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

use super::record;
use crate::handled::Handled;
use crate::routes::Route;
use crate::session::{Session, SessionOptions};
use crate::stacks::Stacks;

#[derive(FromPyObject)]
pub struct Options {
    folder: PathBuf,
    max_bytes: u64,
    spool: String,
    steps: (u64, Option<u64>),
    hang_timeout: Option<f64>,
    main_thread: u64,
    device_kind: String,
    blocking_wait: bool,
    idle_groups: Vec<String>,
    timing: String,
    data: bool,
}

pub(super) fn parse<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(|error| PyValueError::new_err(error.to_string()))
}

fn cuda() -> Option<Cuda> {
    // SAFETY: the only handles that this crate passes on are those that torch is using in the same call.
    unsafe { Cuda::load() }
}

#[pyfunction]
pub fn has_cuda_driver() -> bool {
    cuda().is_some()
}

#[pyfunction]
pub fn job_id() -> Option<String> {
    environment::job_id()
}

#[pyfunction]
pub fn job_settings() -> BTreeMap<String, String> {
    environment::settings()
}

#[pyfunction]
pub fn other_nccl_plugin() -> Option<String> {
    commtrace_nccl_sys::profiler::other_plugin(NCCL_PLUGIN_FILE)
}

#[pyfunction]
pub fn parse_max_size(text: &str) -> PyResult<u64> {
    max_size(text).map_err(|why| PyValueError::new_err(format!("the size cannot be {text:?}: {why}")))
}

#[pyfunction]
pub fn check_spool(text: &str) -> PyResult<()> {
    text.parse::<Spooling>()
        .map(drop)
        .map_err(|why| PyValueError::new_err(format!("the spool cannot be {text:?}: {why}")))
}

#[pyfunction]
pub fn start(py: Python<'_>, options: Options, adapter: Py<PyAny>) {
    let stacks = Stacks::new(py);
    let hang_timeout = options.hang_timeout.and_then(|it| Duration::try_from_secs_f64(it).ok());
    let settings = Settings {
        folder: options.folder,
        max_bytes: options.max_bytes,
        spooling: options.spool.parse().unwrap_or_default(),
        steps: Steps { start: options.steps.0, end: options.steps.1 },
        hang_timeout,
        stall_after: Settings::stall_after(hang_timeout),
        main_thread: OsThread(options.main_thread),
        driver: (options.device_kind == "cuda").then(cuda).flatten().map(|cuda| Box::new(cuda) as Box<dyn Driver>),
        timing: options.timing.parse().unwrap_or_default(),
    };
    let recorder = Recorder::start(settings, Box::new(stacks.reader.clone()));
    if stacks.needs_gil() {
        recorder.note("this Python's frames cannot be read without the GIL, so a stall that holds it has no stacks");
    }
    let Options { device_kind, blocking_wait, idle_groups, data: keeps_data, .. } = options;
    Session::begin(
        recorder,
        stacks,
        Handled::of(py),
        adapter,
        SessionOptions { device_kind, blocking_wait, idle_groups, keeps_data },
    );
}

#[pyfunction]
pub fn is_recording() -> bool {
    Session::current().is_some()
}

#[pyfunction]
pub fn abandon(reason: &str) {
    record(|session| session.recorder.abandon(reason));
}

#[pyfunction]
pub fn note(text: &str) {
    record(|session| session.recorder.note(text));
}

#[pyfunction]
pub fn mark_unseen(calls: &str) {
    record(|session| session.recorder.mark_unseen(Unseen::from_name(calls).unwrap_or_default()));
}

#[pyfunction]
pub fn name_thread(ident: u64, name: String) {
    record(|session| session.recorder.name_thread(OsThread(ident), name));
}

#[pyfunction]
pub fn use_device(index: u32) {
    record(|session| session.use_device(index));
}

#[pyfunction]
pub fn open_world(run: &str, rank: u32, process: &str) -> PyResult<Option<usize>> {
    let tool_version = env!("CARGO_PKG_VERSION").to_owned();
    let run = Run { origin: Origin::Recorded, tool_version, started_ns: Some(now_ns()), ..parse(run)? };
    let process = parse(process)?;
    Ok(Session::with(|session| session.recorder.open_world(&run, Rank(rank), process)).map(|world| world.0))
}

#[pyfunction]
pub fn close_world(world: usize) {
    record(|session| session.recorder.close_world(WorldId(world)));
}

#[pyfunction]
pub fn define_group(world: usize, group: &str) -> PyResult<Option<u32>> {
    let group = parse(group)?;
    Ok(Session::with(|session| Some(session.recorder.define_group(WorldId(world), group).0)))
}

#[pyfunction]
pub fn mark_idle(pg_id: u32) {
    record(|session| session.recorder.mark_idle(PgId(pg_id)));
}

#[pyfunction]
pub fn mark_registered(pg_id: u32, as_windows: bool) {
    record(|session| session.recorder.mark_registered(PgId(pg_id), as_windows));
}

#[pyfunction]
pub fn set_route(group: usize, host: Option<u32>, device: Option<u32>) {
    record(|session| session.routes.set(group, Some(Route { host: host.map(PgId), device: device.map(PgId) })));
}

#[pyfunction]
pub fn forget_route(group: usize) {
    record(|session| session.routes.set(group, None));
}
