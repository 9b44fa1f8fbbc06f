//! The processes that a launcher has started for one replay.
//!
//! Process 0 reads the trace and plans the run, since matching ops needs all ranks. The others meet it at a rendezvous,
//! and each is sent the scripts of its own ranks only. Here each process is a node, though several may share a host.
//! These connections carry orders and records. The ranks' data goes through NCCL.

pub(crate) mod cores;
mod handshake;
mod launcher;
mod link;
pub(crate) mod rendezvous;
pub(crate) mod seats;

use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use cores::Cores;
pub use launcher::Launch;
use link::Link;
pub(crate) use link::Outbox;
pub use rendezvous::Rendezvous;
use serde::{Deserialize, Serialize};

use crate::protocol::{Command, Event};
use crate::{Error, Gpus, NoGpu, Tools, workers};

/// How many events may wait to be read, so that a fast network does not fill the memory with records.
const BACKLOG: usize = 1024;

/// All nodes, as process 0 has them.
pub struct Cluster {
    /// From node 1.
    peers: Vec<(Hello, Link<Command>)>,
    outbox: Outbox<Event>,
    events: Receiver<Event>,
    /// Where process 0 listened, and the name by which the others reached it.
    address: (IpAddr, String),
}

/// What a node says of itself when it joins.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// First, so that any release can read it.
    version: String,
    index: usize,
    count: usize,
    host: String,
    gpus: Result<Gpus, NoGpu>,
    cores: Cores,
}

/// How process 0 ended, which the others end with too.
pub struct Dismissal {
    pub status: u8,
    pub reason: Option<String>,
}

impl Cluster {
    pub fn alone() -> Self {
        let (sender, events) = mpsc::sync_channel(BACKLOG);
        let address = (Ipv4Addr::LOCALHOST.into(), Ipv4Addr::LOCALHOST.to_string());
        Self { peers: Vec::new(), outbox: Outbox(sender), events, address }
    }

    /// As process 0, waits for all the others. `tell` gets what the user should know meanwhile.
    pub fn gather(launch: &Launch, rendezvous: &Rendezvous, tell: &dyn Fn(&str)) -> Result<Self, Error> {
        let mut cluster = Self::alone();
        let listener = rendezvous.listen(launch)?;
        let ip = listener.local_addr().map_or(Ipv4Addr::UNSPECIFIED.into(), |address| address.ip());
        let host = rendezvous.address.rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']));
        cluster.address = (ip, if rendezvous.listen.is_some() { host.to_owned() } else { ip.to_string() });
        if !cluster.is_local() && rendezvous.token.is_none() {
            tell(
                "COMMTRACE_TOKEN is not set, so whoever knows the job's id can join this replay; give all nodes a secret",
            );
        }
        let mut reached_at = None;
        let admit = |hello: Hello, stream: TcpStream| {
            reached_at = reached_at.or(stream.local_addr().ok().map(|it| it.ip()).filter(|ip| !ip.is_loopback()));
            let (node, events) = (hello.index, cluster.outbox.clone());
            let link = Link::open(stream, rendezvous.timeout, move |event| {
                events.send(event.unwrap_or_else(|why| Event::Gone(node, format!("it has gone: {why}"))));
            });
            link.map(|link| cluster.peers.push((hello, link)))
        };
        let gathered = rendezvous.gather(listener, launch, admit, tell);
        cluster.peers.sort_by_key(|(hello, _)| hello.index);
        // It listened everywhere for want of knowing its own address, which the others have now shown.
        if ip.is_unspecified() && rendezvous.listen.is_none() {
            let own = reached_at.unwrap_or(Ipv4Addr::LOCALHOST.into());
            cluster.address = (own, own.to_string());
        }
        match gathered {
            Ok(()) => Ok(cluster),
            Err(error) => {
                cluster.dismiss(Dismissal { status: 1, reason: Some(error.to_string()) });
                Err(error)
            }
        }
    }

    pub fn nodes(&self) -> usize {
        1 + self.peers.len()
    }

    pub fn host(&self, node: usize) -> String {
        let peer = node.checked_sub(1).and_then(|index| self.peers.get(index));
        peer.map_or_else(host_name, |(hello, _)| hello.host.clone())
    }

    pub(crate) fn cores(&self, node: usize) -> Cores {
        node.checked_sub(1).map_or_else(Cores::own, |index| self.peers[index].0.cores.clone())
    }

    /// By node.
    pub fn gpus(&self) -> Vec<Result<Gpus, NoGpu>> {
        [Gpus::find()].into_iter().chain(self.peers.iter().map(|(hello, _)| hello.gpus.clone())).collect()
    }

    /// Lets the others exit. A launcher ends all processes when one fails, so this comes after the results are out.
    pub fn dismiss(self, Dismissal { status, reason }: Dismissal) {
        self.send_all(|| Command::Dismiss(status, reason.clone()));
        drop(self.events);
        self.peers.into_iter().for_each(|(_, link)| link.close());
    }

    /// Whether all nodes are on this machine.
    pub(crate) fn is_local(&self) -> bool {
        self.address.0.is_loopback()
    }

    pub(crate) fn address(&self) -> (IpAddr, String) {
        self.address.clone()
    }

    /// To a node other than this one. If it has gone, an event says so.
    pub(crate) fn send(&self, node: usize, command: Command) {
        self.peers[node - 1].1.send(command);
    }

    pub(crate) fn send_all(&self, command: impl Fn() -> Command) {
        (1..self.nodes()).for_each(|node| self.send(node, command()));
    }

    /// Gives up on a node other than this one, so that its dismissal is not waited for.
    pub(crate) fn abandon(&self, node: usize) {
        self.peers[node - 1].1.is_abandoned.store(true, Relaxed);
    }

    pub(crate) fn is_abandoned(&self, node: usize) -> bool {
        node > 0 && self.peers[node - 1].1.is_abandoned.load(Relaxed)
    }

    /// For this node's own events.
    pub(crate) fn outbox(&self) -> Outbox<Event> {
        self.outbox.clone()
    }

    pub(crate) fn next_event(&self, timeout: Duration) -> Option<Event> {
        self.events.recv_timeout(timeout).ok()
    }
}

/// As any process but 0, joins it and runs the ranks that it sends.
/// `on_joined` gives a flag that is set when this process is told to stop.
pub fn serve(
    launch: &Launch,
    rendezvous: &Rendezvous,
    tools: &Tools,
    on_joined: impl FnOnce() -> Arc<AtomicBool>,
) -> Result<Dismissal, Error> {
    let (index, count) = (launch.index, launch.count);
    let hello =
        Hello { version: VERSION.to_owned(), index, count, host: host_name(), gpus: Gpus::find(), cores: Cores::own() };
    let stream = rendezvous.join(launch, &hello)?;
    let ((sender, commands), (lost, why_lost)) = (mpsc::channel(), mpsc::channel());
    let link = Link::open(stream, rendezvous.timeout, move |command| match command {
        Ok(command) => drop(sender.send(command)),
        Err(why) => drop(lost.send(why)),
    });
    let link = link.map_err(|error| Error::Start(format!("cannot talk to process 0: {error}")))?;
    workers::serve(index, tools, &commands, &link.outbox(), &on_joined())?.ok_or_else(|| {
        let why = why_lost.recv().unwrap_or_default();
        Error::Start(format!("process 0, at {}, has gone: {why}", rendezvous.address))
    })
}

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
