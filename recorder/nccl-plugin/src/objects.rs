//! The executable and the libraries that the process has loaded.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) struct Object {
    pub path: PathBuf,
    /// Where it begins in memory.
    pub base: usize,
}

/// A library that stays loaded for good.
pub(crate) struct Kept(*mut c_void);

pub(crate) fn containing(address: *const ()) -> Option<Object> {
    // SAFETY: zeros are a valid `Dl_info`. Any address may be asked about, and the name lives as long as its object.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address.cast(), &mut info) != 0 && !info.dli_fname.is_null()).then(|| Object {
            path: OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into(),
            base: info.dli_fbase.addr(),
        })
    }
}

/// `None` if it is not loaded already.
pub(crate) fn keep_loaded(path: &Path) -> Option<Kept> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: with these flags nothing is loaded, so no initializer runs.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
    (!handle.is_null()).then_some(Kept(handle))
}

impl Kept {
    pub fn symbol(&self, name: &CStr) -> Option<*const ()> {
        // SAFETY: the handle is never closed.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        (!address.is_null()).then_some(address.cast_const().cast())
    }
}
