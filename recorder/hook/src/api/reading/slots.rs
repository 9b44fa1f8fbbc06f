//! Makes instances of a frozen dataclass with slots. Its own `__init__` takes 0.1 µs for each field.

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyType;
use rustc_hash::FxHashMap;

pub type Object<'py> = Bound<'py, PyAny>;

pub struct Class<'py> {
    class: Bound<'py, PyType>,
    slots: FxHashMap<String, Slot<'py>>,
}

/// The descriptor of one field.
#[derive(Clone)]
pub struct Slot<'py> {
    descriptor: Object<'py>,
    set: ffi::descrsetfunc,
}

/// The fields that many instances have alike.
pub type Shared<'py> = Vec<(Slot<'py>, Object<'py>)>;

impl<'py> Class<'py> {
    pub fn new(class: Object<'py>) -> PyResult<Self> {
        let slot = |name: PyResult<Object<'py>>| {
            let name: String = name?.extract()?;
            let descriptor = class.getattr(&name)?;
            // SAFETY: the type is alive, and this slot of it is null or a `descrsetfunc`.
            let set: Option<ffi::descrsetfunc> =
                unsafe { std::mem::transmute(ffi::PyType_GetSlot(descriptor.get_type_ptr(), ffi::Py_tp_descr_set)) };
            let set = set.ok_or_else(|| PyTypeError::new_err(format!("{class}.{name} is no slot")))?;
            PyResult::Ok((name, Slot { descriptor, set }))
        };
        let slots = class.getattr("__dataclass_fields__")?.try_iter()?.map(slot).collect::<PyResult<_>>()?;
        Ok(Self { class: class.cast_into()?, slots })
    }

    pub fn slot(&self, name: &str) -> Slot<'py> {
        self.slots[name].clone()
    }

    /// The caller sets the other fields, to values that do not refer back to it.
    pub fn instance(&self, shared: &Shared<'py>) -> PyResult<Object<'py>> {
        // SAFETY: it returns a new reference or null. A dataclass's instance is valid with all its slots empty.
        let instance = unsafe {
            Bound::from_owned_ptr_or_err(self.class.py(), ffi::PyType_GenericAlloc(self.class.as_type_ptr(), 0))
        }?;
        untrack(&instance);
        shared.iter().try_for_each(|(slot, value)| slot.set(&instance, value))?;
        Ok(instance)
    }
}

impl Slot<'_> {
    #[inline]
    pub fn set(&self, instance: &Object<'_>, value: &Object<'_>) -> PyResult<()> {
        // SAFETY: the function is that of the descriptor's type, which checks the instance's, and all three are alive.
        let status = unsafe { (self.set)(self.descriptor.as_ptr(), instance.as_ptr(), value.as_ptr()) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(instance.py())) }
    }
}

/// Hides from the garbage collector what can be in no cycle, or it would walk millions of objects again and again.
pub fn untrack(object: &Object<'_>) {
    // SAFETY: the object is alive, and is untracked only if it is tracked. Python does the same with its own tuples.
    unsafe {
        if ffi::PyObject_GC_IsTracked(object.as_ptr()) == 1 {
            ffi::PyObject_GC_UnTrack(object.as_ptr().cast());
        }
    }
}
