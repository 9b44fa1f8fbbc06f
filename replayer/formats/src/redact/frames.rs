//! Stack frames. torch's own keep their names, and the job's keep their lines.

use commtrace_schemas::{Frame, Shared};

use super::aliases::Aliases;

/// The folders and modules of the torch package that calls pass through.
const TORCH: &str = "distributed nn autograd optim cuda utils fx amp multiprocessing _dynamo _inductor _functorch \
    _library _subclasses _higher_order_ops _tensor.py _ops.py _compile.py";
/// The folders and files of frameworks by which rescaling tells what a group is for.
const FOLDERS: [&str; 7] = [
    "/ddp_comm_hooks/",
    "/distributed/fsdp/",
    "/distributed/tensor/parallel/",
    "/distributed/tensor/",
    "/distributed/pipelining/",
    "/tensor_parallel/",
    "/pipeline_parallel/",
];
const FILES: [&str; 4] = [
    "/torch/autograd/__init__.py",
    "/torch/distributed/algorithms/join.py",
    "/nn/parallel/distributed.py",
    "/param_and_grad_buffer.py",
];
/// Rescaling knows a collective of pickled objects by this, in a function's name.
const OF_OBJECTS: &str = "_object";

pub(super) fn all(aliases: &Aliases, frames: Vec<Frame>) -> Vec<Frame> {
    frames.into_iter().map(|frame| one(aliases, frame)).collect()
}

fn one(aliases: &Aliases, frame: Frame) -> Frame {
    let (folder, has_common_name) = (telling_folder(aliases, &frame), frame.has_common_name());
    let Frame { file, line, function, internal } = frame;
    if let Some(file) = within_torch(&file).filter(|_| internal) {
        return Frame { file: file.into(), line, function, internal };
    }
    let suffix = if function.contains(OF_OBJECTS) { OF_OBJECTS } else { "" };
    let function = if has_common_name { function } else { (aliases.of("function", &function) + suffix).into() };
    let file = match (folder, file.as_str()) {
        (_, "<string>") => file,
        (Some(folder), _) => format!("{folder}/{}", file_alias(aliases, file).trim_start_matches('/')).into(),
        (None, _) => file_alias(aliases, file).into(),
    };
    Frame { file, line, function, internal }
}

/// A folder that gives a frame the same part in a call site as its own did.
fn telling_folder(aliases: &Aliases, frame: &Frame) -> Option<String> {
    let Some(library) = frame.library().filter(|_| !frame.internal) else {
        return frame.is_entry_point().then(|| "/bin".to_owned());
    };
    let name = if library.is_well_known() { library.name.to_owned() } else { aliases.of("library", library.name) };
    let layer = if library.is_plumbing() { "/comm" } else { "" };
    Some(format!("/{}-packages/{name}{layer}", aliases.of("folder", library.root)))
}

/// Such as `/torch/distributed/utils.py`. Only an installed package counts, since a job can have a folder of that name.
fn within_torch(file: &str) -> Option<String> {
    let inner = file.rsplit_once("-packages/torch/").map(|(_, inner)| inner);
    let inner = inner.or_else(|| file.trim_start_matches('/').strip_prefix("torch/"))?;
    let top = inner.split('/').next()?;
    TORCH.split(' ').any(|known| known == top).then(|| format!("/torch/{inner}"))
}

/// Files get one alias if they give one call site, as they do where each host has the job in another folder.
fn file_alias(aliases: &Aliases, file: Shared<String>) -> String {
    if let Some(&known) = FILES.iter().find(|known| file.ends_with(*known)) {
        return known.to_owned();
    }
    let folder = FOLDERS.into_iter().find(|folder| file.contains(folder)).unwrap_or_default();
    let name = Frame { file, ..Frame::default() }.site();
    format!("{folder}{}{}", aliases.of("file", &name), if name.ends_with(".py") { ".py" } else { "" })
}
