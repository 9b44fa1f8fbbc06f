//! `commtrace watch`.
//!
//! A job may have thousands of ranks and shards of a gigabyte, so the work is in three tiers. Every shard's header is
//! polled (`pulse`). One rank's newest records give the steps (`steps`). All ranks' newest records are read only for a
//! diagnosis (`verdicts`) or for the cause of a slowdown. Each tier is spaced out by the CPU time that it took (`cost`).
//! Nothing is written to the folder, and no file stays open.

mod cost;
mod folder;
mod metrics;
mod on_hang;
mod pulse;
mod screen;
mod server;
mod steps;
mod verdicts;
mod world;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use commtrace_report::watch::{Event, State};
use cost::{Cost, measured};
use folder::Folder;
use on_hang::OnHang;
use screen::Screen;

use crate::Exit;

const AFTER_HELP: &str =
    "Exits with 3 at the first hang or crash, with 0 when the job has finished, and with 1 if its \
heartbeats stop and nothing says why.

Examples:
  commtrace watch /shared/run7
  commtrace watch /shared/run7 --hang-timeout 300 --on-hang 'scancel \"$COMMTRACE_JOB_ID\"'
  commtrace watch /shared/run7 --json --listen 9464";

const POLL: Duration = Duration::from_millis(200);
/// Polls take no more than this share of a core.
const POLL_SHARE: f64 = 0.08;
const SLOWEST_POLL: Duration = Duration::from_secs(2);
/// A job that was stopped has this long to start again.
const RESTART: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The folder to which the job records, its COMMTRACE_DIR. It need not exist yet
    folder: PathBuf,
    /// How long a wait must last to be a hang [default: as recorded, or 80% of its group's timeout]
    #[arg(long, value_name = "SECONDS", value_parser = crate::input::seconds)]
    hang_timeout: Option<Duration>,
    /// Run this with sh at a hang. It gets the finding on standard input, and the hosts in COMMTRACE_HOSTS
    #[arg(long, value_name = "COMMAND")]
    on_hang: Option<String>,
    /// Serve /metrics and /healthz at this PORT of loopback, or at HOST:PORT. It implies --follow
    #[arg(long, value_name = "ADDRESS", value_parser = server::address)]
    listen: Option<SocketAddr>,
    /// Keep going after a hang and after the job's end, for its restarts
    #[arg(long)]
    follow: bool,
    /// Print events as JSON Lines
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let follows = args.follow || args.listen.is_some();
    let mut folder = Folder::new(&args.folder, args.hang_timeout)?;
    let metrics = args.listen.map(server::start).transpose()?;
    let on_hang = args.on_hang.map(|command| OnHang::new(command, &args.folder));
    let mut screen = Screen::new(args.json, &args.folder);
    let mut ended = None::<(State, Instant)>;
    loop {
        let (mut events, mut cost) = (Vec::new(), Cost::default());
        measured(&mut cost, || folder.poll())?;
        folder.judge(&mut events);
        let (statuses, mut has_hung) = (folder.statuses(), false);
        metrics.iter().for_each(|metrics| metrics.update(&statuses, &events));
        for told in &events {
            screen.tell(told)?;
            match &told.event {
                Event::Hang { .. } if !follows => has_hung = true,
                Event::Finished { state, .. } => ended = Some((*state, Instant::now())),
                _ => {}
            }
            // A watcher that is started again must not act a second time on a job that is long gone.
            if let Some(on_hang) = on_hang.as_ref().filter(|_| !(follows && told.is_old)) {
                on_hang.react(told, !follows);
            }
        }
        let is_over = statuses.iter().all(|status| status.progress.state.is_over()) && !follows;
        match ended.filter(|_| is_over) {
            _ if has_hung => return Ok(Exit::JobAtFault),
            Some((State::Lost, _)) => return Ok(Exit::Failed),
            Some((State::Interrupted, at)) if at.elapsed() < RESTART && folder.has_seen_life() => {}
            Some(_) => return Ok(Exit::Fine),
            None if follows && screen.is_closed() && metrics.is_none() && on_hang.is_none() => return Ok(Exit::Fine),
            None => {}
        }
        screen.show(&statuses);
        sleep(cost.pause(POLL_SHARE).clamp(POLL, SLOWEST_POLL));
    }
}
