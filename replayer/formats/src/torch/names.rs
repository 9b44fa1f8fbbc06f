//! torch's many names for each op and each dtype.

use commtrace_schemas::{Dtype, OpKind};
use smallvec::SmallVec;

/// Each dtype, with the name of its `ScalarType`, of its C++ type, and any other that files use.
const DTYPES: &[(Dtype, &[&str])] = &[
    (Dtype::Float32, &["Float", "float"]),
    (Dtype::Float64, &["Double", "double"]),
    (Dtype::Float16, &["Half", "c10::Half"]),
    (Dtype::Bfloat16, &["BFloat16", "c10::BFloat16"]),
    (Dtype::Int8, &["Char", "signed char"]),
    (Dtype::Uint8, &["Byte", "unsigned char"]),
    (Dtype::Int16, &["Short", "short int", "short"]),
    (Dtype::Uint16, &["UInt16", "short unsigned int", "unsigned short"]),
    (Dtype::Int32, &["Int", "int"]),
    (Dtype::Uint32, &["UInt32", "unsigned int"]),
    (Dtype::Int64, &["Long", "long int", "long", "long long", "long long int", "__int64"]),
    (Dtype::Uint64, &["UInt64", "long unsigned int", "unsigned long"]),
    (Dtype::Bool, &["Bool", "bool"]),
    (Dtype::Complex32, &["ComplexHalf", "c10::complex<c10::Half>"]),
    (Dtype::Complex64, &["ComplexFloat", "c10::complex<float>"]),
    (Dtype::Complex128, &["ComplexDouble", "c10::complex<double>"]),
    (Dtype::Float8E4m3fn, &["Float8_e4m3fn", "c10::Float8_e4m3fn"]),
    (Dtype::Float8E5m2, &["Float8_e5m2", "c10::Float8_e5m2"]),
    (Dtype::Float8E4m3fnuz, &["Float8_e4m3fnuz", "c10::Float8_e4m3fnuz"]),
    (Dtype::Float8E5m2fnuz, &["Float8_e5m2fnuz", "c10::Float8_e5m2fnuz"]),
    (Dtype::Float8E8m0fnu, &["Float8_e8m0fnu", "c10::Float8_e8m0fnu"]),
    (Dtype::Float4E2m1fnX2, &["Float4_e2m1fn_x2", "c10::Float4_e2m1fn_x2"]),
];

pub fn dtype(name: &str) -> Dtype {
    let known = DTYPES.iter().find(|(_, names)| names.contains(&name)).map(|&(dtype, _)| dtype);
    known.or_else(|| Dtype::from_name(name)).unwrap_or_default()
}

/// The names of its `ScalarType` and of its C++ type.
pub fn of_dtype(dtype: Dtype) -> [&'static str; 2] {
    let known = DTYPES.iter().find(|&&(other, _)| other == dtype);
    known.map_or(["Undefined", "unknown"], |(_, names)| [names[0], names[1]])
}

/// What an event stands for.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Role {
    Op(OpKind),
    /// One rank's share of an uneven all-gather or reduce-scatter, which NCCL runs as a broadcast or a reduce.
    Share(OpKind),
    /// The end of a batch.
    Closing,
    Wait,
    /// It moves no data, as a communicator's creation does not.
    Other,
    /// The file does not name it.
    #[default]
    Unnamed,
}

/// The role of an op's name without its prefix, as any layer of torch spells it.
pub fn role(name: &str) -> Role {
    use OpKind::*;
    // Longer words come before those that they contain.
    const WORDS: [(&str, OpKind); 11] = [
        ("barrier", Barrier),
        ("allreduce", AllReduce),
        ("reducescatter", ReduceScatter),
        ("allgather", AllGather),
        ("alltoall", AllToAll),
        ("broadcast", Broadcast),
        ("reduce", Reduce),
        ("gather", Gather),
        ("scatter", Scatter),
        ("send", Send),
        ("recv", Recv),
    ];
    match name {
        "coalesced" | "ALLGATHER_coalesced" | "REDUCE_SCATTER_coalesced" => Role::Closing,
        "_broadcast_oop" => Role::Share(Broadcast),
        "_reduce_oop" => Role::Share(Reduce),
        "wait" => Role::Wait,
        _ => {
            let letters = name.bytes().filter(u8::is_ascii_alphabetic).map(|letter| letter.to_ascii_lowercase());
            let letters = SmallVec::<[u8; 64]>::from_iter(letters);
            let has =
                |word: &str| letters.windows(word.len()).any(|it| it[0] == word.as_bytes()[0] && it == word.as_bytes());
            WORDS.iter().find(|(word, _)| has(word)).map_or(Role::Other, |&(_, kind)| Role::Op(kind))
        }
    }
}

/// torch has several backends on NCCL, such as `nccl2` and `nccl-lazy`.
pub fn backend(name: &str) -> String {
    if name.starts_with("nccl") { "nccl".to_owned() } else { name.to_ascii_lowercase() }
}

/// The library and the op of a name such as `nccl:send 0->1`.
pub fn annotation(name: &str) -> Option<(&str, &str)> {
    let (library, op) = name.split_once(':')?;
    let is_word = library.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    let is_library = library.contains("ccl") || ["gloo", "mpi", "ucc"].contains(&library);
    (is_word && is_library && !op.starts_with([':', ' '])).then_some((library, op))
}

/// An op's name, its rank's position and its peer's, from `send 0->3` or `recv 0<-3`.
pub fn with_ends(op: &str) -> (&str, Option<u32>, Option<u32>) {
    let (name, ends) = op.split_once(' ').unwrap_or((op, ""));
    let (own, peer) = ends.split_once("->").or(ends.split_once("<-")).unwrap_or_default();
    (name, own.trim().parse().ok(), peer.trim().parse().ok())
}
