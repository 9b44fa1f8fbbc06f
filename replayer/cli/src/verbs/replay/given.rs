//! The options as they were typed.

use std::collections::BTreeMap;

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

/// The options that make one run's times differ from another's, and that nothing else in its trace tells.
const BEAR_ON_TIME: [&str; 20] = [
    "bandwidth-scale",
    "compute-scale",
    "custom-op",
    "data-parallel",
    "default-settings",
    "graphs",
    "init",
    "keep-shape",
    "keep-size",
    "max-gap",
    "missing-ranks",
    "network",
    "pace",
    "scale-sizes",
    "serialize-groups",
    "steps",
    "time-every-op",
    "torch-backend",
    "vary-splits",
    "verify",
];

/// Each option whose value is not its default, by its name without dashes.
///
/// It adds no option of its own. It must be the first field of its parent, since the others take their values away.
pub struct Given(BTreeMap<String, String>);

impl Given {
    /// The first of `names` that was given.
    pub fn any_of<'a>(&self, names: &[&'a str]) -> Option<&'a str> {
        let is_option = |name| super::command().get_arguments().any(|option| option.get_long() == Some(name));
        debug_assert!(names.iter().copied().all(is_option), "{names:?}");
        names.iter().copied().find(|&name| self.0.contains_key(name))
    }

    /// The first option of a group of arguments that was given.
    pub fn any_in<Group: clap::Args>(&self) -> Option<&str> {
        let group = Group::augment_args(Command::new("group"));
        let mut given = group.get_arguments().filter_map(|option| self.0.get_key_value(option.get_long()?));
        given.next().map(|(name, _)| name.as_str())
    }

    pub fn bearing_on_time(&self) -> BTreeMap<String, String> {
        BEAR_ON_TIME.iter().filter_map(|&name| Some((name.to_owned(), self.0.get(name)?.clone()))).collect()
    }
}

impl clap::FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let command = super::command();
        let given = command.get_arguments().filter_map(|option| {
            let id = option.get_id().as_str();
            let values = Vec::from_iter(matches.get_raw(id)?);
            let is_default = matches.value_source(id)? == ValueSource::DefaultValue
                || values.iter().copied().eq(option.get_default_values().iter().map(AsRef::<std::ffi::OsStr>::as_ref));
            let text = Vec::from_iter(values.iter().map(|value| value.to_string_lossy())).join(" ");
            Some((option.get_long().filter(|_| !is_default)?.to_owned(), text))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

impl clap::Args for Given {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
