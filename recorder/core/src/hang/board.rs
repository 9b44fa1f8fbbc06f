//! The keys through which a world's ranks talk of a hang, and their form as files.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::destination::soon;

/// A board of files is looked at this often.
pub(super) const FOLDER_POLL: Duration = Duration::from_secs(1);
/// How long [`Board::listen`] blocks.
pub(super) const TICK: Duration = Duration::from_millis(50);

/// An empty value stands for a key that is not there.
pub(super) trait Board {
    fn get(&mut self, key: &str) -> io::Result<Vec<u8>>;

    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()>;

    fn delete(&mut self, key: &str) -> io::Result<()>;

    /// Sets the key if it holds `old`, and returns whether it holds `new` then.
    fn swap(&mut self, key: &str, old: &[u8], new: &[u8]) -> io::Result<bool>;

    /// Waits for a moment, and returns whether the key may have been set.
    fn listen(&mut self, key: &str) -> io::Result<bool>;
}

/// Nothing is created until a key is set.
pub(super) struct Folder {
    path: PathBuf,
    polled: Instant,
    has_written: bool,
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self { path, polled: Instant::now(), has_written: false }
    }

    /// Removes it if this rank has used it. Ranks that stay make it again when they need it.
    pub fn clear(&self) {
        if self.has_written {
            let path = self.path.clone();
            soon(move || fs::remove_dir_all(path));
        }
    }

    fn create(&mut self, name: &str) -> io::Result<PathBuf> {
        self.has_written = true;
        fs::create_dir_all(&self.path).map(|()| self.path.join(name))
    }
}

fn if_there<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}

impl Board for Folder {
    fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        if_there(fs::read(self.path.join(key)))
    }

    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let draft = self.create(&format!("{key}.part"))?;
        fs::write(&draft, value).and_then(|()| fs::rename(&draft, self.path.join(key)))
    }

    fn delete(&mut self, key: &str) -> io::Result<()> {
        if_there(fs::remove_file(self.path.join(key)))
    }

    fn swap(&mut self, key: &str, old: &[u8], new: &[u8]) -> io::Result<bool> {
        let turn = File::create(self.create("lock")?)?;
        // Some network file systems have no locks. There two ranks may both win.
        let _ = turn.lock();
        let swapped =
            self.get(key).and_then(|now| if now == old { self.set(key, new).map(|()| true) } else { Ok(false) });
        // A child that the job has forked meanwhile would keep the lock.
        let _ = turn.unlock();
        swapped
    }

    fn listen(&mut self, _: &str) -> io::Result<bool> {
        std::thread::sleep(TICK);
        let is_due = self.polled.elapsed() >= FOLDER_POLL;
        if is_due {
            self.polled = Instant::now();
        }
        Ok(is_due)
    }
}
