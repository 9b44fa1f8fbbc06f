//! Keeps a rank on the best board that it can reach: the job's store, or else a folder.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use super::board::{Board, Folder};
use super::tcp_store::TcpStore;
use super::{HangOptions, JobStore, round};

/// How long the server may take over a request. It serves all ranks on one thread, so each adds a millisecond.
const PATIENCE: Duration = Duration::from_secs(4);
/// A store that does not answer is tried again after this, and then after twice as long each time.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(240);

pub(super) struct Connection<'a> {
    options: &'a HangOptions,
    store: JobStore,
    pub tcp: Option<TcpStore>,
    pub folder: Folder,
    /// When to connect, unless the server has gone for good.
    due: Option<Instant>,
    pause: Duration,
    has_arrived: bool,
}

impl<'a> Connection<'a> {
    /// A FileStore's file is where all ranks see it, so the folder lies beside that. Otherwise it is among the `shards`.
    pub fn new(store: JobStore, shards: &Path, options: &'a HangOptions) -> Self {
        let parent = if let JobStore::File(path) = &store { path.parent().unwrap_or(shards) } else { shards };
        let folder = Folder::new(parent.join(format!(".commtrace-hang-{}", options.world_id)));
        Self { options, store, tcp: None, folder, due: Some(Instant::now()), pause: FIRST_PAUSE, has_arrived: false }
    }

    pub fn board(&mut self) -> &mut dyn Board {
        match &mut self.tcp {
            Some(tcp) => tcp,
            None => &mut self.folder,
        }
    }

    /// Returns whether it has just got to the store.
    pub fn connect_if_due(&mut self) -> bool {
        if self.due.take_if(|due| *due <= Instant::now()).is_none() {
            return false;
        }
        match self.connect() {
            Ok(tcp) => (self.tcp, self.pause, self.has_arrived) = (tcp, FIRST_PAUSE, true),
            // Whatever listens on that port later is not the job's.
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidData) => {}
            Err(_) => self.back_off(),
        }
        self.tcp.is_some()
    }

    fn connect(&self) -> io::Result<Option<TcpStore>> {
        let (JobStore::Tcp { host, port }, options) = (&self.store, self.options) else { return Ok(None) };
        let patience = PATIENCE + Duration::from_millis(options.world_size.into());
        let mut tcp = TcpStore::connect(host, *port, &format!("commtrace/{}/hang/", options.world_id), patience)?;
        if self.has_arrived && tcp.get(&format!("rank-{}", options.rank))?.is_empty() {
            return Err(ErrorKind::InvalidData.into());
        }
        round::arrive(&mut tcp, options).map(|()| Some(tcp))
    }

    /// Takes in that a request has failed. Returns whether that has changed the board.
    pub fn fail(&mut self, error: &io::Error) -> bool {
        if self.tcp.take().is_none() {
            return false;
        } else if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
            self.back_off();
        } else {
            self.due = Some(Instant::now() + Duration::from_secs(1));
        }
        true
    }

    fn back_off(&mut self) {
        (self.due, self.pause) = (Some(Instant::now() + self.pause), LONGEST_PAUSE.min(2 * self.pause));
    }

    /// What to say of a diagnosis that did not come through the job's store.
    pub fn caveat(&self) -> Option<String> {
        let JobStore::Tcp { host, port } = &self.store else { return None };
        let is_agents = self.options.variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True");
        let server = if is_agents { "torchrun's agent" } else { "rank 0" };
        self.tcp.is_none().then(|| {
            format!(
                "The job's store at {host}:{port} does not answer. Its server, as a rule {server}, has ended or is \
                 frozen, or the network between is down. Only the ranks that share this one's folder were asked."
            )
        })
    }
}
