//! A worker's side of its socket.

use std::convert::Infallible;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use commtrace_schemas::Rank;
use parking_lot::Mutex;

use crate::Ending;
use crate::lanes::Counter;
use crate::protocol::{self, Ids, Order, Report};
use crate::soak::RoundResult;

/// How often completions are read from the device, and calls are written.
pub(crate) const POLL: Duration = Duration::from_millis(10);
/// How long aborting the communicators may take. Exiting frees the GPU in any case.
pub(super) const ABORT_GRACE: Duration = Duration::from_secs(3);

pub(crate) type Reporter<'a> = &'a (dyn Fn(Rank, Report) + Sync);

/// Where a worker's ranks wait between the rounds of a soak.
#[derive(Default)]
pub(crate) struct Gate {
    /// How many rounds the supervisor has answered for. It answers for the next only once all ranks have passed.
    answers: Counter,
    goes_on: AtomicBool,
}

impl Gate {
    /// As [`crate::executor::Backend::gate`].
    pub fn pass(&self, round: u32, result: RoundResult, tell: &dyn Fn(Report)) -> bool {
        tell(Report::RoundResult(result));
        self.answers.wait_for(u64::from(round) + 1);
        self.goes_on.load(Relaxed)
    }
}

/// Gives the order on standard input to `run`, which returns only if the ranks cannot start. Its receiver brings the
/// ids, and closes when the ranks are to stop. The process exits soon after that, whatever `run` is doing.
pub(crate) fn obey(run: impl FnOnce(Order, &Receiver<Ids>, Reporter<'_>, &Gate) -> Result<Infallible, String>) -> ! {
    let Ok(socket) = std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) else { exit(1) };
    let mut input = BufReader::new(&socket);
    let Some(order) = protocol::receive::<Order>(&mut input) else { exit(1) };
    let (output, first) = (Mutex::new(&socket), order.scripts[0].program.rank);
    // If the agent has gone, the listener below ends this process.
    let report = |rank: Rank, report: Report| drop(protocol::send(*output.lock(), &(rank, report)));
    let ((sender, orders), gate) = (mpsc::channel(), &Gate::default());
    thread::scope(|scope| {
        scope.spawn(move || {
            protocol::receive::<Ids>(&mut input).map(|ids| sender.send(ids));
            for (answers, goes_on) in (1..).zip(std::iter::from_fn(|| protocol::receive(&mut input))) {
                gate.goes_on.store(goes_on, Relaxed);
                gate.answers.set(answers);
            }
            drop(sender);
            thread::sleep(ABORT_GRACE);
            exit(1)
        });
        let Err(error) = run(order, &orders, &report, gate);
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
