//! Whose code a frame is: the runtime's, a library's or the job's. Only its path and its function's name say so.

use crate::Frame;

/// Libraries that are often checked out or installed editable, by their package's place in the repository.
const FRAMEWORKS: &[&str] = &[
    "colossalai",
    "deepspeed",
    "fairscale",
    "megatron",
    "nemo",
    "sglang",
    "src/accelerate",
    "src/lightning",
    "src/pytorch_lightning",
    "src/transformers",
    "torchrec",
    "torchtitan",
    "transformer_engine",
    "trl",
    "verl",
    "vllm",
];
/// Libraries that start a job and stay at the bottom of its stacks.
const LAUNCHERS: &str = "IPython _pytest absl click coverage debugpy fire hydra ipykernel ipykernel_launcher mpi4py \
    pluggy pytest ray submitit tornado traitlets typer uvloop";
/// Where torch's folder is not known, these and a leading underscore tell a checkout from a job's folder of that name.
const IN_TORCH: &str = "amp/ autograd/ cuda/ distributed/ futures/ fx/ multiprocessing/ nn/ optim/ profiler/ utils/ library.py overrides.py";
/// Functions that only pass a call on.
const WRAPPERS: &str = "wrapper wrapped wrapped_fn wrapped_func log_wrapper inner decorate_fwd decorate_bwd __call__ \
    <lambda> <listcomp> <dictcomp> <genexpr>";
/// Functions whose names say nothing of what an op is for.
const COMMONPLACE: &str = "forward backward __init__ <module>";

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

/// A package that a frame is in, other than the runtime's.
#[derive(Clone, Copy)]
pub struct Library<'a> {
    pub name: &'a str,
    /// Its path, which tells a framework from a job's folder of the same name.
    pub root: &'a str,
    /// The file's path within it.
    inner: &'a str,
}

impl<'a> Library<'a> {
    fn at(file: &'a str, start: usize) -> Self {
        let (name, inner) = file[start..].split_once('/').unwrap_or((&file[start..], ""));
        Self { name: name.trim_end_matches(".py"), root: &file[..start + name.len()], inner }
    }

    /// In `site-packages` or `dist-packages`.
    fn installed(file: &'a str) -> Option<Self> {
        file.rfind("-packages/").map(|at| Self::at(file, at + "-packages/".len()))
    }

    /// The innermost folder of a path for which `is_package` holds, given the path from there on.
    fn find(file: &'a str, is_package: impl Fn(&str) -> Option<usize>) -> Option<Self> {
        let mut starts = file.rmatch_indices('/').map(|(at, _)| at + 1).chain([0]);
        starts.find_map(|start| Some(Self::at(file, start + is_package(&file[start..])?)))
    }

    /// Whether the name is one that the rule for call sites goes by.
    pub fn is_well_known(self) -> bool {
        self.is_launcher() || FRAMEWORKS.iter().any(|it| it.trim_start_matches("src/") == self.name)
    }

    pub(super) fn is_launcher(self) -> bool {
        lists(LAUNCHERS, self.name)
    }

    /// Whether the file is of the library's own layer over collectives, which all its ops pass through.
    pub fn is_plumbing(self) -> bool {
        self.inner.split('/').any(|part| match part {
            "comm" | "comm.py" | "distributed.py" | "mappings.py" | "operations.py" => true,
            // Megatron keeps its gradient buffers there.
            "distributed" => self.name != "megatron",
            // SGLang's collectives pass through it in the middle of that layer.
            "custom_op.py" => self.name == "sglang",
            _ => false,
        })
    }
}

impl Frame {
    /// A frame of a Python program's stack, which is `internal` if it is the runtime's. `torch` is the folder from which
    /// the program runs torch, up to its last slash, if that is known.
    pub fn of_python(file: String, line: Option<u32>, function: String, torch: Option<&str>) -> Self {
        let internal = is_runtime(&file, torch) || (file == "<string>" && function == "__init__");
        Self { file: file.into(), line, function: function.into(), internal }
    }

    /// The frames of the job and its libraries, or all of them if a stack has none.
    pub fn outside_runtime(frames: &[Self]) -> impl Iterator<Item = &Self> {
        let has_any = frames.iter().any(|frame| !frame.internal);
        frames.iter().filter(move |frame| !(has_any && frame.internal))
    }

    pub fn library(&self) -> Option<Library<'_>> {
        let framework = |path: &str| {
            let is_here = |folder: &&str| path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'));
            FRAMEWORKS.iter().copied().find(is_here).map(|folder| folder.find('/').map_or(0, |at| at + 1))
        };
        Library::installed(&self.file).or_else(|| Library::find(&self.file, framework))
    }

    /// Whether it could be a console script, or the one line with which `multiprocessing` starts a process.
    pub fn is_entry_point(&self) -> bool {
        let is_script = self.file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['/', '.']));
        self.function == "<module>" && (is_script || (self.file == "<string>" && self.line == Some(1)))
    }

    /// Whether its function has a name that any program may have, and that says nothing of an op.
    pub fn has_common_name(&self) -> bool {
        lists(WRAPPERS, &self.function) || lists(COMMONPLACE, &self.function)
    }

    pub(super) fn is_plumbing(&self) -> bool {
        lists(WRAPPERS, &self.function) || self.library().is_some_and(Library::is_plumbing)
    }
}

/// Whether a file is torch's, commtrace's, Python's own, generated by one of them, or native code under them.
fn is_runtime(file: &str, torch: Option<&str>) -> bool {
    if let Some(library) = Library::installed(file) {
        // The last one's `deprecated` stands between the job and some collectives.
        return matches!(library.name, "torch" | "commtrace" | "typing_extensions");
    }
    let name = file.rsplit('/').next().unwrap_or(file);
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    let is_native = matches!(file, "" | "??") || lists("c cc cpp cu h hpp so S", extension);
    // Inductor names a module by a hash, in a folder that the user may choose.
    let is_hash = stem.len() == 52 && stem.starts_with('c') && stem.bytes().all(|it| it.is_ascii_alphanumeric());
    let is_generated = is_hash || file.contains("/torchinductor_") || file.starts_with("<eval_with_key>");
    let checked_out = |path: &str| {
        let in_torch = |rest: &str| rest.starts_with('_') || IN_TORCH.split(' ').any(|it| rest.starts_with(it));
        let seems_torch = torch.is_none() && path.strip_prefix("torch/").is_some_and(in_torch);
        (path.starts_with("commtrace/_") || seems_torch).then_some(0)
    };
    let is_standard = file.starts_with("<frozen ") || file.contains("/lib/python3") || file.contains("/lib64/python3");
    let is_torch = torch.is_some_and(|folder| file.starts_with(folder));
    is_native || is_generated || is_torch || is_standard || Library::find(file, checked_out).is_some()
}

#[cfg(test)]
mod tests {
    use super::is_runtime;

    #[test]
    fn a_checkout_of_torch_is_told_by_its_layout_where_its_folder_is_not_known() {
        assert!(is_runtime("/src/pytorch/torch/nn/parallel/distributed.py", None));
        assert!(!is_runtime("/home/a/torch/train.py", None));
    }
}
