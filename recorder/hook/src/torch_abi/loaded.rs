//! The code and data of the libraries that the process has loaded, where vtables and run-time types lie.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;

pub struct Loaded(Vec<Segment>);

struct Segment {
    bytes: Range<usize>,
    is_code: bool,
    /// Its library's base address.
    library: usize,
}

impl Loaded {
    pub fn now() -> Self {
        unsafe extern "C" fn add(library: *mut libc::dl_phdr_info, _: usize, segments: *mut c_void) -> c_int {
            // SAFETY: the loader passes a library with that many headers, and the vector from below.
            let (library, headers, segments) = unsafe {
                let headers = std::slice::from_raw_parts((*library).dlpi_phdr, (*library).dlpi_phnum.into());
                ((*library).dlpi_addr as usize, headers, &mut *segments.cast::<Vec<Segment>>())
            };
            for header in headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_R != 0) {
                let start = library.wrapping_add(header.p_vaddr as usize);
                let bytes = start..start.saturating_add(header.p_memsz as usize);
                segments.push(Segment { bytes, is_code: header.p_flags & libc::PF_X != 0, library });
            }
            0
        }
        let mut segments = Vec::<Segment>::new();
        // SAFETY: the callback is given the vector that it expects, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut segments).cast()) };
        Self(segments)
    }

    pub fn is_code(&self, address: usize) -> bool {
        self.segment(address).is_some_and(|segment| segment.is_code)
    }

    pub fn library(&self, address: usize) -> Option<usize> {
        Some(self.segment(address)?.library)
    }

    /// The word `index` words on from `address`.
    pub fn word(&self, address: usize, index: isize) -> Option<usize> {
        let address = address.checked_add_signed(index * size_of::<usize>() as isize)?;
        Some(usize::from_ne_bytes(self.bytes(address, size_of::<usize>())?.try_into().ok()?))
    }

    /// A C string of at most `longest` bytes.
    pub fn text(&self, address: usize, longest: usize) -> Option<String> {
        Some(CStr::from_bytes_until_nul(&self.bytes(address, longest)?).ok()?.to_str().ok()?.to_owned())
    }

    /// Fewer than `length` if the segment ends before.
    fn bytes(&self, address: usize, length: usize) -> Option<Vec<u8>> {
        let end = self.segment(address)?.bytes.end.min(address.saturating_add(length));
        // SAFETY: the bytes lie in a readable segment of a library. Callers follow the pointers of a live object, whose
        // libraries stay loaded.
        Some((address..end).map(|byte| unsafe { (byte as *const u8).read_volatile() }).collect())
    }

    fn segment(&self, address: usize) -> Option<&Segment> {
        self.0.iter().find(|segment| segment.bytes.contains(&address))
    }
}

/// The mangled name of the function that begins at `address`, if its library exports it.
pub fn exported_name(address: usize) -> Option<String> {
    // SAFETY: zeros are a valid `Dl_info`. Any address may be asked about, and the name lives as long as its library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_named = libc::dladdr(address as *const c_void, &mut info) != 0 && !info.dli_sname.is_null();
        (is_named && info.dli_saddr.addr() == address).then(|| CStr::from_ptr(info.dli_sname).to_string_lossy().into())
    }
}
