//! The lines that `watch` keeps up to date at the bottom of a terminal.

use commtrace_analysis::why::some_ranks;

use super::{Status, short_id, summary, title};
use crate::plain;
use crate::units::{count, ms};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn view(folder: &str, worlds: &[Status]) -> Vec<String> {
    let mut lines = Vec::from_iter(worlds.iter().filter(|it| !it.progress.state.is_over()).flat_map(world));
    if lines.is_empty() {
        lines.push(format!("waiting for a job to record to {folder}"));
    }
    lines.iter().map(|line| plain(line)).collect()
}

fn world(status @ Status { progress, world_size, .. }: &Status) -> Vec<String> {
    let all = count(*world_size as usize, "rank");
    let ranks = if progress.ranks < *world_size as usize { format!("{} of {all}", progress.ranks) } else { all };
    let mut lines = vec![format!("{}, {ranks}: {}", short_id(&status.world), summary(progress))];
    lines.extend(chart(&status.history));
    lines.extend(status.slowdown.iter().flatten().take(1).map(|it| format!("  slowed by   {}", crate::why::title(it))));
    lines.push(match (&status.holdup, &progress.waited_for[..]) {
        (Some(finding), _) => format!("  held up     {}", title(finding)),
        (None, []) => "  waited for  nobody".to_owned(),
        (None, ranks) => format!("  waited for  {}", some_ranks(ranks)),
    });
    lines
}

/// A bar a step. The scale spans at least a fifth of the quickest, so that noise stays low.
fn chart(times: &[f64]) -> Option<String> {
    let (least, most) = (times.iter().copied().reduce(f64::min)?, times.iter().copied().reduce(f64::max)?);
    let span = (most - least).clamp(least / 5.0, 2.0 * least).max(f64::MIN_POSITIVE);
    let bar = |time: &f64| BARS[(((time - least) / span * 7.0).round() as usize).min(BARS.len() - 1)];
    Some(format!("  last steps  {} {} to {}", String::from_iter(times.iter().map(bar)), ms(least), ms(most)))
}
