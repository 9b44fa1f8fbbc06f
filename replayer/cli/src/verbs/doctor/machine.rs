//! The driver, the GPUs and NCCL, as a replay finds them.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use commtrace_engine::{Gpus, NoGpu};
use commtrace_nccl_sys::{LoadError, locate};
use commtrace_schemas::NCCL_PLUGIN_FILE;
use serde::{Deserialize, Serialize};

use super::check::Check;
use super::probe::{Answer, Probe};
use crate::output;
use crate::verbs::record::nccl_direct::plugin;

const ON_THE_CPU: &str = "replays run on the CPU, whose times are not a cluster's";
/// The first NCCL whose profiler interface tells of each call.
const DIRECT_FROM: [u32; 2] = [2, 28];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Subject {
    Gpus,
    Nccl,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Found {
    no_gpu: Option<NoGpu>,
    /// The newest CUDA that the driver supports.
    cuda: Option<String>,
    /// Their models.
    pub gpus: Vec<String>,
    pub nccl_version: Option<String>,
    nccl_path: String,
    no_nccl: Option<String>,
}

/// The probes of the GPUs and of NCCL.
pub fn start(nccl: Option<&Path>) -> (Probe<Found>, Probe<Found>) {
    let probe = |subject| {
        Probe::start(env::current_exe().map(|this| {
            let mut command = Command::new(this);
            command.args(["doctor", "--probe", subject]).envs(nccl.map(|path| ("COMMTRACE_NCCL", path)));
            command
        }))
    };
    (probe("gpus"), probe("nccl"))
}

/// The child's part.
pub fn look_at(subject: Subject, nccl: Option<&Path>) -> anyhow::Result<()> {
    let mut found = Found::default();
    match subject {
        Subject::Gpus => look_at_gpus(&mut found),
        Subject::Nccl => match locate(nccl) {
            Ok(nccl) => {
                found.nccl_version = Some(nccl.version());
                found.nccl_path = nccl.path().unwrap_or_default().display().to_string();
            }
            Err(LoadError::NotFound { searched }) => found.no_nccl = Some(format!("no libnccl.so.2 in {searched}")),
            Err(LoadError::Unusable { path, cause }) => {
                found.no_nccl = Some(format!("{} cannot be loaded: {cause}", path.display()));
            }
        },
    }
    output::print(&format!("\n{}\n", serde_json::to_string(&found)?))
}

fn look_at_gpus(found: &mut Found) {
    match Gpus::find() {
        Ok(gpus) => found.gpus = gpus.models(),
        Err(why) => found.no_gpu = Some(why),
    }
    if matches!(found.no_gpu, None | Some(NoGpu::NoDevice)) {
        found.cuda = Gpus::newest_cuda();
    }
}

pub fn driver(answer: &Answer<Found>) -> Check {
    let missing = |found: &dyn ToString, fix| Check::missing("driver", found.to_string(), ON_THE_CPU, fix);
    let mend = "see whether nvidia-smi works, and update or reload the driver";
    match (&answer.said.no_gpu, &answer.said.cuda) {
        (_, Some(cuda)) => match kernel_module_version() {
            Some(version) => Check::ok("driver", format_args!("{version}, for CUDA up to {cuda}")).version(&version),
            None => Check::ok("driver", format_args!("for CUDA up to {cuda}")),
        },
        (Some(why @ NoGpu::NoDriver), _) => {
            missing(why, "install NVIDIA's driver, or give a container its GPUs; for other vendors, --backend torch")
        }
        (Some(why), _) => missing(why, mend),
        (None, None) => missing(&format!("it {}", answer.silence()), mend),
    }
}

fn kernel_module_version() -> Option<String> {
    let text = fs::read_to_string("/proc/driver/nvidia/version").ok()?;
    let is_version = |word: &&str| word.contains('.') && word.bytes().all(|c| c.is_ascii_digit() || c == b'.');
    text.lines().next()?.split_whitespace().find(is_version).map(str::to_owned)
}

pub fn gpus(answer: &Answer<Found>) -> Check {
    let mut models = BTreeMap::<_, usize>::new();
    answer.said.gpus.iter().for_each(|model| *models.entry(model).or_default() += 1);
    if !models.is_empty() {
        return Check::ok("gpus", Vec::from_iter(models.iter().map(|(model, n)| format!("{n} x {model}"))).join(", "));
    } else if answer.said.cuda.is_none() {
        return Check::unchecked("gpus", "a driver");
    }
    let chosen = env::var("CUDA_VISIBLE_DEVICES").map(|it| format!(", with CUDA_VISIBLE_DEVICES={it:?}"));
    let found = format!("none that this process may use{}", chosen.unwrap_or_default());
    Check::missing("gpus", found, ON_THE_CPU, "check nvidia-smi and CUDA_VISIBLE_DEVICES, or ask the scheduler for one")
}

pub fn nccl(answer: &Answer<Found>) -> Check {
    let Found { nccl_version, nccl_path, no_nccl, .. } = &answer.said;
    match nccl_version {
        Some(version) => Check::installed("nccl", version, nccl_path),
        None => Check::missing(
            "nccl",
            no_nccl.clone().unwrap_or_else(|| format!("it {}", answer.silence())),
            "a replay on GPUs does not start",
            "pip install nvidia-nccl-cu13 (cu12 for a CUDA 12 driver), or name a file with --nccl",
        ),
    }
}

/// `version` is that of the job's NCCL, and `packaged` the plugin in the job's commtrace package.
pub fn nccl_direct(version: Option<&String>, packaged: Option<String>) -> Check {
    let cost = "--nccl-direct records nothing, so calls that bypass torch.distributed are not in the trace";
    let missing = |found: String, fix: &str| Check::missing("nccl_direct", found, cost, fix);
    let Some(version) = version else { return Check::unchecked("nccl_direct", "NCCL") };
    let release = Vec::from_iter(version.split('.').map(|number| number.parse::<u32>().unwrap_or(0)));
    let check = if release[..] < DIRECT_FROM[..] {
        missing(format!("the job's NCCL is {version}"), "give the job NCCL 2.28 or later, as torch 2.11 has")
    } else if let Some(file) = packaged.or_else(|| Some(plugin()?.display().to_string())) {
        Check::ok("nccl_direct", format_args!("the job's NCCL {version} can load {file}")).path(&file)
    } else {
        missing(format!("no {NCCL_PLUGIN_FILE} beside this executable or in a package"), "install commtrace's wheel")
    };
    check.version(version)
}
