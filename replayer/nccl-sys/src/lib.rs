//! The NCCL calls that the replayer uses. The library is loaded at run time, so building needs no NCCL, and a user
//! can choose which one to measure.

mod config;
mod locate;
pub mod profiler;

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use config::Config;
pub use locate::{locate, package_folders};

/// The oldest NCCL that has every call below: 2.13.
const OLDEST_VERSION: c_int = 21300;

pub type Comm = *mut c_void;
pub type Stream = *mut c_void;

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclResult_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Status(pub c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const IN_PROGRESS: Self = Self(7);
}

/// `ncclDataType_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DataType {
    Int8 = 0,
    Uint8 = 1,
    Int32 = 2,
    Uint32 = 3,
    Int64 = 4,
    Uint64 = 5,
    Float16 = 6,
    Float32 = 7,
    Float64 = 8,
    Bfloat16 = 9,
    Float8E4m3 = 10,
    Float8E5m2 = 11,
}

impl DataType {
    pub fn bytes(self) -> usize {
        match self {
            Self::Int8 | Self::Uint8 | Self::Float8E4m3 | Self::Float8E5m2 => 1,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Uint64 | Self::Float64 => 8,
        }
    }
}

/// `ncclRedOp_t`. It is no enum, since NCCL makes further values at run time.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RedOp(c_int);

impl RedOp {
    pub const SUM: Self = Self(0);
    pub const PROD: Self = Self(1);
    pub const MAX: Self = Self(2);
    pub const MIN: Self = Self(3);
    pub const AVG: Self = Self(4);
}

/// The `ncclScalarResidence_t` of a scalar that is read from host memory during the call.
pub const SCALAR_HOST_IMMEDIATE: c_int = 1;

/// The colour with which a rank joins a split and gets no communicator.
pub const SPLIT_NO_COLOR: c_int = -1;

/// The flag of a window on which collectives may use the symmetric kernels.
pub const WIN_COLL_SYMMETRIC: c_int = 1;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(
        "found no libnccl.so.2 in {searched}; pass --nccl PATH, or `pip install nvidia-nccl-cu13` (cu12 for a CUDA 12 \
         driver), or use --backend cpu"
    )]
    NotFound { searched: String },
    #[error("needed NCCL, and {} cannot be loaded as that: {cause}; pass another file with --nccl", path.display())]
    Unusable { path: PathBuf, cause: String },
}

macro_rules! calls {
    (
        $($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)*
        [$($since:literal: $later:ident = $later_symbol:ident($($later_argument:ty),*);)*]
    ) => {
        /// A loaded NCCL. It stays loaded for the life of the process, since it runs threads of its own.
        pub struct Nccl {
            $(#[doc = concat!("`", stringify!($symbol), "`.")] pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            $(
                #[doc = concat!("`", stringify!($later_symbol), "`, which NCCL has from ", $since, ".")]
                pub $later: Option<unsafe extern "C" fn($($later_argument),*) -> Status>,
            )*
        }

        impl Nccl {
            /// # Safety
            /// `library` must be NCCL.
            unsafe fn bind(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the one that nccl.h declares for the symbol.
                unsafe {
                    Ok(Self {
                        $($field: *library.get(stringify!($symbol))?,)*
                        $($later: library.get(stringify!($later_symbol)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

type In = *const c_void;
type Out = *mut c_void;

calls! {
    get_version = ncclGetVersion(*mut c_int) -> Status;
    get_error_string = ncclGetErrorString(Status) -> *const c_char;
    get_last_error = ncclGetLastError(Comm) -> *const c_char;
    get_unique_id = ncclGetUniqueId(*mut UniqueId) -> Status;
    comm_init_rank = ncclCommInitRank(*mut Comm, c_int, UniqueId, c_int) -> Status;
    comm_get_async_error = ncclCommGetAsyncError(Comm, *mut Status) -> Status;
    comm_abort = ncclCommAbort(Comm) -> Status;
    red_op_create_pre_mul_sum = ncclRedOpCreatePreMulSum(*mut RedOp, In, DataType, c_int, Comm) -> Status;
    group_start = ncclGroupStart() -> Status;
    group_end = ncclGroupEnd() -> Status;
    all_reduce = ncclAllReduce(In, Out, usize, DataType, RedOp, Comm, Stream) -> Status;
    all_gather = ncclAllGather(In, Out, usize, DataType, Comm, Stream) -> Status;
    reduce_scatter = ncclReduceScatter(In, Out, usize, DataType, RedOp, Comm, Stream) -> Status;
    broadcast = ncclBroadcast(In, Out, usize, DataType, c_int, Comm, Stream) -> Status;
    reduce = ncclReduce(In, Out, usize, DataType, RedOp, c_int, Comm, Stream) -> Status;
    send = ncclSend(In, usize, DataType, c_int, Comm, Stream) -> Status;
    recv = ncclRecv(Out, usize, DataType, c_int, Comm, Stream) -> Status;
    [
        "2.14": comm_init_rank_config = ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config);
        "2.18": comm_split = ncclCommSplit(Comm, c_int, c_int, *mut Comm, *mut Config);
        "2.19": mem_alloc = ncclMemAlloc(*mut Out, usize);
        "2.19": comm_register = ncclCommRegister(Comm, Out, usize, *mut Out);
        "2.23": comm_init_rank_scalable = ncclCommInitRankScalable(*mut Comm, c_int, c_int, c_int, *const UniqueId, *mut Config);
        "2.27": comm_window_register = ncclCommWindowRegister(Comm, Out, usize, *mut Out, c_int);
        "2.28": all_to_all = ncclAlltoAll(In, Out, usize, DataType, Comm, Stream);
    ]
}

impl Nccl {
    /// Loads the library at `path`. A bare file name is looked up as the system's loader would.
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        Self::open(path, path, libc::RTLD_LAZY)
    }

    /// Loads a copy of the file at `path`, which shares no state with any other. The copy is in memory, so it leaves
    /// nothing behind and needs no folder from which programs may run.
    pub fn load_private(path: &Path) -> Result<Self, LoadError> {
        let copy = || {
            let mut copy = File::from(rustix::fs::memfd_create("libnccl", rustix::fs::MemfdFlags::CLOEXEC)?);
            io::copy(&mut File::open(path)?, &mut copy)?;
            // It stays open, since the loader would take a later copy under the same name for this one.
            io::Result::Ok(format!("/proc/self/fd/{}", copy.into_raw_fd()))
        };
        let cannot_copy = |error| LoadError::Unusable { path: path.to_owned(), cause: format!("copying it: {error}") };
        Self::open(path, copy().map_err(cannot_copy)?.as_ref(), libc::RTLD_NOW | libc::RTLD_DEEPBIND)
    }

    /// Loads `file`, which errors call `path`.
    fn open(path: &Path, file: &Path, flags: c_int) -> Result<Self, LoadError> {
        let unusable = |cause: String| LoadError::Unusable { path: path.to_owned(), cause };
        let explain = |error: libloading::Error| {
            unusable(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
        };
        // SAFETY: the user, or NCCL's own file name, vouches that the file is NCCL.
        let library = unsafe { libloading::os::unix::Library::open(Some(file), flags | libc::RTLD_LOCAL) };
        let library = std::mem::ManuallyDrop::new(library.map_err(explain)?.into());
        // SAFETY: as above, and the library is never unloaded.
        let nccl = unsafe { Self::bind(&library) }.map_err(explain)?;
        if nccl.version_code() < OLDEST_VERSION {
            return Err(unusable(format!("it is version {}, and the oldest that will do is 2.13", nccl.version())));
        }
        Ok(nccl)
    }

    /// Such as `2.28.9`.
    pub fn version(&self) -> String {
        let code = self.version_code();
        format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)
    }

    /// The file that was loaded.
    pub fn path(&self) -> Option<PathBuf> {
        let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: dladdr fills `info` when it succeeds, and the name lives as long as the library.
        let name = unsafe {
            (libc::dladdr(self.get_version as *const c_void, info.as_mut_ptr()) != 0)
                .then(|| CStr::from_ptr(info.assume_init().dli_fname))?
        };
        Some(OsStr::from_bytes(name.to_bytes()).into())
    }

    /// NCCL's words for a status that is an error. A call that goes on in the background has not failed.
    pub fn check(&self, status: Status) -> Result<(), String> {
        if status == Status::SUCCESS || status == Status::IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both calls return static strings, and ncclGetLastError ignores its argument.
        let [kind, detail] = unsafe {
            [(self.get_error_string)(status), (self.get_last_error)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(if detail.trim().is_empty() { format!("NCCL: {kind}") } else { format!("NCCL: {kind}: {}", detail.trim()) })
    }

    fn version_code(&self) -> c_int {
        let mut code = 0;
        // SAFETY: it writes one int, and fails only for a null pointer.
        let _ = unsafe { (self.get_version)(&mut code) };
        code
    }
}
