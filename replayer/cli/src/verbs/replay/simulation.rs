//! The options of `replay --backend sim`, and reading the network that they name.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;
use commtrace_engine::replay::{BackendChoice, Request, Size};
use commtrace_engine::{SimBackend, add_trace};
use commtrace_formats::nccl_tests::{self, Found};
use commtrace_model::Job;
use commtrace_model::network::Network;
use commtrace_schemas::Trace;

use crate::input::{TraceArgs, read_job};
use crate::output::warn;

#[derive(clap::Args)]
#[command(next_help_heading = "Simulation")]
#[group(skip)]
pub struct Args {
    /// Multiply the bandwidth: 2 halves each transfer, but for its latency
    #[arg(long, value_name = "FACTOR", value_parser = factor)]
    bandwidth_scale: Option<f64>,
    /// Take transfer times from the output of nccl-tests or from a trace, or from a folder of those
    #[arg(long, value_name = "PATH")]
    network: Option<PathBuf>,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.trim().parse().ok().filter(|factor| (1e-6..=1e6).contains(factor));
    factor.ok_or("needed a factor from a millionth to a million, such as 0.5 or 4")
}

impl Args {
    /// The request, with what a simulation of `trace` at this size needs.
    pub fn complete(&self, request: &Request, trace: &Trace, size: &Size) -> anyhow::Result<Request> {
        let (mut request, is_asked) = (request.clone(), self.bandwidth_scale.is_some() || self.network.is_some());
        match request.hardware.backend {
            BackendChoice::Sim => {}
            BackendChoice::Auto if is_asked => request.hardware.backend = BackendChoice::Sim,
            _ if is_asked => bail!("--bandwidth-scale and --network are for a simulation; pass --backend sim"),
            _ => return Ok(request),
        }
        let own = || {
            let mut network = Network::default();
            add_trace(&mut network, &Job::of(trace));
            Some(network).filter(|network| !network.is_empty())
        };
        let is_own_network = self.network.is_none() && size.changes_ops(trace);
        let network =
            self.network.as_deref().map(read).transpose()?.or_else(|| is_own_network.then(own)?).map(Arc::new);
        request.hardware.sim = SimBackend {
            bandwidth_scale: self.bandwidth_scale,
            network,
            is_own_network,
            has_new_ranks: size.ranks.is_some(),
        };
        Ok(request)
    }
}

fn read(path: &Path) -> anyhow::Result<Network> {
    let mut network = Network::default();
    let Found { runs, mut others } = nccl_tests::read(path, &mut network).map_err(anyhow::Error::msg)?;
    let mut add = |path: &Path| {
        let trace = TraceArgs::new(path.to_owned(), None).open_stored();
        trace.map(|trace| add_trace(&mut network, &read_job(&trace)))
    };
    // A folder without logs may be one trace, or hold several.
    let (whole, files) = ((runs == 0).then(|| add(path)), others.len());
    others.retain(|file| !matches!(whole, Some(Ok(()))) && (file == path || add(file).is_err()));
    if let Some(Err(error)) = whole.filter(|_| others.len() == files) {
        bail!("--network {} has no table of nccl-tests, and is no trace either: {error:#}", path.display());
    }
    others.iter().for_each(|file| warn(format!("{} has no table of nccl-tests, and is left out", file.display())));
    if network.is_empty() {
        bail!("--network {} has no times of ops between ranks", path.display());
    }
    Ok(network)
}
