//! The hosts that a launcher's processes are on, and the ranks that each gets.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_analysis::count;
use commtrace_analysis::replay::find_slow::Absence;
use commtrace_model::Transfer;
use commtrace_schemas::Rank;
use indexmap::IndexMap;

use super::{Request, Traffic};
use crate::cluster::Cluster;
use crate::protocol::TorchOrder;
use crate::replay::{BackendChoice, Log};
use crate::workers::{Assignment, Attempt, WorkerLayout};
use crate::{Error, Gpus, NcclBackend, NoGpu, Sharing};

/// The most ranks that a host gets for a trace that does not say how many it had.
const USUAL_RANKS: usize = 8;

pub(super) struct Allocation<'a> {
    cluster: &'a Cluster,
    request: &'a Request,
    /// In the order of their first nodes.
    pub names: Vec<String>,
    hosts: Vec<Host>,
    pub ranks_per_host: usize,
    pub shares_gpus: bool,
    is_torch: bool,
}

struct Host {
    nodes: Vec<usize>,
    /// Each of its GPUs once, though several nodes see it.
    seats: Vec<Seat>,
    /// Why one of its nodes has no GPU.
    lack: Option<NoGpu>,
}

struct Seat {
    node: usize,
    gpu: usize,
    uuid: String,
}

impl Host {
    /// The nodes take turns to choose.
    fn new(nodes: Vec<usize>, gpus: &[Result<Gpus, NoGpu>]) -> Self {
        let seen_by = |&node: &usize| {
            let uuids = gpus[node].iter().flat_map(Gpus::uuids);
            uuids.enumerate().map(move |(gpu, uuid)| Seat { node, gpu, uuid: uuid.to_owned() })
        };
        let (mut choices, mut seats) = (Vec::from_iter(nodes.iter().map(seen_by)), Vec::<Seat>::new());
        while !choices.is_empty() {
            choices.retain_mut(|choice| {
                let seat = choice.find(|seat| seats.iter().all(|taken| taken.uuid != seat.uuid));
                seat.map(|seat| seats.push(seat)).is_some()
            });
        }
        drop(choices);
        let lack = nodes.iter().find_map(|&node| gpus[node].as_ref().err().cloned());
        Self { nodes, seats, lack }
    }
}

impl<'a> Allocation<'a> {
    pub fn new(cluster: &'a Cluster, request: &'a Request, job: &Traffic<'_>, log: &dyn Log) -> Result<Self, Error> {
        let (hardware, gpus, mut nodes) = (&request.hardware, cluster.gpus(), IndexMap::<_, Vec<_>>::new());
        (0..cluster.nodes()).for_each(|node| nodes.entry(cluster.host(node)).or_default().push(node));
        let (names, hosts): (Vec<_>, Vec<_>) = nodes.into_iter().map(|(name, it)| (name, Host::new(it, &gpus))).unzip();
        if let [only] = &names[..] {
            return Err(Error::Refused(format!(
                "--find-slow compares hosts, and all processes are on {only}; start it on three or more with srun, \
                 torchrun or mpirun"
            )));
        }
        let with_gpus = || hosts.iter().zip(&names).filter(|(host, _)| host.lack.is_none());
        let lack = hosts[0].lack.as_ref().filter(|_| with_gpus().next().is_none());
        let is_torch = match (hardware.backend, lack) {
            (BackendChoice::Cpu | BackendChoice::Sim, _) => {
                return Err(Error::Refused("--find-slow needs a network; pass --backend nccl or torch".to_owned()));
            }
            (BackendChoice::Torch, _) => true,
            (BackendChoice::Auto, _) if hardware.torch_backend.is_some() || hardware.device.is_some() => true,
            (BackendChoice::Auto, Some(why @ (NoGpu::NoDriver | NoGpu::NoDevice))) => {
                log.note(&format!("{why}, so the trials run on torch"));
                true
            }
            (_, Some(why)) => {
                return Err(Error::Refused(format!(
                    "the nccl backend needs GPUs, no host has any, and {} {why}; check nvidia-smi, or use --backend torch",
                    names[0]
                )));
            }
            (_, None) => false,
        };
        let is_on_cpu = hardware.torch_backend.as_deref() == Some("gloo") || hardware.device.as_deref() == Some("cpu");
        let using_gpus = || with_gpus().filter(|_| !(is_torch && is_on_cpu));
        let most = using_gpus().map(|(host, _)| host.seats.len()).max();
        let fewest = using_gpus().map(|(host, name)| (host.seats.len(), name)).min();
        if let Some(((fewest, name), most)) = fewest.zip(most).filter(|&((fewest, _), most)| fewest < most) {
            log.warn(&format!("{name} has {}, and another host has {most}", count(fewest, "GPU")));
        }
        let ranks_per_host = match request.ranks.map(|ranks| ranks as usize) {
            Some(ranks) if ranks.is_multiple_of(hosts.len()) => ranks / hosts.len(),
            Some(ranks) => {
                let hosts = hosts.len();
                return Err(Error::Refused(format!(
                    "hosts that are compared need as many ranks each, so --ranks {ranks} must be a multiple of {hosts}"
                )));
            }
            None => {
                let launched = hosts.iter().map(|host| host.nodes.len()).min().unwrap_or(1);
                let spread = job.job.ranks.len().div_ceil(hosts.len()).min(USUAL_RANKS);
                job.ranks_per_host().unwrap_or(spread).max(launched).min(fewest.map_or(usize::MAX, |it| it.0))
            }
        };
        let taken = using_gpus().flat_map(|(host, _)| host.seats.iter().take(ranks_per_host));
        let shares_gpus =
            BTreeSet::from_iter(taken.map(|seat| &seat.uuid)).len() < using_gpus().count() * ranks_per_host;
        Ok(Self { cluster, request, names, hosts, ranks_per_host, shares_gpus, is_torch })
    }

    pub fn backend(&self) -> &'static str {
        if self.is_torch { "torch" } else { "nccl" }
    }

    pub fn refuses(&self) -> fn(&Transfer) -> Option<String> {
        if self.is_torch {
            return crate::data::refuses;
        }
        let (cluster, tools) = (self.cluster, self.request.hardware.tools.clone());
        let gpus = cluster.gpus().into_iter().flatten().collect();
        NcclBackend { cluster, gpus, tools, tuned: false, sharing: Sharing::Processes }.refuses()
    }

    /// The host that must have rank 0 of every launch, since torch's store is there.
    pub fn keeper_of_store(&self) -> Option<usize> {
        self.is_torch.then_some(0)
    }

    pub fn without_gpus(&self) -> Vec<Absence> {
        let lacks = self.hosts.iter().enumerate().filter_map(|(host, it)| Some((host, it.lack.as_ref()?)));
        let lacks = lacks.filter(|_| !self.is_torch);
        lacks.map(|(host, why)| Absence { host, reason: format!("it {why}"), is_final: true }).collect()
    }

    /// A process for each rank of these hosts, which take the ranks in order.
    pub fn layout(&self, hosts: &[usize]) -> WorkerLayout<'_> {
        let places = hosts.iter().flat_map(|&host| (0..self.ranks_per_host).map(move |at| (&self.hosts[host], at)));
        let assignments = (0..).zip(places).map(|(rank, (host, at))| {
            let (node, gpu) = match self.is_torch {
                true => (host.nodes[at % host.nodes.len()], at),
                false => (host.seats[at % host.seats.len()].node, host.seats[at % host.seats.len()].gpu),
            };
            Assignment { node, gpu, ranks: vec![Rank(rank)], is_time_sliced: self.shares_gpus }
        });
        let (cluster, hardware) = (self.cluster, &self.request.hardware);
        let torch = self.is_torch.then(|| {
            let (library, device, (listen, host)) =
                (hardware.torch_backend.clone(), hardware.device.clone(), cluster.address());
            TorchOrder { library, device, listen, host, custom_ops: BTreeSet::new() }
        });
        let is_shared = self.shares_gpus && !self.is_torch;
        WorkerLayout { cluster, tools: &hardware.tools, assignments: assignments.collect(), is_shared, torch }
    }

    /// The hosts that a launch on `hosts` has lost or could not start on. If that is all of them, it is an error.
    pub fn absences(&self, hosts: &[usize], attempt: &Attempt) -> Result<Vec<Absence>, Error> {
        let mut absences = BTreeMap::new();
        for (host, Host { nodes, .. }) in self.hosts.iter().enumerate() {
            let among = |reasons: &BTreeMap<usize, String>| nodes.iter().find_map(|node| reasons.get(node).cloned());
            let lost = among(&attempt.lost).map(|reason| Absence { host, reason, is_final: true });
            let unready = || among(&attempt.unready).map(|reason| Absence { host, reason, is_final: false });
            absences.extend(lost.or_else(unready).map(|absence| (host, absence)));
        }
        if hosts.iter().all(|host| absences.get(host).is_some_and(|absence| !absence.is_final)) {
            let Absence { host, reason, .. } = &absences[&hosts[0]];
            return Err(Error::Start(format!("no host can start its ranks; on {}: {reason}", self.names[*host])));
        }
        Ok(absences.into_values().collect())
    }
}
