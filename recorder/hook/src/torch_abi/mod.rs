//! Everything that the recorder assumes about torch's binary interface.
//!
//! The module is built without torch's headers and serves every release, so it finds functions by their mangled names
//! and spells out the few layouts that it reads:
//!
//! - [`kernel`] registers a boxed kernel on each `c10d::` op at the `BackendSelect` key. That is below autograd and
//!   every Python mode, and above the backends, so it sees each op once, whoever issues it.
//! - [`ivalue`] reads that kernel's arguments, and [`held`] keeps a tensor of them for `record --data`.
//! - [`work`] points each `Work` that an op returns at a copy of its vtable, in which the ways to wait are ours.
//!   [`work_class`] first checks each class, by what [`loaded`] can read of it without a crash.
//! - [`returned`] is how a C++ function returns a smart pointer, in which alone x86-64 and aarch64 differ.
//! - [`gpu`] takes the callbacks that torch offers to its CUDA sanitizer: every event, stream wait and host sync.
//!
//! A wrong guess here is a crash, not an error. So nothing in this module is installed until it has passed the
//! self-test in a child process, on the very build of torch that the job uses. The `SAFETY` comments that speak of
//! "the self-test" rest on that. C++ exceptions pass through our frames, which is why the functions are `C-unwind`,
//! and why a foreign call is never made inside `Session::with`, where Rust would abort on catching one.

pub mod gpu;
mod held;
mod ivalue;
pub mod kernel;
mod loaded;
mod returned;
mod work;
mod work_class;

use std::path::Path;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};
use pyo3::prelude::*;

/// Those of torch's libraries that the process has loaded.
static LIBRARIES: OnceLock<Vec<Library>> = OnceLock::new();

/// Looks for torch's symbols in the libraries in `folder`, without loading any.
pub fn locate(folder: &Path) {
    let open = |name| {
        // SAFETY: with RTLD_NOLOAD, no code is loaded or run.
        unsafe { Library::open(Some(folder.join(name)), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
    };
    let names = ["libtorch_cpu.so", "libtorch_python.so", "libtorch_cuda.so", "libtorch_hip.so"];
    LIBRARIES.get_or_init(|| names.into_iter().filter_map(open).collect());
}

/// # Safety
///
/// `T` must be the type of a pointer to the symbol.
unsafe fn symbol<T: Copy>(name: &str) -> Result<T, String> {
    // SAFETY: the caller vouches for the type, and the libraries are never closed.
    let find = |library: &Library| unsafe { library.get::<T>(name.as_bytes()) }.ok().map(|symbol| *symbol);
    LIBRARIES.get().into_iter().flatten().find_map(find).ok_or_else(|| format!("torch does not export {name}"))
}

/// The address of the C++ object behind an instance of a pybind11 class. It is only ever compared, unless the
/// self-test has passed.
pub fn address_of(instance: &Bound<'_, PyAny>) -> PyResult<usize> {
    let header = size_of::<pyo3::ffi::PyObject>();
    let size: usize = instance.get_type().getattr(pyo3::intern!(instance.py(), "__basicsize__"))?.extract()?;
    if size < header + size_of::<usize>() {
        return Err(pyo3::exceptions::PyTypeError::new_err("not an object of torch's"));
    }
    // SAFETY: the word is inside the object, as just checked.
    Ok(unsafe { instance.as_ptr().byte_add(header).cast::<usize>().read() })
}

pub use work::adopt;
