//! The files that a comparison, or a run alone, leaves for other programs.

use std::path::PathBuf;

use anyhow::bail;
use clap::builder::NonEmptyStringValueParser;
use commtrace_analysis::compare::{Comparison, Profile};
use commtrace_report::compare::{junit, markdown, metrics, prometheus};

use crate::output::Destination;

#[derive(clap::Args)]
#[command(next_help_heading = "Feeds (- is standard output)")]
#[group(skip)]
pub struct FeedArgs {
    /// Write the comparison as Markdown, for a pull request
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write each gate as a JUnit XML test
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the new run's figures in Bencher Metric Format
    #[arg(long, value_name = "FILE")]
    bencher: Option<PathBuf>,
    /// Write them for github-action-benchmark's customSmallerIsBetter
    #[arg(long, value_name = "FILE")]
    github_benchmark: Option<PathBuf>,
    /// Write them, and any verdict, as Prometheus text
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
    /// What the feeds call this benchmark
    #[arg(long, value_name = "NAME", default_value = "commtrace", value_parser = NonEmptyStringValueParser::new())]
    feed_name: String,
}

/// Makes a feed from the benchmark's name, the new runs and their comparison, unless it needs one and has none.
type Render = fn(&str, &[Profile], Option<&Comparison>) -> Option<String>;

pub struct Feeds {
    name: String,
    files: Vec<(Destination, Render)>,
}

impl FeedArgs {
    pub(super) fn open(&self, json: bool, force: bool) -> anyhow::Result<Feeds> {
        let all: [(_, _, Render); 5] = [
            ("--markdown", &self.markdown, |name, _, comparison| Some(markdown(name, comparison?))),
            ("--junit", &self.junit, |name, _, comparison| Some(junit(name, comparison?))),
            ("--bencher", &self.bencher, |name, runs, _| Some(metrics::bencher(name, runs))),
            ("--github-benchmark", &self.github_benchmark, |name, runs, _| Some(metrics::github_benchmark(name, runs))),
            ("--prometheus", &self.prometheus, |name, runs, comparison| Some(prometheus(name, runs, comparison))),
        ];
        let (mut files, mut taken) = (Vec::new(), Vec::from_iter(json.then(|| ("--json", PathBuf::from("-")))));
        for (flag, path, render) in all {
            let Some(path) = path else { continue };
            let file = Destination::new(path, force)?;
            let (place, words) = match file.is_stdout() {
                true => (path.clone(), "standard output".to_owned()),
                false => (std::path::absolute(path)?, path.display().to_string()),
            };
            if let Some((other, _)) = taken.iter().find(|(_, known)| *known == place) {
                bail!("{other} and {flag} both need {words}; give {flag} a file of its own");
            }
            taken.push((flag, place));
            files.push((file, render));
        }
        Ok(Feeds { name: self.feed_name.clone(), files })
    }
}

impl Feeds {
    pub fn take_stdout(&self) -> bool {
        self.files.iter().any(|(file, _)| file.is_stdout())
    }

    /// Without a comparison, Markdown and JUnit are left unwritten. A reader that stops early does not hide the verdict.
    pub fn write(&self, runs: &[Profile], comparison: Option<&Comparison>) -> anyhow::Result<()> {
        for (file, render) in &self.files {
            let Some(text) = render(&self.name, runs, comparison) else { continue };
            file.offer(|out| out.write_all(text.as_bytes()))?;
        }
        Ok(())
    }
}
