//! Shows on a terminal that a long command is at work.

use std::io::{self, IsTerminal};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use commtrace_schemas::Trace;
use indicatif::{ProgressBar, ProgressStyle};

/// A command that is over by then shows nothing.
const DELAY: Duration = Duration::from_millis(700);
const TICK: Duration = Duration::from_millis(100);

/// When the command's first piece of work began.
static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Does some work, which must print nothing. While it reads a trace a bar shows how much of that, and else a spinner.
pub fn during<T>(doing: &'static str, trace: Option<&Trace>, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    let (began, (working, done)) = (*BEGAN, channel::<()>());
    let bytes_read = move || trace.map_or(0, |trace| trace.bytes_read.load(Relaxed));
    let (total, before) = (trace.map_or(0, Trace::stored_bytes), bytes_read());
    let show = move || {
        let (bar, mut last) = (ProgressBar::new(total).with_elapsed(began.elapsed()), 0);
        while done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            let read = bytes_read() - before;
            let is_reading = std::mem::replace(&mut last, read) < read && read < total;
            let template =
                if is_reading { "{wide_bar} {bytes}/{total_bytes}, {elapsed}" } else { "{spinner} {elapsed}" };
            if began.elapsed() > DELAY {
                bar.set_style(ProgressStyle::with_template(&format!("{doing} {template}")).expect("it is well formed"));
                bar.update(|state| state.set_pos(read));
            }
        }
        if began.elapsed() > DELAY {
            bar.finish_and_clear();
        } else {
            bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(show);
        let _working = working;
        work()
    })
}
