//! Prints events, and on a terminal keeps a live view below them.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::Context;
use commtrace_report::watch::{self, Event, Status};
use commtrace_schemas::text::harmless;
use console::{Term, truncate_str};
use serde::Serialize;

use super::world::Told;

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    event: &'a Event,
    world: &'a str,
    time: &'a str,
}

pub(super) struct Screen {
    json: bool,
    folder: String,
    terminal: Option<Term>,
    /// The view that is on the terminal.
    shown: Vec<String>,
    is_closed: bool,
}

impl Screen {
    pub fn new(json: bool, folder: &Path) -> Self {
        let is_live = !json && io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb");
        let (folder, terminal) = (folder.display().to_string(), is_live.then(Term::buffered_stdout));
        Self { json, folder, terminal, shown: Vec::new(), is_closed: false }
    }

    /// Whether the reader of the events has stopped.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn tell(&mut self, Told { world, event, .. }: &Told) -> anyhow::Result<()> {
        let now = SystemTime::now();
        let text = match event {
            Event::Progress(_) if self.terminal.is_some() => return Ok(()),
            _ if self.json => {
                let time = &humantime::format_rfc3339_millis(now).to_string();
                serde_json::to_string(&Line { event, world, time })? + "\n"
            }
            _ => watch::text(&humantime::format_rfc3339_seconds(now).to_string(), world, event),
        };
        self.draw(Vec::new());
        match io::stdout().write_all(harmless(&text).as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.is_closed = true,
            written => written.context("cannot write to standard output")?,
        }
        Ok(())
    }

    pub fn show(&mut self, worlds: &[Status]) {
        let Some((rows, columns)) = self.terminal.as_ref().map(Term::size) else { return };
        // A line that wraps or scrolls away could not be erased.
        let fit = |line: String| truncate_str(&line, usize::from(columns.max(2)) - 1, "").into_owned();
        let lines = watch::view(&self.folder, worlds).into_iter().take(usize::from(rows.max(2)) - 1);
        self.draw(lines.map(fit).collect());
    }

    fn draw(&mut self, lines: Vec<String>) {
        if let Some(terminal) = self.terminal.as_ref().filter(|_| lines != self.shown) {
            let cleared = terminal.clear_last_lines(self.shown.len());
            let written = cleared.and_then(|()| lines.iter().try_for_each(|line| terminal.write_line(line)));
            self.is_closed |= written.and_then(|()| terminal.flush()).is_err();
            self.shown = lines;
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.draw(Vec::new());
    }
}
