//! A connection between two nodes, on which each notices when the other has gone, even without a word.

use std::io::{self, BufReader, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rmp_serde::decode::Error::{InvalidDataRead, InvalidMarkerRead};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol;

/// A side with nothing to say sends an empty message this often.
const BEAT: Duration = Duration::from_millis(500);
/// How many messages may wait for the network.
const BACKLOG: usize = 16;

/// Takes messages for someone who may have gone, which is then noticed where their own messages are read.
pub(crate) struct Outbox<T>(pub(super) SyncSender<T>);

impl<T> Outbox<T> {
    pub fn send(&self, message: T) {
        let _ = self.0.send(message);
    }
}

impl<T> Clone for Outbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub(super) struct Link<Out> {
    outbox: Outbox<Out>,
    reader: JoinHandle<()>,
    /// Set if the other side is not worth waiting for.
    pub is_abandoned: AtomicBool,
}

impl<Out: Serialize + Send + 'static> Link<Out> {
    /// `deliver` gets each message that comes and, last, why no more do. `timeout` is how long a silence may last.
    pub fn open<In: DeserializeOwned>(
        stream: TcpStream,
        timeout: Duration,
        deliver: impl Fn(Result<In, String>) + Send + 'static,
    ) -> io::Result<Self> {
        let timeout = timeout.max(4 * BEAT);
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        let (stream, (sender, messages)) = (Arc::new(stream), mpsc::sync_channel(BACKLOG));
        let output = Arc::clone(&stream);
        thread::Builder::new().spawn(move || {
            let next = || match messages.recv_timeout(BEAT) {
                Err(RecvTimeoutError::Disconnected) => None,
                other => Some(other.ok()),
            };
            let _ = std::iter::from_fn(next).try_for_each(|message: Option<Out>| protocol::send(&*output, &message));
            output.shutdown(Shutdown::Write)
        })?;
        let reader = thread::Builder::new().spawn(move || {
            let mut input = BufReader::new(&*stream);
            let why = loop {
                match rmp_serde::from_read::<_, Option<In>>(&mut input) {
                    Ok(message) => message.into_iter().for_each(|message| deliver(Ok(message))),
                    Err(InvalidMarkerRead(error) | InvalidDataRead(error)) => match error.kind() {
                        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                            break format!("nothing came from it for {timeout:?}");
                        }
                        _ => break "its connection closed".to_owned(),
                    },
                    Err(error) => break format!("it sent what cannot be read ({error})"),
                }
            };
            let _ = stream.shutdown(Shutdown::Both); // which lets the writer out
            deliver(Err(why));
        })?;
        Ok(Self { outbox: Outbox(sender), reader, is_abandoned: AtomicBool::new(false) })
    }

    pub fn send(&self, message: Out) {
        self.outbox.send(message);
    }

    pub fn outbox(&self) -> Outbox<Out> {
        self.outbox.clone()
    }

    /// Waits until the other side has closed too. Exiting with its messages unread could lose it the last of ours.
    pub fn close(self) {
        drop(self.outbox);
        if !self.is_abandoned.into_inner() {
            let _ = self.reader.join();
        }
    }
}
