//! A reference to a tensor that outlasts the call which passed it.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_kernels::View;

use super::ivalue::IValue;
use super::symbol;
use crate::data::Held;
use crate::forms::{Tensor, Value};

/// Of `c10::VariableVersion::VersionCounter::version_`, after a vtable pointer and the reference counts.
const VERSION_OFFSET: usize = 16;

/// An `at::Tensor*`. Such an object is one pointer.
type Handle = *const usize;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

struct Api {
    copy: Getter<Handle>,
    delete: unsafe extern "C" fn(Handle) -> i32,
    strides: Getter<usize>,
    storage_offset: Getter<u64>,
    storage_size: Getter<u64>,
    dtype: Getter<i32>,
    element_size: unsafe extern "C" fn(i32) -> u64,
    /// The address of a pointer to the counter, which is null for a tensor from `inference_mode`.
    version_counter: Option<unsafe extern "C" fn(Handle) -> *const usize>,
}

fn api() -> Option<&'static Api> {
    static API: OnceLock<Result<Api, String>> = OnceLock::new();
    // SAFETY: the types are those of the declarations in torch's headers.
    let link = || unsafe {
        Ok(Api {
            copy: symbol("aoti_torch_new_tensor_handle")?,
            delete: symbol("aoti_torch_delete_tensor_object")?,
            strides: symbol("aoti_torch_get_strides")?,
            storage_offset: symbol("aoti_torch_get_storage_offset")?,
            storage_size: symbol("aoti_torch_get_storage_size")?,
            dtype: symbol("aoti_torch_get_dtype")?,
            element_size: symbol("aoti_torch_dtype_element_size")?,
            version_counter: symbol("_ZN5torch8autograd4impl15version_counterERKN2at6TensorE").ok(),
        })
    };
    API.get_or_init(link).as_ref().ok()
}

struct HeldTensor(&'static Api, Handle);

// SAFETY: torch lets any thread use a tensor.
unsafe impl Send for HeldTensor {}

/// # Safety
///
/// `tensor` must point to a live `at::Tensor` that is defined.
pub unsafe fn hold(tensor: Handle) -> Option<Box<dyn Held>> {
    let (api, mut copy) = (api()?, std::ptr::null());
    // SAFETY: the caller vouches for the tensor, and the pointer is to a local.
    (unsafe { (api.copy)(tensor, &mut copy) } == 0).then(|| Box::new(HeldTensor(api, copy)) as _)
}

impl HeldTensor {
    fn get<T: Default>(&self, getter: Getter<T>) -> Option<T> {
        let mut out = T::default();
        // SAFETY: the handle is this value's own, and the pointer is to a local.
        (unsafe { getter(self.1, &mut out) } == 0).then_some(out)
    }
}

impl Held for HeldTensor {
    fn view(&self) -> Option<View> {
        // SAFETY: the handle is live.
        let (api, value) = (self.0, IValue::of_tensor(unsafe { self.1.read() }));
        let Tensor { dtype, count, address } = value.tensor()?;
        if count == 0 {
            return Some(View::new(0, dtype, 1, &[0], &[1]));
        }
        let (address, sizes) = (address?, value.sizes().unwrap_or_default());
        // SAFETY: the dtype's number is torch's own, and a strided tensor holds a stride for each of its sizes there.
        let (element, strides) = unsafe {
            let strides = self.get(api.strides).filter(|&strides| strides != 0)? as *const u64;
            ((api.element_size)(self.get(api.dtype)?), std::slice::from_raw_parts(strides, sizes.len()))
        };
        let offset = self.get(api.storage_offset)?.saturating_mul(element);
        View::new(address, dtype, element, sizes, strides).within(offset, self.get(api.storage_size)?)
    }

    fn version(&self) -> Option<u64> {
        // SAFETY: the tensor is defined, and keeps its counter alive. That is larger than the offset in any layout.
        unsafe {
            let counter = Some((self.0.version_counter?)(self.1).read()).filter(|&counter| counter != 0)?;
            Some((*((counter + VERSION_OFFSET) as *const AtomicU32)).load(Relaxed).into())
        }
    }
}

impl Drop for HeldTensor {
    fn drop(&mut self) {
        // SAFETY: the handle came from `copy`, and is deleted once.
        unsafe { (self.0.delete)(self.1) };
    }
}
