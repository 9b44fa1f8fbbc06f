//! The command that runs one round of this soak alone.

use std::env;

use commtrace_model::tuning::is_tuning;

use crate::verbs::replay::FIGURE_FEEDS;

/// The options with a value that say how long the soak is, or name a file that it writes.
const DROPPED: [&str; 5] = ["soak", "only-round", "seed", "output", "feed-name"];
/// The variables that choose the library, the GPUs or the network.
const CHOOSERS: [&str; 11] = [
    "COMMTRACE_NCCL",
    "COMMTRACE_PYTHON",
    "COMMTRACE_TORCH_BACKEND",
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NCCL_IB_HCA",
    "NCCL_NET",
    "NCCL_NET_PLUGIN",
    "NCCL_SOCKET_IFNAME",
    "PYTHONPATH",
];

/// It is this process's own command, after those of its variables that tune or choose the library.
pub fn command(seed: u64, round: u64) -> String {
    let variables = env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut settings: Vec<_> = variables.filter(|(name, _)| is_tuning(name) || CHOOSERS.contains(&&**name)).collect();
    settings.sort();
    let words = for_round(env::args_os().map(|word| word.to_string_lossy().into_owned()), seed, round);
    let settings = settings.iter().map(|(name, value)| format!("{name}={}", quote(value)));
    Vec::from_iter(settings.chain(words.iter().map(|word| quote(word)))).join(" ")
}

fn for_round(mut words: impl Iterator<Item = String>, seed: u64, round: u64) -> Vec<String> {
    let (mut kept, mut last) = (Vec::from_iter(words.next()), Vec::new());
    while let Some(word) = words.next() {
        let (flag, has_value) = match word.strip_prefix("--") {
            Some(long) => long.split_once('=').map_or((long, false), |(flag, _)| (flag, true)),
            None if word.starts_with("-o") => ("output", word.len() > 2),
            None => ("", false),
        };
        if word == "--" {
            last.extend([word].into_iter().chain(words.by_ref()));
        } else if DROPPED.contains(&flag) || FIGURE_FEEDS.contains(&flag) {
            (!has_value).then(|| words.next());
        } else if flag != "force" {
            kept.push(word);
        }
    }
    let own = ["--seed".to_owned(), seed.to_string(), "--only-round".to_owned(), round.to_string()];
    kept.into_iter().chain(own).chain(last).collect()
}

fn quote(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), String::from)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_length_and_the_files_are_taken_out() {
        let typed = "commtrace replay --soak=2h -o a -ob --output c --force --ranks 8 --seed 1 --soak 5 -- --soak";
        let words = super::for_round(typed.split(' ').map(str::to_owned), 7, 694);
        assert_eq!(words.join(" "), "commtrace replay --ranks 8 --seed 7 --only-round 694 -- --soak");
    }
}
