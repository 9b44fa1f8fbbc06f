//! Runs a replay under a progress bar, until it ends or the user stops it.

use std::cell::RefCell;

use commtrace_analysis::soak::Meter;
use commtrace_engine::soak::{Soak, Soaking};
use commtrace_engine::{Error, Replay, Watcher};
use indicatif::{ProgressBar, ProgressStyle};

use super::catch_signals;
use super::soak::Gauge;
use crate::output::warn;

/// A round has `ops` ops. The meter is a soak's.
pub fn watch(
    backend: &'static str,
    ops: u64,
    rounds: u32,
    soak: Option<Soak>,
    replay: impl FnOnce(&Watcher<'_>, Option<Soaking<'_>>) -> Result<Replay, Error>,
) -> anyhow::Result<(Replay, Option<Meter>)> {
    let cancelled = catch_signals();
    let gauge = soak.map(|soak| Gauge::new(backend, &soak, rounds).map(RefCell::new)).transpose()?;
    let bar = match &gauge {
        Some(gauge) => gauge.borrow().bar.clone(),
        None => {
            let style = "replaying on {msg} {wide_bar} {human_pos}/{human_len} ops, {elapsed}";
            let bar = ProgressBar::new(ops * u64::from(rounds));
            bar.with_style(ProgressStyle::with_template(style)?).with_message(backend)
        }
    };
    bar.tick();
    let on_round = &|round| gauge.iter().for_each(|gauge| gauge.borrow_mut().add(round));
    let watcher = Watcher {
        on_progress: &|done| if gauge.is_some() { bar.tick() } else { bar.set_position(done) },
        on_warning: &|text| bar.suspend(|| warn(text)),
        cancelled: &cancelled,
    };
    let replay = replay(&watcher, soak.map(|soak| Soaking { soak, on_round }));
    bar.finish_and_clear();
    Ok((replay?, gauge.map(|gauge| gauge.into_inner().meter)))
}
