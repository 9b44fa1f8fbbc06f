//! Installing what leans on torch's binary interface. The Python side calls these only as the self-test allows.

use std::path::PathBuf;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::forms::Form;
use crate::torch_abi::kernel::Kernels;
use crate::torch_abi::{self, gpu};

/// The native hook. It is never removed by the garbage collector, which may run after torch has shut down.
#[pyclass(module = "commtrace._native")]
pub struct NativeKernels(std::mem::ManuallyDrop<Option<Kernels>>);

#[pymethods]
impl NativeKernels {
    #[new]
    fn new(schemas: Vec<(String, Vec<String>)>, backends: Vec<(u64, u16)>) -> PyResult<Self> {
        let forms = schemas.iter().filter_map(|(name, arguments)| Form::new(name, arguments)).collect();
        // SAFETY: the Python side creates this only in the self-test, or after it has passed.
        let kernels = unsafe { Kernels::install(forms, backends) }.map_err(PyRuntimeError::new_err)?;
        Ok(Self(std::mem::ManuallyDrop::new(Some(kernels))))
    }

    fn remove(&mut self) {
        self.0.take();
    }
}

#[pyfunction]
pub fn locate_torch(folder: PathBuf) {
    torch_abi::locate(&folder);
}

#[pyfunction]
pub fn address_of(instance: &Bound<'_, PyAny>) -> PyResult<usize> {
    torch_abi::address_of(instance)
}

#[pyfunction]
pub fn trace_gpu(slots: Vec<String>) -> PyResult<()> {
    // SAFETY: the Python side calls this only after the self-test has passed.
    unsafe { gpu::trace(&slots) }.map_err(PyRuntimeError::new_err)
}

#[pyfunction]
pub fn probe_gpu_trace(slot: usize, first: usize, second: usize) -> PyResult<()> {
    // SAFETY: only the self-test calls this.
    unsafe { gpu::probe(slot, first, second) }.map_err(PyRuntimeError::new_err)
}
