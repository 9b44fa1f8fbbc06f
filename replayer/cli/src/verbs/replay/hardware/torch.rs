//! The options of `--backend torch`.

use std::path::PathBuf;

use super::custom_ops;

const HEADING: &str = "Through torch.distributed";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The library under --backend torch: gloo, nccl (RCCL on ROCm), hccl, xccl, or another that torch knows [default:
    /// the device's]
    #[arg(long, value_name = "NAME", env = "COMMTRACE_TORCH_BACKEND", value_parser = library, help_heading = HEADING)]
    pub torch_backend: Option<String>,
    /// The type of device: cpu, cuda (also on ROCm), npu, xpu, or another that torch knows [default: the library's, or
    /// else torch's accelerator if there is one]
    #[arg(long, value_name = "TYPE", value_parser = device_type, help_heading = HEADING)]
    pub device: Option<String>,
    /// The Python that has torch, or its environment's folder [default: the first with torch, beside this executable
    /// or on the PATH]
    #[arg(long, value_name = "PATH", env = "COMMTRACE_PYTHON", help_heading = HEADING)]
    pub python: Option<PathBuf>,
    /// Run the trace's custom ops of this name with a function of yours, which is called as function(group, output,
    /// input, out_splits, in_splits). MODULE is importable, or a .py file. May be given several times
    #[arg(long, value_name = "NAME=MODULE:FUNCTION", value_parser = custom_ops::parse, help_heading = HEADING)]
    pub custom_op: Vec<(String, String)>,
}

impl Args {
    /// Whether any of them has a meaning only on this backend.
    pub fn ask_for_torch(&self) -> bool {
        self.torch_backend.is_some() || self.device.is_some() || !self.custom_op.is_empty()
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
