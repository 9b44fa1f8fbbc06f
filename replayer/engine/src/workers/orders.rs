//! A worker's side of its socket.

use std::convert::Infallible;
use std::io::{BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use commtrace_schemas::Rank;
use parking_lot::Mutex;

use crate::Ending;
use crate::protocol::{self, Ids, Order, Report};

/// How often completions are read from the device, and calls are written.
pub(crate) const POLL: Duration = Duration::from_millis(10);
/// How long aborting the communicators may take. Exiting frees the GPU in any case.
pub(super) const ABORT_GRACE: Duration = Duration::from_secs(3);

pub(crate) type Reporter<'a> = &'a (dyn Fn(Rank, Report) + Sync);

/// Gives the order on standard input to `run`, which returns only if the ranks cannot start. Its receiver brings the
/// ids, and closes when the ranks are to stop. The process exits soon after that, whatever `run` is doing.
pub(crate) fn obey(run: impl FnOnce(Order, &Receiver<Ids>, Reporter<'_>) -> Result<Infallible, String>) -> ! {
    let Ok(socket) = std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) else { exit(1) };
    let mut input = BufReader::new(&socket);
    let Some(order) = protocol::receive::<Order>(&mut input) else { exit(1) };
    let (output, first) = (Mutex::new(&socket), order.scripts[0].program.rank);
    // If the agent has gone, the listener below ends this process.
    let report = |rank: Rank, report: Report| drop(protocol::send(*output.lock(), &(rank, report)));
    let (sender, orders) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            protocol::receive::<Ids>(&mut input).map(|ids| sender.send(ids));
            let _ = input.read(&mut [0]);
            drop(sender);
            thread::sleep(ABORT_GRACE);
            exit(1)
        });
        let Err(error) = run(order, &orders, &report);
        report(first, Report::Ended(Ending::Failed(error)));
        exit(1)
    })
}

/// Exits without running the libraries' exit handlers, which may wait for threads that never return.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: both can be called at any time. The flush is for NCCL's own log.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(code)
    }
}
