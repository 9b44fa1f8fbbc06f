//! Finds a Python that has torch, and starts workers in it.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;

const NAMES: [&str; 2] = ["python3", "python"];
/// Begins each program. The current folder may hold anyone's files, so nothing is imported from it.
const PRELUDE: &str = "import sys; sys.path[:] = filter(None, sys.path)";
/// Prints a [`Found`], without the seconds that importing torch takes.
const PROBE: &str = "import importlib.util, json
torch, ours = (getattr(importlib.util.find_spec(name), 'origin', None) for name in ('torch', 'commtrace'))
print(); print(json.dumps({'is_new': sys.version_info >= (3, 10), 'torch': torch, 'commtrace': ours}))";
/// Its arguments are commtrace's `__init__.py`, this release's version, the functions of `--custom-op` as JSON, and the
/// folder for the shards. The package is built for every Python from 3.10, so one that has only torch can borrow it
/// from another.
const WORKER: &str = "import importlib.util
spec = importlib.util.spec_from_file_location('commtrace', sys.argv[1])
package = sys.modules['commtrace'] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
if package.__version__ != sys.argv[2]:
    sys.exit('error: %s is commtrace %s, and replay is %s' % (sys.argv[1], package.__version__, sys.argv[2]))
from commtrace._replay import main
main(*sys.argv[3:])";

/// Unless the user has set them. The replayer's watchdog ends a run, and torch's own only report.
const DEFAULTS: [(&str, &str); 4] = [
    ("OMP_NUM_THREADS", "1"),
    ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"),
    ("TORCH_NCCL_DUMP_ON_TIMEOUT", "0"),
    ("TORCH_NCCL_ENABLE_MONITORING", "0"),
];

pub(crate) struct Python {
    executable: PathBuf,
    package: PathBuf,
}

#[derive(Deserialize)]
struct Found {
    is_new: bool,
    torch: Option<PathBuf>,
    commtrace: Option<PathBuf>,
}

impl Python {
    /// The first of [`pythons`] that has torch.
    pub fn find(chosen: Option<&Path>) -> Result<Self, String> {
        let own_package = beside().and_then(|python| probe(&python).ok()?.commtrace);
        let mut lacks = Vec::new();
        for executable in pythons(chosen) {
            let lack = match probe(&executable) {
                Err(error) => error,
                Ok(Found { torch: None, .. }) => "has no torch".to_owned(),
                Ok(Found { is_new: false, .. }) => "is older than Python 3.10".to_owned(),
                Ok(found) => match own_package.clone().or(found.commtrace) {
                    Some(package) => return Ok(Self { executable, package }),
                    None => "has no commtrace".to_owned(),
                },
            };
            let lack = format!("{} {lack}", executable.display());
            if !lacks.contains(&lack) {
                lacks.push(lack);
            }
        }
        let found = if lacks.is_empty() { "there is none on the PATH".to_owned() } else { lacks.join(", ") };
        Err(format!(
            "the torch backend needs a Python with torch, and {found}; install torch, name a Python with --python, or \
             use --backend cpu or nccl, which need neither"
        ))
    }

    /// The command of a worker, but for its last argument. `is_local` says that all ranks are on this machine.
    pub fn worker(&self, custom_ops: &BTreeMap<String, String>, is_local: bool) -> Command {
        let mut command = program(&self.executable, WORKER);
        command.arg(&self.package).arg(env!("CARGO_PKG_VERSION")).arg(serde_json::json!(custom_ops).to_string());
        let defaults = DEFAULTS.into_iter().chain(is_local.then_some(("GLOO_SOCKET_IFNAME", "lo")));
        command.envs(defaults.filter(|(name, _)| env::var_os(name).is_none()));
        command
    }
}

/// The chosen Python, or else those to try in turn: the one beside this executable, and those on the `PATH`.
pub fn pythons(chosen: Option<&Path>) -> Vec<PathBuf> {
    if let Some(path) = chosen {
        return vec![python_in(&path.join("bin")).or_else(|| python_in(path)).unwrap_or(path.to_owned())];
    }
    let listed = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&listed).filter(|folder| folder.is_absolute()).filter_map(|it| python_in(&it));
    beside().into_iter().chain(on_path).collect()
}

fn beside() -> Option<PathBuf> {
    python_in(env::current_exe().ok()?.parent()?)
}

fn python_in(folder: &Path) -> Option<PathBuf> {
    NAMES.iter().map(|name| folder.join(name)).find(|path| path.is_file())
}

fn program(python: &Path, code: &str) -> Command {
    let mut command = Command::new(python);
    // A replay writes its own trace, and is no job to be recorded.
    command.arg("-c").arg(format!("{PRELUDE}\n{code}")).env_remove("COMMTRACE_DIR");
    command
}

fn probe(python: &Path) -> Result<Found, String> {
    let output = program(python, PROBE).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("cannot be run ({error})"))?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let found = printed.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    found.ok_or_else(|| match String::from_utf8_lossy(&output.stderr).lines().next_back() {
        Some(said) => format!("does not work ({said})"),
        None => "is not Python".to_owned(),
    })
}
