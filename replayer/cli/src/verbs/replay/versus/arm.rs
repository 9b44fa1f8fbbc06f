//! What sets the second arm apart: environment settings and flags.

use clap::FromArgMatches;

use crate::verbs::compare::GateArgs;
use crate::verbs::replay::given::Given;
use crate::verbs::replay::{command, nodes, soak};

/// Options of the comparison as a whole, besides its own, its gates' and the launcher's.
const FOR_BOTH: [&str; 5] = ["force", "json", "output", "strict", "world"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arm {
    pub settings: Vec<(String, String)>,
    pub flags: Vec<String>,
    /// Whether its flags would change how ranks share a GPU, unless that is settled for both arms.
    pub sways_sharing: bool,
}

impl Arm {
    /// Reads words as a shell does, and expands nothing.
    pub fn parse(text: &str) -> Result<Self, String> {
        let words = shlex::split(&text.replace("\r\n", "\n")).ok_or("a quote is not closed")?;
        let (mut settings, mut flags) = (Vec::new(), Vec::new());
        for word in words {
            let is_value = flags.last().is_some_and(|flag| flag == "--custom-op");
            match word.split_once('=').filter(|(name, _)| is_variable(name) && !is_value) {
                Some((name, value)) => settings.push((name.to_owned(), value.to_owned())),
                None => flags.push(word),
            }
        }
        let given = check(&flags)?;
        let of_comparison = given.any_in::<super::Args>().or(given.any_in::<GateArgs>());
        if let Some(flag) = given.any_of(&FOR_BOTH).or(of_comparison).or(given.any_in::<nodes::Args>()) {
            return Err(format!("--{flag} is for both arms; pass it outside --versus"));
        }
        if let Some(flag) = given.any_in::<soak::Args>() {
            return Err(format!("--{flag} is for a soak, which a comparison cannot be"));
        }
        Ok(Self { settings, flags, sways_sharing: given.any_of(&["init", "graphs"]).is_some() })
    }
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
}

/// Parses the flags alone. What they need of the other options is checked when the arm runs.
fn check(flags: &[String]) -> Result<Given, String> {
    let alone = command().no_binary_name(true).disable_help_flag(true);
    let alone = alone.mut_args(|option| option.env(None).requires(clap::builder::Resettable::Reset));
    let words = ["TRACE"].into_iter().chain(flags.iter().map(String::as_str));
    alone.try_get_matches_from(words).and_then(|matches| Given::from_arg_matches(&matches)).map_err(|error| {
        let text = error.to_string();
        let problem = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        format!("needed settings such as NCCL_ALGO=Tree, or flags of replay such as --init eager: {problem}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_told_from_flags_wherever_they_stand() {
        let arm = Arm::parse("A_1='x y' --compute-scale 3=0.5 B=\r\n--nccl=a=b").unwrap();
        assert_eq!(arm.settings, [("A_1".into(), "x y".into()), ("B".into(), String::new())]);
        assert_eq!(arm.flags, ["--compute-scale", "3=0.5", "--nccl=a=b"]);
        assert_eq!(Arm::parse("--custom-op a=b:c D=e").unwrap().flags, ["--custom-op", "a=b:c"]);
        assert!(Arm::parse("--soak 5").unwrap_err().contains("for a soak"));
        assert_eq!(Arm::parse(" ").unwrap(), Arm::default());
    }
}
