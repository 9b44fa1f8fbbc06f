//! The texts that a redacted trace keeps: those that torch, NCCL, a vendor or commtrace chose, and not the user.

/// Backends, devices, hooks and the formats of other tools.
const PLATFORM: &str = "nccl gloo mpi ucc xccl hccl rccl custom fake torch cpu sim cuda rocm npu xpu hpu mtia xla native \
    portable flight recorder execution trace kineto";
/// What NCCL's tuning variables take, what it reports, and the values of `replay`'s options.
const TUNING: &str = "ring tree collnet collnetdirect collnetchain direct chain nvls nvlstree pat ll simple allreduce \
    allgather reducescatter broadcast reduce sendrecv loc nvl nvb pix pxb pxn phb sys parallel group default \
    efficiency zero true false on off none recorded lazy eager copy drop k m g p c s ms us";
/// What torch, Megatron and their like call groups. Rescaling reads a group's role from these.
const GROUPS: &str = "default pg world mesh dim group direct parallel with split dp ddp edp fsdp hsdp data batch \
    replicate shard zero tp etp pp cp sp ep expert tensor pipeline model context sequence embedding gloo";
const THREADS: &str = "mainthread thread pt autograd gloo runloop python main";
/// What the servers' adapters call the places where a rank waits for work.
const QUEUES: &str = "the a its for of vllm sglang s message request requests input queue socket scheduler engine work";
const VENDORS: &str = "NVIDIA Tesla Quadro GeForce AMD Intel(R) Ascend";
const MODELS: &str = "GeForce RTX GTX Tesla PRO Ti SUPER Ada Blackwell Generation Server Edition PCIe PCIE SXM NVL MIG \
    HBM3e Instinct Radeon Data Center GPU Max";
/// The words in the names of torch's symmetric-memory ops.
const SYMMETRIC: &str = "all reduce gather scatter to one two shot multimem copy out low contention fused matmul scaled \
    nccl nvshmem offset nd vdev d broadcast ce multicast tile multi root";
const VERSIONS: &str = "python torch cuda rocm nccl driver";
const GROUP_OPTIONS: &str = "blocking cga_cluster_size min_ctas max_ctas split_share traffic_class collnet_enable \
    cta_policy shrink_share nvls_ctas";
const REPLAY_OPTIONS: &str = "bandwidth-scale compute-scale custom-op data-parallel default-settings graphs init jitter \
    keep-shape keep-size max-gap missing-ranks network pace scale-sizes serialize-groups steps time-every-op \
    torch-backend vary-splits verify";
const EXCEPTIONS: &str = "AssertionError AttributeError AcceleratorError BrokenPipeError ConnectionError \
    ConnectionResetError DistBackendError DistError DistNetworkError DistStoreError EOFError Exception \
    FileNotFoundError ImportError IndexError KeyError KeyboardInterrupt MemoryError ModuleNotFoundError NameError \
    NotImplementedError OSError OutOfMemoryError OverflowError PermissionError RecursionError RuntimeError \
    SignalException StopIteration SystemExit TimeoutError TypeError ValueError ZeroDivisionError";

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

/// Whether it holds only these words, numbers of so many digits at most, and plain marks between them.
fn is_made_of(list: &str, digits: usize, text: &str) -> bool {
    text.bytes().all(|c| c.is_ascii_alphanumeric() || b" _-^,;:=/|".contains(&c))
        && words(text).all(|word| is_in(list, &word))
        && text.split(|c: char| !c.is_ascii_digit()).all(|number| number.len() <= digits)
}

pub(super) fn is_platform(text: &str) -> bool {
    is_made_of(PLATFORM, 0, text)
}

pub(super) fn is_tuning(text: &str) -> bool {
    let is_hexadecimal = text.strip_prefix("0x").is_some_and(|digits| u32::from_str_radix(digits, 16).is_ok());
    is_hexadecimal || is_made_of(TUNING, 12, text)
}

/// Whether it is a number, or one of torch's words for a switch or a level.
pub(super) fn is_switch(text: &str) -> bool {
    text.parse::<i32>().is_ok() || is_in("y yes t true n no f false off info detail", &text.to_ascii_lowercase())
}

/// A replay's option may also have a fraction, a range or a library.
pub(super) fn is_replay_value(text: &str) -> bool {
    is_tuning(&text.replace('.', " ")) || is_platform(text)
}

pub(super) fn is_group(text: &str) -> bool {
    is_made_of(GROUPS, 4, text)
}

/// The public words of a group's description.
pub(super) fn group_words(text: &str) -> impl Iterator<Item = String> {
    words(text).filter(|word| is_in(GROUPS, word))
}

pub(super) fn is_thread(text: &str) -> bool {
    is_made_of(THREADS, 3, text)
}

pub(super) fn is_queue(text: &str) -> bool {
    is_made_of(QUEUES, 0, &text.replace('\'', " "))
}

/// Whether it is a device's name as its driver gives it.
pub(super) fn is_model(text: &str) -> bool {
    // What has digits, such as H100 or 80GB, is a part number if it is short and in capitals.
    let is_part = |word: &str| {
        word.len() <= 8 && word.contains(|c: char| c.is_ascii_digit()) && !word.contains(char::is_lowercase)
    };
    let mut words = text.split([' ', '-']);
    is_in(VENDORS, words.next().unwrap_or_default()) && words.all(|word| is_part(word) || is_in(MODELS, word))
}

/// Whether it is one of torch's own custom ops.
pub(super) fn is_op(text: &str) -> bool {
    text.strip_prefix("symm_mem::").is_some_and(|name| is_made_of(SYMMETRIC, 1, name))
}

pub(super) fn is_version_of(name: &str) -> bool {
    is_in(VERSIONS, name)
}

/// The release that a version begins with. A site's own build has its name after that.
pub(super) fn release(version: &str) -> String {
    let numbers = version.split(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap_or_default();
    Vec::from_iter(numbers.split_terminator('.').take(3)).join(".")
}

pub(super) fn is_group_option(name: &str) -> bool {
    is_in(GROUP_OPTIONS, name)
}

pub(super) fn is_replay_option(name: &str) -> bool {
    is_in(REPLAY_OPTIONS, name)
}

pub(super) fn is_exception(name: &str) -> bool {
    is_in(EXCEPTIONS, name)
}
