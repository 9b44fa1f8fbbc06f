//! `commtrace compare`.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<crate::Exit> {
    anyhow::bail!("this build has no compare")
}
