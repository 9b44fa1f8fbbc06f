//! What a launcher tells each process that it starts.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use commtrace_schemas::MAX_RANKS;

/// One process's place among those that a launcher has started.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub launcher: &'static str,
    pub index: usize,
    pub count: usize,
    /// How many are on this host, if the launcher says.
    pub(super) local: Option<usize>,
    /// What all of them have, and another job's do not.
    pub(super) job: String,
    /// Where they run, if the launcher says.
    pub(super) hosts: BTreeSet<String>,
    /// `MASTER_ADDR` and `MASTER_PORT`.
    master: (Option<String>, Option<String>),
}

/// The names of a launcher's variables.
struct Launcher {
    name: &'static str,
    /// Shows that this very process was launched. A batch script or a pod's shell has the others too.
    sign: Option<&'static str>,
    index: &'static str,
    count: &'static [&'static str],
    local: &'static str,
    job: &'static [&'static str],
}

/// One that can run under another comes before it.
const LAUNCHERS: [Launcher; 6] = [
    Launcher {
        name: "torchrun",
        sign: Some("TORCHELASTIC_RUN_ID"),
        index: "RANK",
        count: &["WORLD_SIZE"],
        local: "LOCAL_WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        name: "mpirun",
        sign: Some("OMPI_COMM_WORLD_RANK"),
        index: "OMPI_COMM_WORLD_RANK",
        count: &["OMPI_COMM_WORLD_SIZE"],
        local: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Launcher {
        name: "mpirun",
        sign: Some("MPI_LOCALRANKID"),
        index: "PMI_RANK",
        count: &["PMI_SIZE"],
        local: "MPI_LOCALNRANKS",
        job: &["SLURM_JOB_ID"],
    },
    Launcher {
        name: "srun",
        sign: Some("SLURM_STEP_NUM_TASKS"),
        index: "SLURM_PROCID",
        count: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    // Its WORLD_SIZE counts the processes that a torchrun in each pod would start, while its RANK counts the pods.
    Launcher {
        name: "Kubeflow",
        sign: None,
        index: "PET_NODE_RANK",
        count: &["PET_NNODES"],
        local: "",
        job: &["PET_MASTER_ADDR"],
    },
    Launcher {
        name: "the launcher",
        sign: None,
        index: "RANK",
        count: &["WORLD_SIZE"],
        local: "LOCAL_WORLD_SIZE",
        job: &[],
    },
];

impl Launch {
    /// `None` if this process is on its own. With `is_meant`, the user has said that it is not, so a launcher needs no sign.
    pub fn detect(variable: impl Fn(&str) -> Option<String>, is_meant: bool) -> Result<Option<Self>, String> {
        Self::detect_under(variable, is_meant, ancestors())
    }

    /// `ancestors` are the environments of the processes above this one, the nearest first.
    fn detect_under(
        variable: impl Fn(&str) -> Option<String>,
        is_meant: bool,
        ancestors: impl Iterator<Item = Environment>,
    ) -> Result<Option<Self>, String> {
        let variable =
            |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let present = || LAUNCHERS.iter().filter(|launcher| variable(launcher.index).is_some());
        let signed = present().find(|launcher| launcher.sign.and_then(variable).is_some());
        let rank = variable("RANK");
        // Whoever sets RANK inside a launcher's task means it. One from outside is the same in all tasks, and stale.
        let is_set_in_task = |launcher: &Launcher| {
            let mut in_task = ancestors.take_while(|it| launcher.sign.is_some_and(|sign| it.contains_key(sign)));
            launcher.count.iter().find_map(|name| variable(name)).is_some_and(|count| count == "1")
                || in_task.any(|it| it.get("RANK").map(|rank| rank.trim()) != rank.as_deref())
        };
        let is_whole_pod = |launcher: &&Launcher| {
            launcher.name == "Kubeflow"
                && variable("LOCAL_RANK").is_none()
                && (rank.is_none() || rank == variable(launcher.index))
                && variable(launcher.count[0]).is_some_and(|count| !count.contains(':'))
        };
        let by_hand = match signed {
            _ if !is_meant => None,
            Some(signed) => present().next_back().filter(|it| it.index == "RANK" && is_set_in_task(signed)),
            None => present().find(is_whole_pod).or_else(|| present().next_back()),
        };
        let launcher = match (signed, by_hand) {
            (Some(signed), _) if signed.index == "RANK" => signed,
            (_, Some(launcher)) | (Some(launcher), _) => launcher,
            (None, None) if is_meant => {
                return Err(
                    "a rendezvous is for the processes of torchrun, srun or mpirun; under any other launcher, \
                            set RANK and WORLD_SIZE"
                        .to_owned(),
                );
            }
            (None, None) => return Ok(None),
        };
        let number = |name: &str, limit: usize| {
            let found = variable(name).unwrap_or_default();
            let number = found.parse().ok().filter(|&number| number < limit);
            number.ok_or_else(|| format!("needed a whole number below {limit} in {name}, and found \"{found}\""))
        };
        let count = launcher.count.iter().find(|name| variable(name).is_some()).unwrap_or(&launcher.count[0]);
        let count = number(count, MAX_RANKS as usize + 1)?;
        let hosts = variable("SLURM_STEP_NODELIST").filter(|_| launcher.name == "srun");
        let launch = Self {
            launcher: launcher.name,
            index: number(launcher.index, count)?,
            count,
            // Slurm writes 8(x4) for four nodes of eight.
            local: variable(launcher.local).and_then(|text| text.split('(').next()?.parse().ok()).filter(|&it| it > 0),
            job: launcher.job.iter().map(|name| variable(name).unwrap_or_default() + "/").collect(),
            hosts: hosts.and_then(|list| hostlist_parser::parse(&list).ok()).into_iter().flatten().collect(),
            master: (variable("MASTER_ADDR"), variable("MASTER_PORT")),
        };
        Ok(Some(launch).filter(|_| count > 1))
    }

    /// Where to meet, unless the user says: beside torch's own store, which holds `MASTER_PORT`.
    pub fn address(&self) -> Result<String, String> {
        let host = match &self.master.0 {
            _ if self.local == Some(self.count) => "127.0.0.1".to_owned(),
            Some(host) if host.contains(':') && !host.starts_with('[') => format!("[{host}]"),
            Some(host) => host.clone(),
            None => {
                return Err(format!(
                    "{} started {} processes, which need a place to meet; pass --rendezvous HOST:PORT, with the host of \
                     the first, or --alone",
                    self.launcher, self.count
                ));
            }
        };
        let port = match &self.master.1 {
            Some(text) => (text.parse::<u16>().ok().and_then(|port| port.checked_add(1)))
                .ok_or_else(|| format!("needed a port below 65535 in MASTER_PORT, and found \"{text}\""))?,
            // Below the ports that the system hands out, and another one for each job.
            None => 20_000 + self.job.bytes().fold(0, |sum, byte| (sum * 31 + u32::from(byte)) % 9_973) as u16,
        };
        Ok(format!("{host}:{port}"))
    }
}

type Environment = BTreeMap<String, String>;

/// As each was started with, for as far up as this process may read.
fn ancestors() -> impl Iterator<Item = Environment> {
    let parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent).map_while(|pid| {
        let bytes = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        Some(text.split('\0').filter_map(|it| it.split_once('=')).map(|(name, it)| (name.into(), it.into())).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str, is_meant: bool) -> Result<Option<Launch>, String> {
        let value =
            |name: &str| Some(variables.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('='))?.into());
        Launch::detect_under(value, is_meant, std::iter::empty())
    }

    fn place(variables: &str, is_meant: bool) -> Option<(&'static str, usize, usize)> {
        detect(variables, is_meant).unwrap().map(|launch| (launch.launcher, launch.index, launch.count))
    }

    const SRUN: &str = "SLURM_PROCID=1 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=gpu[08-09]";

    #[test]
    fn the_innermost_launcher_counts() {
        assert_eq!(place(SRUN, false), Some(("srun", 1, 2)));
        assert_eq!(place(&format!("{SRUN} PMI_RANK=1 PMI_SIZE=2"), true), Some(("srun", 1, 2)));
        assert_eq!(
            place(&format!("{SRUN} TORCHELASTIC_RUN_ID=a RANK=9 WORLD_SIZE=16"), true),
            Some(("torchrun", 9, 16))
        );
        assert_eq!(
            place(&format!("{SRUN} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4"), false),
            Some(("mpirun", 3, 4))
        );
        assert_eq!(place(&format!("{SRUN} RANK=5 WORLD_SIZE=6"), true), Some(("srun", 1, 2)));
        let one_task = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
        assert_eq!(place(&format!("{one_task} RANK=5 WORLD_SIZE=6"), true), Some(("the launcher", 5, 6)));
    }

    #[test]
    fn a_batch_script_or_a_pods_shell_is_alone_unless_told() {
        for variables in ["SLURM_PROCID=0 SLURM_NTASKS=16", "RANK=0 WORLD_SIZE=16"] {
            assert_eq!(place(variables, false), None);
            assert_eq!(place(variables, true).map(|(_, index, count)| (index, count)), Some((0, 16)));
        }
        assert!(detect("", true).unwrap_err().contains("RANK and WORLD_SIZE"));
    }

    #[test]
    fn a_place_that_cannot_be_names_its_variable() {
        assert!(detect("RANK=2 WORLD_SIZE=2", true).unwrap_err().contains("below 2 in RANK"));
        assert!(detect("RANK=0", true).unwrap_err().contains("WORLD_SIZE"));
    }

    #[test]
    fn the_address_is_beside_torchs_store_or_on_loopback() {
        let address = |more: &str| detect(&format!("{SRUN} {more}"), false).unwrap().unwrap().address();
        assert_eq!(address("MASTER_ADDR=gpu08 MASTER_PORT=29500").unwrap(), "gpu08:29501");
        assert_eq!(address("MASTER_ADDR=::1 MASTER_PORT=5").unwrap(), "[::1]:6");
        assert!(address("SLURM_STEP_TASKS_PER_NODE=2").unwrap().starts_with("127.0.0.1:2"));
        assert!(address("SLURM_STEP_TASKS_PER_NODE=1(x2)").unwrap_err().contains("--rendezvous"));
    }
}
