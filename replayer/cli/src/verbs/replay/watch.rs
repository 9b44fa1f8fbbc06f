//! Runs a replay under a progress bar, until it ends or the user stops it.

use std::cell::RefCell;

use commtrace_engine::replay::{Outcome, Prepared};
use commtrace_engine::{RunConfig, Watcher};
use indicatif::{ProgressBar, ProgressStyle};

use super::catch_signals;
use super::soak::Gauge;
use crate::output::warn;

pub fn watch(replay: Prepared<'_>) -> anyhow::Result<Outcome> {
    let (backend, RunConfig { rounds, soak, .. }) = (replay.backend.name(), replay.config);
    let cancelled = catch_signals();
    let gauge = soak.map(|soak| Gauge::new(backend, &soak, rounds).map(RefCell::new)).transpose()?;
    let bar = match &gauge {
        Some(gauge) => gauge.borrow().bar.clone(),
        None => {
            let style = "replaying on {msg} {wide_bar} {human_pos}/{human_len} ops, {elapsed}";
            let bar = ProgressBar::new(replay.ops_per_round() * u64::from(rounds));
            bar.with_style(ProgressStyle::with_template(style)?).with_message(backend)
        }
    };
    bar.tick();
    let watcher = Watcher {
        on_progress: &|done| if gauge.is_some() { bar.tick() } else { bar.set_position(done) },
        on_warning: &|text| bar.suspend(|| warn(text)),
        on_round: &|meter, ended| gauge.iter().for_each(|gauge| gauge.borrow_mut().show(meter, ended)),
        cancelled: &cancelled,
    };
    let outcome = replay.run(&watcher);
    bar.finish_and_clear();
    Ok(outcome?)
}
