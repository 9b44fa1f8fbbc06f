//! The options of `replay` that say what it runs on.

use std::path::PathBuf;

use commtrace_engine::Tools;
use commtrace_engine::replay::{BackendChoice, Hardware, SharingChoice};

const TORCH: &str = "Through torch.distributed";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// What runs the ops
    #[arg(long, value_enum, default_value = "auto")]
    backend: BackendChoice,
    /// The libnccl.so.2 to load, or its folder [default: pip's, and else the system's]
    #[arg(long, value_name = "PATH", env = "COMMTRACE_NCCL")]
    nccl: Option<PathBuf>,
    /// Leave out the job's NCCL tuning variables and its groups' NCCL options, which apply by default
    #[arg(long)]
    default_settings: bool,
    /// How ranks run where there are fewer GPUs than ranks
    #[arg(long, value_enum, value_name = "HOW", default_value = "auto")]
    share_gpu: SharingChoice,
    /// The library under --backend torch: gloo, nccl (RCCL on ROCm), hccl, xccl, or another that torch knows [default:
    /// the device's]
    #[arg(long, value_name = "NAME", env = "COMMTRACE_TORCH_BACKEND", value_parser = library, help_heading = TORCH)]
    torch_backend: Option<String>,
    /// The type of device: cpu, cuda (also on ROCm), npu, xpu, or another that torch knows [default: the library's, or
    /// else torch's accelerator if there is one]
    #[arg(long, value_name = "TYPE", value_parser = device_type, help_heading = TORCH)]
    device: Option<String>,
    /// The Python that has torch, or its environment's folder [default: the first with torch, beside this executable
    /// or on the PATH]
    #[arg(long, value_name = "PATH", env = "COMMTRACE_PYTHON", help_heading = TORCH)]
    python: Option<PathBuf>,
    /// Run the trace's custom ops of this name with a function of yours, which is called as function(group, output,
    /// input, out_splits, in_splits). MODULE is importable, or a .py file. May be given several times
    #[arg(long, value_name = "NAME=MODULE:FUNCTION", value_parser = custom_op, help_heading = TORCH)]
    custom_op: Vec<(String, String)>,
}

impl Args {
    pub fn request(&self) -> Hardware {
        let custom_ops = self.custom_op.iter().cloned().collect();
        let tools = Tools { nccl: self.nccl.clone(), python: self.python.clone(), custom_ops };
        let (torch_backend, device) = (self.torch_backend.clone(), self.device.clone());
        let &Self { backend, default_settings, share_gpu, .. } = self;
        Hardware { backend, default_settings, share_gpu, torch_backend, device, tools, ..Hardware::default() }
    }
}

fn word(text: &str) -> Option<String> {
    let word = text.trim().to_ascii_lowercase();
    let is_plain = !word.is_empty() && word.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c));
    is_plain.then_some(word)
}

fn library(text: &str) -> Result<String, &'static str> {
    let name = word(text).ok_or("needed one library's name, such as gloo, nccl, hccl or xccl")?;
    Ok(if name == "rccl" { "nccl".to_owned() } else { name })
}

fn device_type(text: &str) -> Result<String, &'static str> {
    let name = word(text).ok_or(
        "needed a type of device with no index, such as cpu, cuda, npu or xpu; the ranks spread over the devices \
         that they see, which CUDA_VISIBLE_DEVICES and its like choose",
    )?;
    Ok(if matches!(name.as_str(), "rocm" | "hip") { "cuda".to_owned() } else { name })
}

/// Gives the name, and `MODULE:FUNCTION`.
fn custom_op(text: &str) -> Result<(String, String), &'static str> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| !first.is_numeric()) && word.chars().all(|it| it.is_alphanumeric() || it == '_')
    };
    let is_dotted = |text: &str| text.split('.').all(is_word);
    let read = || {
        let (name, target) = text.split_once('=')?;
        let (module, function) = target.rsplit_once(':')?;
        let [name, module, function] = [name, module, function].map(str::trim);
        let is_whole = !name.is_empty() && (module.ends_with(".py") || is_dotted(module)) && is_dotted(function);
        is_whole.then(|| (name.to_owned(), format!("{module}:{function}")))
    };
    read()
        .ok_or("needed NAME=MODULE:FUNCTION, such as dispatch=my_moe.kernels:dispatch or dispatch=kernels.py:dispatch")
}
