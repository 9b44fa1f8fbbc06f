//! The Python process that runs one rank.

use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::thread;

use commtrace_model::{LaneId, QueueId};
use commtrace_schemas::{Device, Process};
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::{Value, json};

use super::bridge::{Bridge, Result};
use super::brief;
use super::device::Streams;
use super::host::Threads;
use super::rank::{Queues, Shared, TorchRank};
use crate::data::{Checks, Pool};
use crate::executor::{Executor, Flow};
use crate::journal::Journal;
use crate::protocol::{Ids, Order, Report, STORE};
use crate::soak::RoundInputs;
use crate::workers::environment;
use crate::workers::orders::{Gate, POLL, Reporter, exit, obey};
use crate::{Ending, Error};

/// The variable of `--torch-backend`, under which the run's trace has the library that ran.
const LIBRARY_VARIABLE: &str = "COMMTRACE_TORCH_BACKEND";

/// What Python says of a rank that it has opened.
#[derive(Deserialize)]
struct Opened {
    /// The fields of the `process` and `device` records.
    versions: std::collections::BTreeMap<String, String>,
    library_file: Option<String>,
    library: String,
    device_type: String,
    device_index: Option<u32>,
    device_name: Option<String>,
    device_uuid: Option<String>,
    /// Whether the library's waits block the host.
    on_host: bool,
    has_graphs: bool,
    /// On rank 0, the store's.
    port: Option<u16>,
    notes: Vec<String>,
}

/// Is the whole of a worker. `open` imports torch and makes the rank's object from its brief. The order is read before
/// that, so the supervisor can start the next worker meanwhile.
pub fn run_worker<B: Bridge>(folder: &Path, open: impl FnOnce(&str) -> Result<B>) -> ! {
    obey(|order, orders, report, gate| run(order, folder, open, orders, report, gate))
}

fn run<B: Bridge>(
    mut order: Order,
    folder: &Path,
    open: impl FnOnce(&str) -> Result<B>,
    orders: &Receiver<Ids>,
    report: Reporter<'_>,
    gate: &Gate,
) -> Result<Infallible> {
    let choice = order.torch.as_ref().ok_or("the order is not for torch")?;
    brief::put_in_place(&mut order.scripts[0], choice);
    let (script, config) = (&order.scripts[0], order.config);
    let pool = Pool::new(script, true);
    let checks = config.verify.map(|_| Checks::new(script, RoundInputs::new(script, config, 0)));
    let (brief, forms) = brief::write(&order, choice, &pool, checks.as_ref());
    let torch: &dyn Bridge = &open(&brief)?;
    let (opened, tell) = (torch.get::<Opened>("describe", &Value::Null)?, |said| report(script.program.rank, said));
    opened.notes.iter().for_each(|note| tell(Report::Note(note.clone())));
    let (process, device) = opened.records();
    // No backlog: a library that meets ranks which disagree may end the process, and the shard then has the op.
    let journal = Journal::create(folder, script, config, process, device, 0);
    let journal = journal.map_err(|error| Error::records(folder)(error).to_string())?;
    let shared =
        Shared { torch, script, journal: &journal, tell: &tell, gate, pool, forms, checks: checks.map(RwLock::new) };
    let (threads, tasks) = opened.on_host.then(|| Threads::new(&shared)).unzip();
    let streams;
    let queues: &dyn Queues = match &threads {
        Some(threads) => threads,
        None => {
            streams = Streams::new(&shared, config, opened.has_graphs)?;
            &streams
        }
    };
    tell(Report::Ready(opened.port.iter().map(|port| (STORE, port.to_le_bytes().to_vec())).collect()));
    let Ok(ids) = orders.recv() else { exit(0) };
    let port = ids.get(&STORE).and_then(|id| Some(u16::from_le_bytes(id[..].try_into().ok()?)));

    let (backend, has_completed) = (TorchRank::new(&shared, queues), AtomicBool::new(false));
    let executor = Executor { script, journal: &journal, backend: &backend, config };
    let end = |flow: Flow| flow.err().into_iter().for_each(|ending| tell(Report::Ended(ending)));
    let (executor, end, has_completed, journal) = (&executor, &end, &has_completed, &journal);
    thread::scope(|scope| {
        for (queue, tasks) in tasks.into_iter().flatten().enumerate() {
            let serve = || threads.as_ref();
            let serve = move |()| serve().map_or(Ok(()), |threads| threads.serve(QueueId::new(queue), tasks));
            torch.spawn(scope, move |bound| end(bound.map_err(Ending::Failed).and_then(serve)));
        }
        torch.spawn(scope, move |bound| {
            end(bound.map_err(Ending::Failed).and_then(|()| {
                loop {
                    thread::sleep(POLL);
                    journal.beat();
                    queues.poll()?;
                }
            }));
        });
        torch.spawn(scope, move |bound| {
            let joined = bound.and_then(|()| torch.get::<()>("join", &json!(port)));
            if let Err(error) = joined {
                return end(Err(Ending::Failed(format!("joining rank 0's store on {}: {error}", choice.host))));
            }
            journal.moved();
            for lane in (1..script.program.lanes.len()).map(LaneId::new) {
                torch.spawn(scope, move |bound| {
                    end(bound.map_err(Ending::Failed).and_then(|()| executor.run_lane(lane)))
                });
            }
            let flow = executor.run_lane(LaneId(0));
            has_completed.store(flow.is_ok(), Relaxed);
            end(flow.and(Err(Ending::Completed)));
        });
        let _ = orders.recv();
        journal.interrupt();
        if !has_completed.load(Relaxed) {
            let _ = torch.run("abort", []);
        }
        exit(0)
    })
}

impl Opened {
    fn records(&self) -> (Process, Device) {
        let mut settings = environment::in_effect();
        settings.insert(LIBRARY_VARIABLE.to_owned(), self.library.clone());
        let process = Process {
            versions: self.versions.clone().into(),
            library: self.library_file.clone(),
            settings: settings.into(),
            ..Process::default()
        };
        let (kind, index) = (self.device_type.clone(), self.device_index);
        let (name, uuid) = (self.device_name.clone(), self.device_uuid.clone());
        (process, Device { kind, index, name, uuid, ..Device::default() })
    }
}
