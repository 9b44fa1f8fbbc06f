//! `commtrace completions`.

use clap_complete::Shell;

use crate::{Exit, output};

const AFTER_HELP: &str = "Put `source <(commtrace completions bash)` in ~/.bashrc, and the same with zsh in ~/.zshrc \
after compinit. A shell that loads a file for each command wants them one by one.

Examples:
  commtrace completions bash > commtrace.bash
  commtrace completions zsh replay > ~/.zfunc/_replay
  commtrace completions fish > ~/.config/fish/conf.d/commtrace.fish";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The shell that is to read the script
    shell: Shell,
    /// Complete only this executable [default: both]
    #[arg(value_parser = ["commtrace", "replay"])]
    executable: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    // The generator panics if a write fails, as it would on a closed pipe.
    let mut script = Vec::new();
    for mut command in crate::commands() {
        let name = command.get_name().to_owned();
        if args.executable.as_ref().is_none_or(|chosen| *chosen == name) {
            clap_complete::generate(args.shell, &mut command, name, &mut script);
        }
    }
    output::print(&String::from_utf8(script)?)?;
    Ok(Exit::Fine)
}
