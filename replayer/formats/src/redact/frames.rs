//! Stack frames. torch's own keep their names, and the job's keep their lines.

use commtrace_schemas::Frame;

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
    let Frame { file, line, function, internal } = frame;
    if let Some(file) = within_torch(&file).filter(|_| internal) {
        return Frame { file, line, function, internal };
    }
    let function = match function.as_str() {
        "<module>" | "<lambda>" => function,
        _ if function.contains(OF_OBJECTS) => aliases.of("function", &function) + OF_OBJECTS,
        _ => aliases.of("function", &function),
    };
    Frame { file: file_alias(aliases, file), line, function, internal }
}

/// Such as `/torch/distributed/utils.py`. Only an installed package counts, since a job can have a folder of that name.
fn within_torch(file: &str) -> Option<String> {
    let inner = file.rsplit_once("-packages/torch/").map(|(_, inner)| inner);
    let inner = inner.or_else(|| file.trim_start_matches('/').strip_prefix("torch/"))?;
    let top = inner.split('/').next()?;
    TORCH.split(' ').any(|known| known == top).then(|| format!("/torch/{inner}"))
}

/// Files get one alias if they give one call site, as they do where each host has the job in another folder.
fn file_alias(aliases: &Aliases, file: String) -> String {
    if let Some(&known) = FILES.iter().find(|known| file.ends_with(*known)) {
        return known.to_owned();
    }
    let folder = FOLDERS.into_iter().find(|folder| file.contains(folder)).unwrap_or_default();
    let name = Frame { file, ..Frame::default() }.site();
    format!("{folder}{}{}", aliases.of("file", &name), if name.ends_with(".py") { ".py" } else { "" })
}
