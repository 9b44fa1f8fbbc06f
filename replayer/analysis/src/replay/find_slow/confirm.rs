//! The rounds that try the suspects again.

use rustc_hash::FxHashMap;

use super::schedule::Rounds;
use super::standing::{Mark, Standing};
use super::{Pair, ROUNDS_PER_LAUNCH, Round, pair};

/// How often a slow suspect runs in one launch.
const REPEATS: usize = 3;
/// A suspect that is still open after so many launches of its own stays so.
const PATIENCE: usize = 4;

/// One more trial for each suspect whose last one hung or failed. A second would only wait behind the first.
pub(super) fn of_hangs(standing: &Standing<'_>) -> Vec<Round> {
    let mut rounds = of_suspects(standing, 1, |trials| last_broke(standing, trials));
    add_controls(standing, &mut rounds);
    rounds
}

pub(super) fn of_slowness(standing: &Standing<'_>) -> Vec<Round> {
    let mut rounds = of_suspects(standing, REPEATS, |trials| !last_broke(standing, trials));
    if !add_controls(standing, &mut rounds) && !rounds.is_empty() {
        // The suspects have taken all good hosts, so the controls come before and after.
        let mut alone = vec![Round::new()];
        add_controls(standing, &mut alone);
        rounds = [&alone[..], &rounds, &alone].concat();
    }
    rounds
}

fn last_broke(standing: &Standing<'_>, trials: &[usize]) -> bool {
    trials.last().is_some_and(|&trial| standing.marks[trial].is_broken())
}

fn of_suspects(standing: &Standing<'_>, repeats: usize, is_due: impl Fn(&[usize]) -> bool) -> Vec<Round> {
    let has_time = |trials: &[usize]| {
        let launches = trials.chunk_by(|&a, &b| standing.trials[a].launch == standing.trials[b].launch);
        launches.count() <= PATIENCE
    };
    let mut rounds = Rounds::new(ROUNDS_PER_LAUNCH);
    let good = (0..standing.is_good.len()).filter(|host| standing.is_good[*host] && !standing.named.contains(host));
    let good = Vec::from_iter(good);
    for host in standing.suspect_hosts().filter(|&host| is_due(&standing.by_host[host])) {
        let trials = standing.with_good_partners(host);
        let mut met = FxHashMap::<usize, usize>::default();
        trials.iter().for_each(|&trial| *met.entry(standing.partner(host, trial)).or_default() += 1);
        let mut place = |round: &usize| {
            let free = good.iter().copied().filter(|&partner| rounds.is_free(*round, partner));
            let partner = free.min_by_key(|partner| (met.get(partner).copied(), partner.abs_diff(host)));
            partner.inspect(|&it| *met.entry(it).or_default() += 1).is_some_and(|it| rounds.put(*round, pair(host, it)))
        };
        // Screening may have taken several launches, which are not the suspect's own.
        if has_time(&trials) || trials.len() < PATIENCE * repeats {
            (0..ROUNDS_PER_LAUNCH).filter(&mut place).take(repeats).for_each(drop);
        }
    }
    for (pair, trials) in standing.doubtful_links() {
        if is_due(trials) && has_time(trials) && !standing.is_proved(trials) {
            (0..repeats).for_each(|_| rounds.put_first(pair));
        }
    }
    rounds.finish()
}

/// Fills the rounds with pairs that were fast and never hung, and says whether there was room for any.
fn add_controls(standing: &Standing<'_>, rounds: &mut Vec<Round>) -> bool {
    let is_sound = |trials: &[usize]| standing.is_fast(trials) && !standing.has(trials, Mark::is_broken);
    let sound = standing.by_pair.iter().filter(|&(&pair, trials)| standing.is_in(pair) && is_sound(trials));
    let controls: Vec<Pair> = sound.map(|(&pair, _)| pair).collect();
    let (mut filled, mut has_any) = (Rounds::new(rounds.len()), false);
    for (index, round) in rounds.iter().enumerate() {
        round.iter().for_each(|&pair| _ = filled.put(index, pair));
        controls.iter().for_each(|&pair| has_any |= filled.put(index, pair));
    }
    *rounds = filled.finish();
    has_any
}
