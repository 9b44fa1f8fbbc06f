//! The options of `replay` under a launcher, and each process's part there.

use std::env;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::anyhow;
use commtrace_engine::Tools;
use commtrace_engine::cluster::{self, Cluster, Dismissal, Launch, Rendezvous};

use crate::output::{tell, warn};
use crate::{Exit, input};

#[derive(clap::Args)]
#[command(next_help_heading = "Under torchrun, srun or mpirun")]
#[group(skip)]
pub struct Args {
    /// Where the processes meet, on the first one's host. COMMTRACE_TOKEN is their secret [default: MASTER_ADDR, at
    /// MASTER_PORT + 1]
    #[arg(long, value_name = "HOST:PORT", env = "COMMTRACE_RENDEZVOUS", value_parser = address)]
    rendezvous: Option<String>,
    /// The address on which the first process listens, if not that host's, as in a container
    #[arg(long, value_name = "IP")]
    listen: Option<IpAddr>,
    /// Give up on a process that has not come, or has been silent, for this long
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = input::seconds)]
    node_timeout: Duration,
    /// Replay in this process alone, whatever a launcher says
    #[arg(long)]
    alone: bool,
}

fn address(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let is_whole = |(host, port): (&str, &str)| {
        !host.is_empty() && !host.contains(['/', ' ']) && port.parse::<u16>().is_ok_and(|port| port > 0)
    };
    let address = text.rsplit_once(':').is_some_and(is_whole).then(|| text.to_owned());
    address.ok_or("needed a host and a port from 1 to 65535, such as node0:29600 or [fd00::1]:29600")
}

impl Args {
    /// Has `lead` run the replay, if this process is the first or the only one. Any other serves that one.
    pub fn run(&self, tools: &Tools, lead: impl FnOnce(&Cluster) -> anyhow::Result<Exit>) -> anyhow::Result<Exit> {
        let Some((launch, rendezvous)) = self.launch().map_err(|error| anyhow!(error))? else {
            return lead(&Cluster::alone());
        };
        if launch.index > 0 {
            let Dismissal { status, reason } = cluster::serve(&launch, &rendezvous, tools, super::catch_signals)?;
            if status != 0 {
                let reason = reason.unwrap_or_else(|| format!("the replay has exit code {status}; see its report"));
                tell(format_args!("error: process 0 says: {reason}"));
            }
            return Ok(Exit::Status(status));
        }
        let (launcher, count, address) = (launch.launcher, launch.count, &rendezvous.address);
        tell(format_args!(
            "note: {launcher} started {count} processes, which meet at {address}; --alone would not wait"
        ));
        let cluster = Cluster::gather(&launch, &rendezvous, &|text| warn(text))?;
        let result = lead(&cluster);
        let reason = result.as_ref().err().map(|error| format!("{error:#}"));
        cluster.dismiss(Dismissal { status: result.as_ref().map_or(1, |exit| exit.code()), reason });
        result
    }

    /// Whether this process is the first or the only one.
    pub fn leads(&self) -> anyhow::Result<bool> {
        Ok(self.launch().map_err(|error| anyhow!(error))?.is_none_or(|(launch, _)| launch.index == 0))
    }

    fn launch(&self) -> Result<Option<(Launch, Rendezvous)>, String> {
        if self.alone {
            return Ok(None);
        }
        let Some(launch) = Launch::detect(|name| env::var(name).ok(), self.rendezvous.is_some())? else {
            return Ok(None);
        };
        let address = self.rendezvous.clone().map_or_else(|| launch.address(), Ok)?;
        // One that was read from a file may end in a newline on some nodes only.
        let token = env::var_os("COMMTRACE_TOKEN").map(|token| token.to_string_lossy().trim().to_owned());
        let token = token.filter(|token| !token.is_empty());
        Ok(Some((launch, Rendezvous { address, listen: self.listen, token, timeout: self.node_timeout })))
    }
}
