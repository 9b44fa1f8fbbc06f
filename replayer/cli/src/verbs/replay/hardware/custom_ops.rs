//! `--custom-op`: which function runs the custom ops of a name.

use std::collections::BTreeSet;

use anyhow::bail;
use commtrace_plan::{Job, Plan, custom};
use commtrace_report::plain;

/// Gives the name, and `MODULE:FUNCTION`.
pub fn parse(text: &str) -> Result<(String, String), &'static str> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| !first.is_numeric()) && word.chars().all(|it| it.is_alphanumeric() || it == '_')
    };
    let is_dotted = |text: &str| text.split('.').all(is_word);
    let read = || {
        let (name, target) = text.split_once('=')?;
        let (module, function) = target.rsplit_once(':')?;
        let [name, module, function] = [name, module, function].map(str::trim);
        let is_whole = !name.is_empty() && (module.ends_with(".py") || is_dotted(module)) && is_dotted(function);
        is_whole.then(|| (name.to_owned(), format!("{module}:{function}")))
    };
    read()
        .ok_or("needed NAME=MODULE:FUNCTION, such as dispatch=my_moe.kernels:dispatch or dispatch=kernels.py:dispatch")
}

/// Fails unless the plan runs custom ops of this name.
pub fn check(name: &str, job: &Job, plan: &Plan) -> anyhow::Result<()> {
    let known: BTreeSet<_> = plan.stand_ins(job).into_iter().map(|op| op.name).collect();
    if known.contains(name) {
        return Ok(());
    }
    let is_named = |op| custom::is_custom(op) && custom::name(op) == name;
    if let Some(skip) = plan.skips.iter().find(|skip| is_named(job.rank(skip.seat.rank).form(skip.seat.op))) {
        bail!("--custom-op names {name}, which cannot be replayed: {}", skip.reason);
    }
    let known = if known.is_empty() { "none".to_owned() } else { plain(&Vec::from_iter(known).join(", ")) };
    bail!("--custom-op names {name}, and the replay has no custom op of that name; it has {known}")
}
