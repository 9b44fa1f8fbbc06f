//! What the two executables take: what the manual shows stays, and the examples in `--help` keep to it.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use clap::{Arg, Command};

/// Every command and verb that users see, by what is typed for it.
fn commands() -> Vec<(String, Command)> {
    let mut found = Vec::new();
    for mut executable in commtrace_cli::commands() {
        executable.build();
        let verbs = executable.get_subcommands().filter(|verb| verb.get_name() != "help" && !verb.is_hide_set());
        found.extend(verbs.map(|verb| (format!("commtrace {}", verb.get_name()), verb.clone())));
        found.push((executable.get_name().to_owned(), executable));
    }
    found
}

/// What a script may count on. Each fact stands alone, so that none has to change when another is added.
fn facts_of(argument: &Arg) -> Vec<String> {
    let place = || format!("argument {}", argument.get_index().expect("what has no flag has a place"));
    let name = argument.get_long().map_or_else(place, |long| format!("--{long}"));
    let count = argument.get_num_args().expect("it is built");
    let is_list = matches!(argument.get_action(), clap::ArgAction::Append);
    let traits = [
        (count.min_values() == 0, "goes without a value"),
        (count.takes_values(), "takes a value"),
        (count.max_values() > 1, "takes several values"),
        (is_list && !argument.is_positional(), "can be repeated"),
        (!argument.is_required_set(), "can be left out"),
    ];
    let mut facts = Vec::from_iter(traits.into_iter().filter(|it| it.0).map(|it| it.1.to_owned()));
    facts.extend(argument.get_short().map(|short| format!("is also -{short}")));
    facts.extend(argument.get_env().map(|variable| format!("is also {}", variable.display())));
    if count.takes_values() {
        facts.extend(argument.get_possible_values().iter().map(|value| format!("can be {}", value.get_name())));
        facts.extend(argument.get_default_values().iter().map(|value| format!("defaults to {}", value.display())));
    }
    facts.into_iter().map(|fact| format!("{name} {fact}")).collect()
}

fn facts(command: &Command) -> Vec<String> {
    let is_public = |argument: &&Arg| !argument.is_hide_set() && argument.get_id() != "help";
    command.get_arguments().filter(is_public).flat_map(facts_of).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && !"-_".contains(it)).filter(|word| !word.is_empty())
}

/// Whether one paragraph or table row of the manual has a fact's flag, and the value or other name that it gives.
fn is_shown(fact: &str, manual: &str) -> bool {
    let value = ["is also ", "can be ", "defaults to "].iter().find_map(|verb| Some(fact.split_once(verb)?.1));
    let value = value.filter(|value| !["left out", "repeated"].contains(value));
    let flag = words(fact).next().filter(|word| word.starts_with("--") && !fact.contains("is also "));
    let wanted = Vec::from_iter(flag.into_iter().chain(value.into_iter().flat_map(words)));
    let mut passages = manual.split("\n\n").flat_map(|paragraph| paragraph.split("|\n"));
    passages.any(|passage| wanted.iter().all(|&word| words(passage).any(|it| it == word)))
}

/// A release adds to the list what its manual shows, with PIN=1.
#[test]
fn the_pinned_commands_and_flags_are_there() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let path = repository.join("tests/compatibility/commands.txt");
    let pinned = BTreeSet::from_iter(fs::read_to_string(&path).unwrap().lines().map(str::to_owned));
    let mut today = BTreeSet::new();
    // The next test ties `commtrace replay` to `replay`.
    for (name, command) in commands().into_iter().filter(|(name, _)| name != "commtrace replay") {
        today.extend(facts(&command).into_iter().map(|fact| format!("{name}: {fact}")));
    }
    let gone = Vec::from_iter(pinned.difference(&today));
    assert!(!pinned.is_empty());
    assert!(
        gone.is_empty(),
        "users count on these; put them back, or give the upgrade step in CHANGELOG.md: {gone:#?}"
    );
    if env::var_os("PIN").is_some() {
        let pages = fs::read_dir(repository.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        let pages = pages.chain([repository.join("README.md")]).filter(|page| page.extension() == Some("md".as_ref()));
        let manual = String::from_iter(pages.map(|page| fs::read_to_string(page).unwrap() + "\n"));
        today.retain(|line| pinned.contains(line) || is_shown(line.split_once(": ").unwrap().1, &manual));
        fs::write(&path, String::from_iter(today.iter().map(|line| format!("{line}\n")))).unwrap();
    }
}

#[test]
fn replay_takes_all_that_commtrace_replay_does() {
    let commands = commands();
    let of = |wanted| facts(&commands.iter().find(|(name, _)| name == wanted).unwrap().1);
    let mut alone = of("replay");
    alone.retain(|fact| !fact.starts_with("--version "));
    assert_eq!(alone, of("commtrace replay"));
}

#[test]
fn every_help_has_examples_that_parse() {
    let executables = commtrace_cli::commands();
    for (name, command) in commands() {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let (_, examples) = help.split_once("Examples:\n").unwrap_or_else(|| panic!("{name} has no examples"));
        let mut has_its_own = false;
        for example in examples.lines().take_while(|line| !line.is_empty()) {
            let words = shlex::split(example).unwrap_or_else(|| panic!("no shell takes {example}"));
            let executable = |word: &String| executables.iter().find(|it| it.get_name() == word);
            let words = words.iter().skip_while(|word| executable(word).is_none());
            let words = Vec::from_iter(words.take_while(|word| !["|", ">"].contains(&word.as_str())));
            let parser = words.first().and_then(|word| executable(word)).unwrap_or_else(|| panic!("{example}"));
            parser.clone().try_get_matches_from(&words).unwrap_or_else(|error| panic!("{example}\n{error}"));
            has_its_own |= words.iter().take(2).any(|word| *word == command.get_name());
        }
        assert!(has_its_own, "no example of {name} is of {name}");
    }
}

#[test]
fn every_option_says_what_it_is_for() {
    let unexplained = |(name, command): (String, Command)| {
        let arguments = command.get_arguments().filter(|argument| argument.get_help().is_none());
        Vec::from_iter(arguments.map(|argument| format!("{name} {argument}")))
    };
    assert_eq!(Vec::from_iter(commands().into_iter().flat_map(unexplained)), [""; 0]);
}
