//! An op's arguments as the portable hook has them: Python objects.

use commtrace_schemas::Dtype;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::forms::{Location, Tensor, Value};
use crate::interruptions::Interruptible;

impl Value for Bound<'_, PyAny> {
    fn tensor(&self) -> Option<Tensor> {
        let py = self.py();
        let count = self.call_method0(intern!(py, "numel")).or_pass_on()?.extract().ok()?;
        // `str()` would run the handlers of pending signals.
        let dtype = self.getattr(intern!(py, "dtype")).or_pass_on()?.call_method0(intern!(py, "__repr__")).ok()?;
        let dtype = Dtype::from_name(dtype.extract::<&str>().ok()?.trim_start_matches("torch.")).unwrap_or_default();
        let address = self.call_method0(intern!(py, "data_ptr")).and_then(|address| address.extract()).or_pass_on();
        Some(Tensor { dtype, count, address: address.filter(|&address| address != 0 && count > 0) })
    }

    fn dims(&self) -> Option<Vec<u64>> {
        let dims: Vec<u64> = self.getattr_opt(intern!(self.py(), "shape")).or_pass_on()??.extract().ok()?;
        (dims.len() > 1).then_some(dims)
    }

    fn location(&self) -> Option<Location> {
        let py = self.py();
        let device = self.getattr_opt(intern!(py, "device")).or_pass_on()??;
        let index = || Some(device.getattr(intern!(py, "index")).ok()?.extract().unwrap_or(0));
        Some(match device.getattr(intern!(py, "type")).ok()?.extract::<&str>().ok()? {
            "cpu" => Location::Host,
            "meta" => Location::Nowhere,
            "cuda" => Location::Cuda(index()?),
            _ => Location::Other(index()?),
        })
    }

    fn items(&self) -> Option<impl Iterator<Item = Self>> {
        Some(self.cast::<PyList>().ok()?.iter())
    }

    fn int(&self) -> Option<i64> {
        self.extract().ok()
    }

    fn flag(&self) -> Option<bool> {
        self.extract().ok()
    }

    fn reduce_op(&self) -> Option<u8> {
        self.call_method0(intern!(self.py(), "op")).or_pass_on()?.extract().ok()
    }
}
