//! Where the processes of a replay meet. Process 0 listens only until all have come.

pub(crate) mod address;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Hello, Launch, VERSION, handshake, host_name};
use crate::{Error, protocol};

/// How long the other end may take over each part of the handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(200);
/// How many strangers may be in the handshake at once.
const STRANGERS: usize = 64;

pub struct Rendezvous {
    /// `HOST:PORT`, as the other processes reach process 0.
    pub address: String,
    /// The address to listen on, if that is not the host's.
    pub listen: Option<IpAddr>,
    /// The secret. Without one, the launcher's id for the job stands in.
    pub token: Option<String>,
    /// How long a process may take to come, or stay silent.
    pub timeout: Duration,
}

type Arrival = (SocketAddr, io::Result<(Hello, TcpStream)>);

impl Rendezvous {
    pub(super) fn listen(&self, launch: &Launch) -> Result<TcpListener, Error> {
        // A thousand nodes are as many files.
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: getrlimit(Resource::Nofile).maximum, ..getrlimit(Resource::Nofile) },
        );
        let bind = || {
            let port = self.address.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
            let is_one_host = launch.local == Some(launch.count) || address::names_loopback(&self.address);
            let listener = match self.listen.zip(port) {
                Some(chosen) => TcpListener::bind(chosen),
                None if is_one_host => TcpListener::bind(&self.address),
                None => address::listen_for_other_hosts(&self.address),
            }?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        bind().map_err(|error| {
            let (address, host) = (&self.address, host_name());
            Error::Start(format!(
                "process 0, on {host}, cannot listen on {address}: {error}; pass --rendezvous with that host and a free \
                 port, or --listen with an address of its own"
            ))
        })
    }

    /// Gives each of the other processes to `admit`.
    pub(super) fn gather(
        &self,
        listener: TcpListener,
        launch: &Launch,
        mut admit: impl FnMut(Hello, TcpStream) -> io::Result<()>,
        tell: &dyn Fn(&str),
    ) -> Result<(), Error> {
        let (start, (sender, arrivals)) = (Instant::now(), mpsc::channel());
        let (mut hosts, mut strangers, mut greeting) = (BTreeMap::from([(0, host_name())]), BTreeSet::new(), 0);
        while hosts.len() < launch.count {
            while greeting < launch.count + STRANGERS
                && let Ok((stream, from)) = listener.accept()
            {
                greeting += usize::from(greet(stream, from, self.secret(launch), sender.clone()).is_ok());
            }
            if let Ok((from, arrival)) = arrivals.recv_timeout(POLL) {
                greeting -= 1;
                match arrival {
                    Ok((hello, stream)) => {
                        let misfit = misfit(&hello, launch, &hosts);
                        hosts.insert(hello.index, hello.host.clone());
                        admit(hello, stream)
                            .map_err(|error| Error::Start(format!("cannot talk to {from}: {error}")))?;
                        misfit.map_or(Ok(()), |misfit| Err(Error::Start(misfit)))?;
                    }
                    Err(_) if !strangers.insert(from.ip()) => {}
                    Err(error) if error.kind() == ErrorKind::InvalidData => {
                        tell(&format!("turned away a process on {}: it is another release of commtrace", from.ip()));
                    }
                    Err(_) => {
                        tell(&format!("turned away a connection from {}: it lacks this replay's secret", from.ip()))
                    }
                }
            }
            if hosts.len() < launch.count && start.elapsed() > self.timeout {
                let own = listener.local_addr().ok().filter(|it| !it.ip().is_unspecified());
                let address = own.map_or_else(|| self.address.clone(), |it| it.to_string());
                let (absent, timeout) = (absent(launch, &hosts), self.timeout);
                return Err(Error::Start(format!(
                    "{absent} did not come to {address} within {timeout:?}; see that it started and can reach that \
                     address, or raise --node-timeout"
                )));
            }
        }
        Ok(())
    }

    /// Keeps trying, since process 0 may start later than this one.
    pub(super) fn join(&self, launch: &Launch, hello: &Hello) -> Result<TcpStream, Error> {
        let (start, address, timeout) = (Instant::now(), &self.address, self.timeout);
        let knock = |at: SocketAddr| {
            let stream = TcpStream::connect_timeout(&at, HANDSHAKE_TIMEOUT.min(timeout))?;
            stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT.min(timeout)))?;
            handshake::enter(&stream, &self.secret(launch))?;
            protocol::send(&stream, hello).map(|()| stream)
        };
        loop {
            let mut error = io::Error::other("the name has no address");
            for at in address.to_socket_addrs().map_err(|cause| error = cause).into_iter().flatten() {
                match knock(at) {
                    Ok(stream) => return Ok(stream),
                    Err(cause) if cause.kind() == ErrorKind::PermissionDenied && cause.raw_os_error().is_none() => {
                        return Err(Error::Start(format!(
                            "the replay at {address} has another secret, so it is another job's or COMMTRACE_TOKEN \
                             differs; give all nodes the same, or pass --rendezvous with another port"
                        )));
                    }
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                        error = io::Error::other("no replay answers")
                    }
                    Err(cause) => error = cause,
                }
            }
            if start.elapsed() > timeout {
                return Err(Error::Start(format!(
                    "process 0 did not come to {address} within {timeout:?}: {error}; see that it started there, or raise \
                     --node-timeout"
                )));
            }
            thread::sleep(RETRY);
        }
    }

    fn secret(&self, launch: &Launch) -> String {
        self.token.clone().unwrap_or_else(|| launch.job.clone())
    }
}

/// On a thread of its own, so that one who says nothing holds up nobody.
fn greet(stream: TcpStream, from: SocketAddr, secret: String, arrivals: Sender<Arrival>) -> io::Result<()> {
    stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    let arrive = move || {
        handshake::admit(&stream, &secret)?;
        Ok((protocol::receive(&stream).ok_or(ErrorKind::InvalidData)?, stream))
    };
    thread::Builder::new().spawn(move || arrivals.send((from, arrive())).is_ok()).map(drop)
}

/// Why a process that has the secret cannot take part. `hosts` has those that do.
fn misfit(hello: &Hello, launch: &Launch, hosts: &BTreeMap<usize, String>) -> Option<String> {
    let Hello { version, index, count, host, .. } = hello;
    let problem = if version != VERSION {
        format!("runs commtrace {version}, and process 0 runs {VERSION}; install the same on all nodes")
    } else if *count != launch.count || index >= count {
        format!("is one of {count} processes, and process 0 is one of {}; start them as one job", launch.count)
    } else {
        format!("has the same number as one on {}; give each its own", hosts.get(index)?)
    };
    Some(format!("process {index}, on {host}, {problem}"))
}

/// `processes 8-15 (node 1: gpu09)`, as far as the launcher has said.
fn absent(launch: &Launch, came: &BTreeMap<usize, String>) -> String {
    let missing: Vec<_> = (0..launch.count).filter(|index| !came.contains_key(index)).collect();
    let mut text = listed("process", "processes", &missing);
    if let Some(local) = launch.local.filter(|local| launch.count.is_multiple_of(*local)) {
        let nodes = Vec::from_iter(missing.iter().map(|index| index / local).collect::<BTreeSet<_>>());
        text += &format!(", of {}", listed("node", "nodes", &nodes));
    }
    let short = |host: &str| host.split('.').next().unwrap_or(host).to_owned();
    let present: BTreeSet<_> = came.values().map(|host| short(host)).collect();
    let silent: Vec<_> =
        launch.hosts.iter().map(String::as_str).filter(|host| !present.contains(&short(host))).collect();
    // A container may have a name of its own, and then no host would seem to have come.
    if (1..launch.hosts.len()).contains(&silent.len()) {
        text += &format!(" ({})", silent.join(", "));
    }
    if launch.local.is_some() || !silent.is_empty() { text + "," } else { text }
}

fn listed(one: &str, many: &str, numbers: &[usize]) -> String {
    let ranks: Vec<_> = numbers.iter().map(|&number| commtrace_schemas::Rank(number as u32)).collect();
    format!("{} {}", if numbers.len() == 1 { one } else { many }, commtrace_model::fold_ranks(&ranks))
}
