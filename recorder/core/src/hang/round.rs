//! What ranks post in a round, and how its judge gathers that and has it diagnosed.
//!
//! | Key | Holds |
//! |---|---|
//! | `rank-R` | The rank's host, from its start until it leaves |
//! | `tail-R` | The round's number, and the rank's tail |
//! | `last-N` | The number and the last tail of the N-th rank to leave |

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};

use commtrace_schemas::shard::pack_tail;

use super::HangOptions;
use super::board::{Board, FOLDER_POLL, TICK};
use super::tcp_store::{MOST_VALUE_BYTES, TcpStore};

/// The tails of a world have about this many bytes of records before they are compressed, within these bounds for each.
const WORLD_BYTES: u64 = 256 << 20;
const TAIL_BYTES: (u64, u64) = (64 << 10, 2 << 20);
/// So many ranks leave their last ops in the store when they go. That is two hosts' worth, and a job's end stays cheap.
const LAST_TAILS: u64 = 16;
/// For how long after the latest answer the judge waits for the rest. It is less once the hang timeout has passed.
const SILENCE: Duration = Duration::from_secs(6);
const SHORT_SILENCE: Duration = FOLDER_POLL.saturating_mul(2);
/// How long the executable may take over its verdict.
const VERDICT_PATIENCE: Duration = Duration::from_secs(120);

/// A tail with a number before it. One that cannot be taken, or is too large, leaves just the number.
fn numbered_tail(number: u64, shard: &File, options: &HangOptions) -> Vec<u8> {
    let bytes = (WORLD_BYTES / u64::from(options.world_size)).clamp(TAIL_BYTES.0, TAIL_BYTES.1);
    let tail = pack_tail(shard, bytes).ok().filter(|tail| tail.len() < MOST_VALUE_BYTES / 2);
    [number.to_le_bytes().into(), tail.unwrap_or_default()].concat()
}

fn split(value: &[u8]) -> Option<(u64, &[u8])> {
    value.split_first_chunk().map(|(number, tail)| (u64::from_le_bytes(*number), tail))
}

pub(super) fn arrive(store: &mut TcpStore, options: &HangOptions) -> io::Result<()> {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    store.set(&format!("rank-{}", options.rank), format!("{}\n", host.trim()).as_bytes())
}

pub(super) fn answer(board: &mut dyn Board, round: u64, shard: &File, options: &HangOptions) -> io::Result<()> {
    board.set(&format!("tail-{}", options.rank), &numbered_tail(round, shard, options))
}

/// Takes back an answer once its round is over.
pub(super) fn withdraw(board: &mut dyn Board, options: &HangOptions) -> io::Result<()> {
    board.delete(&format!("tail-{}", options.rank))
}

/// Returns whether the rank was the last to leave, in which case none of this file's keys is left.
pub(super) fn leave(store: &mut TcpStore, shard: &File, options: &HangOptions) -> io::Result<bool> {
    if let turn @ ..=LAST_TAILS = store.count("leaving")? {
        store.set(&format!("last-{turn}"), &numbered_tail(options.rank.0.into(), shard, options))?;
    }
    store.delete(&format!("rank-{}", options.rank))?;
    let is_last = store.count("left")? == u64::from(options.world_size);
    if is_last {
        let tails = (1..=LAST_TAILS.min(options.world_size.into())).map(|turn| format!("last-{turn}"));
        tails.chain(["leaving".into(), "left".into()]).try_for_each(|key| store.delete(&key))?;
    }
    Ok(is_last)
}

pub(super) struct Hang {
    /// A note for the trace, which says that this hang has been printed.
    pub title: String,
    pub diagnosis: String,
}

/// The executable at work on one round. It is killed when this is dropped.
pub(super) struct Judge {
    child: Child,
    input: Option<ChildStdin>,
}

impl Judge {
    pub fn start(options: &HangOptions) -> io::Result<Self> {
        let mut command = Command::new(&options.executable);
        let passed_on = ["TMPDIR", "LD_LIBRARY_PATH"].map(|name| Some((name, options.variable(name)?)));
        command.arg("judge").env_clear().envs(passed_on.into_iter().flatten()).env("RAYON_NUM_THREADS", "4");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().map(|mut child| Self { input: child.stdin.take(), child })
    }

    /// Passes on the ranks' tails as they come, so that they are never all in this process, and then who is silent.
    /// Only a TCPStore knows who has arrived. It gives up once the round is not `wanted` any more.
    pub fn gather(
        &mut self,
        board: &mut dyn Board,
        round: u64,
        options: &HangOptions,
        is_overdue: bool,
        wanted: &dyn Fn() -> bool,
    ) -> io::Result<()> {
        let (mut missing, mut heard) = (Vec::from_iter(0..options.world_size), Instant::now());
        let mut last_tails = Vec::from_iter(1..=LAST_TAILS);
        let host_of = |board: &mut dyn Board, rank: u32| board.get(&format!("rank-{rank}"));
        while !missing.is_empty() && wanted() {
            std::thread::sleep(TICK);
            let count = missing.len();
            for rank in std::mem::take(&mut missing) {
                match split(&board.get(&format!("tail-{rank}"))?).filter(|&(number, _)| number == round) {
                    Some((_, tail)) => self.send("tail", rank, tail),
                    None => missing.push(rank),
                }
            }
            for turn in std::mem::take(&mut last_tails) {
                let value = board.get(&format!("last-{turn}"))?;
                let Some((rank, tail)) = split(&value) else {
                    last_tails.push(turn);
                    continue;
                };
                if let Some(at) = missing.iter().position(|&it| u64::from(it) == rank) {
                    self.send("tail", missing.remove(at), tail);
                }
            }
            if missing.len() < count {
                heard = Instant::now();
            } else if heard.elapsed() > SHORT_SILENCE {
                let has_arrived = |&rank: &u32| host_of(board, rank).is_ok_and(|host| !host.is_empty());
                if is_overdue || heard.elapsed() > SILENCE || !missing.iter().any(has_arrived) {
                    break;
                }
            }
        }
        // Where most are missing, they more likely do not see this board.
        let are_few = 2 * missing.len() <= options.world_size as usize;
        for rank in missing {
            let host = host_of(board, rank)?;
            if !host.is_empty() || (is_overdue && are_few) {
                self.send("silent", rank, host.trim_ascii());
            }
        }
        Ok(())
    }

    /// If the executable has failed, its verdict says why.
    fn send(&mut self, kind: &str, rank: u32, bytes: &[u8]) {
        let message = [format!("{kind} {rank} {}\n", bytes.len()).as_bytes(), bytes].concat();
        self.input.take_if(|input| input.write_all(&message).is_err());
    }

    pub fn verdict(mut self, wanted: &dyn Fn() -> bool) -> io::Result<Option<Hang>> {
        self.send("end", 0, &[]);
        let (stdout, stderr, start) = (self.child.stdout.take(), self.child.stderr.take(), Instant::now());
        // A process that the job has forked may hold the pipes open, so neither side waits for their ends.
        let reader = std::thread::Builder::new().spawn(move || read_verdict(stdout?, stderr?))?;
        while !reader.is_finished() {
            if !wanted() {
                return Ok(None);
            } else if start.elapsed() > VERDICT_PATIENCE {
                return Err(ErrorKind::TimedOut.into());
            }
            std::thread::sleep(TICK / 5);
        }
        reader.join().ok().flatten().unwrap_or_else(|| Err(ErrorKind::BrokenPipe.into()))
    }
}

/// The executable prints a title and a diagnosis, both empty if there is no hang, each with a NUL after it.
fn read_verdict(stdout: impl Read, stderr: impl Read) -> Option<io::Result<Option<Hang>>> {
    let mut parts = BufReader::new(stdout).split(0).map(|part| Some(String::from_utf8_lossy(&part.ok()?).into()));
    Some(match parts.next().flatten().zip(parts.next().flatten()) {
        Some((title, diagnosis)) => Ok(Some(Hang { title, diagnosis }).filter(|hang| !hang.title.is_empty())),
        None => Err(io::Error::other(BufReader::new(stderr).lines().next()?.ok()?)),
    })
}

impl Drop for Judge {
    fn drop(&mut self) {
        // At the end of its input it removes its files and goes.
        let start = Instant::now();
        self.input = None;
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < 10 * TICK {
            std::thread::sleep(TICK / 5);
        }
        // The job may have reaped it, and then its pid may be another's.
        if let Ok(None) = self.child.try_wait() {
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}
