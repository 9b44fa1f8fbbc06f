//! Reads `c10::IValue`s, the boxed arguments and results of an op.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::Dtype;
use pyo3::prelude::*;

use super::returned::Returned;
use super::symbol;
use crate::data::Held;
use crate::forms::{Location, Tensor, Value};
use crate::stacks::mix;

const STRIDED: i32 = 0;

mod tag {
    pub const TENSOR: u32 = 1;
    pub const INT: u32 = 5;
    pub const BOOL: u32 = 10;
    pub const LIST: u32 = 14;
    pub const OBJECT: u32 = 20;
    pub const CAPSULE: u32 = 23;
}

/// Byte offsets. Every class here starts with a vtable pointer and a word of reference counts.
mod offset {
    pub const REFERENCE_COUNTS: usize = 8;
    /// `c10::detail::ListImpl::list`
    pub const LIST_ITEMS: usize = 16;
    /// `c10::ivalue::Object::slots_`
    pub const OBJECT_SLOTS: usize = 80;
    /// `c10d::ReduceOp::op_`
    pub const REDUCE_OP: usize = 16;
}

/// A copy of an `IValue`, which owns nothing. It is valid while the original is on the dispatcher's stack.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IValue {
    payload: usize,
    tag: u32,
}

/// The first two words of a `std::vector<IValue>`.
#[repr(C)]
pub struct Vector {
    begin: *const IValue,
    end: *const IValue,
}

impl Vector {
    pub fn as_slice(&self) -> &[IValue] {
        if self.begin == self.end {
            return &[];
        }
        // SAFETY: a `Vector` is only ever a view of a live C++ vector, whose elements lie between these two.
        unsafe { std::slice::from_raw_parts(self.begin, self.end.offset_from_unsigned(self.begin)) }
    }
}

/// A function of torch's stable C interface that reads one property of a tensor, and returns 0 if it could.
type Getter<T> = unsafe extern "C" fn(tensor: *const IValue, out: *mut T) -> i32;

struct Api {
    numel: Getter<i64>,
    dim: Getter<i64>,
    sizes: Getter<usize>,
    dtype: Getter<i32>,
    layout: Getter<i32>,
    device_type: Getter<i32>,
    device_index: Getter<i32>,
    data: Getter<u64>,
    /// What an `IValue` holds in place of a null pointer.
    null: usize,
    /// `torch::jit::toPyObject`, which moves from its argument.
    to_python: unsafe extern "C-unwind" fn(*mut IValue) -> Returned,
}

static API: OnceLock<Api> = OnceLock::new();

pub fn link() -> Result<(), String> {
    // SAFETY: the types are those of the declarations in torch's headers.
    let api = unsafe {
        Api {
            numel: symbol("aoti_torch_get_numel")?,
            dim: symbol("aoti_torch_get_dim")?,
            sizes: symbol("aoti_torch_get_sizes")?,
            dtype: symbol("aoti_torch_get_dtype")?,
            layout: symbol("aoti_torch_get_layout")?,
            device_type: symbol("aoti_torch_get_device_type")?,
            device_index: symbol("aoti_torch_get_device_index")?,
            data: symbol("torch_get_const_data_ptr").or_else(|_| symbol("aoti_torch_get_data_ptr"))?,
            null: symbol("_ZN3c1019UndefinedTensorImpl10_singletonE")?,
            to_python: symbol("_ZN5torch3jit10toPyObjectEN3c106IValueE")?,
        }
    };
    API.get_or_init(|| api);
    Ok(())
}

impl IValue {
    /// The object that it points to, if it has this tag and is not null.
    fn pointer(&self, tag: u32) -> Option<usize> {
        (self.tag == tag && ![0, API.get()?.null].contains(&self.payload)).then_some(self.payload)
    }

    fn vector(&self, tag: u32, offset: usize) -> Option<&[IValue]> {
        // SAFETY: an object of this tag has a vector at this offset, as the self-test has shown.
        Some(unsafe { &*((self.pointer(tag)? + offset) as *const Vector) }.as_slice())
    }

    /// The C++ object inside a boxed custom class, such as a `ProcessGroup` or a `Work`.
    pub fn custom_class(&self) -> Option<usize> {
        self.vector(tag::OBJECT, offset::OBJECT_SLOTS)?.first()?.pointer(tag::CAPSULE)
    }

    /// A boxed custom class as a `torch.ScriptObject`.
    pub fn to_python<'py>(mut self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        let object = self.pointer(tag::OBJECT)?;
        // SAFETY: the count that is added here makes `self` an owner, which the callee then moves from. The result is
        // a new reference, and the GIL is held.
        unsafe {
            (*((object + offset::REFERENCE_COUNTS) as *const AtomicU64)).fetch_add(1, Relaxed);
            Bound::from_owned_ptr_or_opt(py, (API.get()?.to_python)(&mut self).pointer.cast())
        }
    }

    /// Adds all to `hash` that an op's record can depend on. `None` for a tensor without data of its own.
    #[inline(never)]
    #[unsafe(link_section = ".text.hot")]
    pub fn hash(&self, hash: &mut u64) -> Option<()> {
        let mut add = |value: u64| *hash = mix(*hash ^ value).wrapping_add(1);
        match self.tag {
            tag::TENSOR => {
                (self.property(|api| api.layout)? == STRIDED).then_some(())?;
                let sizes = self.sizes().filter(|sizes| !sizes.contains(&0))?;
                sizes.iter().for_each(|&size| add(size));
                add((sizes.len() as u64) << 32 | self.property(|api| api.dtype)? as u64);
                // No two devices have the same address.
                add(self.property(|api| api.data).filter(|&address| address != 0)?);
            }
            tag::LIST => {
                let items = self.vector(tag::LIST, offset::LIST_ITEMS)?;
                add(items.len() as u64);
                items.iter().try_for_each(|item| item.hash(hash))?;
            }
            tag::INT => add(self.payload as u64),
            tag::BOOL => add((self.payload as u8).into()),
            _ => add(0),
        }
        Some(())
    }

    /// Stands for an `at::Tensor` for as long as that lives.
    pub(super) fn of_tensor(implementation: usize) -> Self {
        Self { payload: implementation, tag: tag::TENSOR }
    }

    #[inline]
    pub(super) fn sizes(&self) -> Option<&[u64]> {
        let dim = usize::try_from(self.property(|api| api.dim)?).ok()?;
        let sizes = self.property(|api| api.sizes).filter(|&address| address != 0)?;
        // SAFETY: the tensor, which is alive, holds a size for each of its dimensions there.
        Some(unsafe { std::slice::from_raw_parts(sizes as *const u64, dim) })
    }

    #[inline]
    fn property<T: Default>(&self, getter: fn(&Api) -> Getter<T>) -> Option<T> {
        let mut out = T::default();
        self.pointer(tag::TENSOR)?;
        // SAFETY: an `IValue` with this tag starts with an `at::Tensor`, and a pointer to one is what a getter takes.
        (unsafe { getter(API.get()?)(self, &mut out) } == 0).then_some(out)
    }
}

impl Value for IValue {
    fn tensor(&self) -> Option<Tensor> {
        let count = self.property(|api| api.numel)? as u64;
        let has_data = count > 0 && self.property(|api| api.layout)? == STRIDED;
        let address = has_data.then(|| self.property(|api| api.data)).flatten().filter(|&address| address != 0);
        Some(Tensor { dtype: dtype(self.property(|api| api.dtype)?), count, address })
    }

    fn dims(&self) -> Option<Vec<u64>> {
        self.sizes().filter(|sizes| sizes.len() > 1).map(<[_]>::to_vec)
    }

    fn location(&self) -> Option<Location> {
        const CPU: i32 = 0;
        const CUDA: i32 = 1;
        const META: i32 = 14;
        let index = || Some(self.property(|api| api.device_index)?.max(0) as u32);
        Some(match self.property(|api| api.device_type)? {
            CPU => Location::Host,
            META => Location::Nowhere,
            CUDA => Location::Cuda(index()?),
            _ => Location::Other(index()?),
        })
    }

    fn items(&self) -> Option<impl Iterator<Item = Self>> {
        Some(self.vector(tag::LIST, offset::LIST_ITEMS)?.iter().copied())
    }

    fn int(&self) -> Option<i64> {
        (self.tag == tag::INT).then_some(self.payload as i64)
    }

    fn flag(&self) -> Option<bool> {
        (self.tag == tag::BOOL).then_some(self.payload as u8 != 0)
    }

    fn reduce_op(&self) -> Option<u8> {
        // SAFETY: the schema says that this is a `ReduceOp`, whose layout the self-test has shown.
        Some(unsafe { *((self.custom_class()? + offset::REDUCE_OP) as *const u8) })
    }

    fn hold(&self) -> Option<Box<dyn Held>> {
        self.pointer(tag::TENSOR)?;
        // SAFETY: an `IValue` with this tag starts with an `at::Tensor`.
        unsafe { super::held::hold(std::ptr::from_ref(self).cast()) }
    }
}

/// A `c10::ScalarType`. Its numbers are in saved models, so they do not change.
fn dtype(number: i32) -> Dtype {
    use Dtype::*;
    match number {
        0..12 => [Uint8, Int8, Int16, Int32, Int64, Float16, Float32, Float64, Complex32, Complex64, Complex128, Bool]
            [number as usize],
        15 => Bfloat16,
        23..30 => {
            [Float8E5m2, Float8E4m3fn, Float8E5m2fnuz, Float8E4m3fnuz, Uint16, Uint32, Uint64][number as usize - 23]
        }
        44 => Float8E8m0fnu,
        45 => Float4E2m1fnX2,
        _ => Unknown,
    }
}
