//! An op's arguments as the portable hook has them: Python objects.

use commtrace_kernels::View;
use commtrace_schemas::Dtype;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyWeakrefReference};

use crate::data::Held;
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

    fn hold(&self) -> Option<Box<dyn Held>> {
        hold(self, None)
    }
}

/// A weak reference, since Python is not told when an op that nobody waits for is over.
struct WeakTensor {
    tensor: Py<PyWeakrefReference>,
    /// How much of it is in use, if not all.
    bytes: Option<u64>,
}

pub fn hold(tensor: &Bound<'_, PyAny>, bytes: Option<u64>) -> Option<Box<dyn Held>> {
    Some(Box::new(WeakTensor { tensor: PyWeakrefReference::new(tensor).ok()?.unbind(), bytes }))
}

impl WeakTensor {
    fn with<T>(&self, body: impl FnOnce(&Bound<'_, PyAny>) -> Option<T>) -> Option<T> {
        Python::try_attach(|py| body(&self.tensor.bind(py).upgrade()?))?
    }
}

impl Held for WeakTensor {
    fn view(&self) -> Option<View> {
        let view = self.with(view_of)?;
        if let Some(bytes) = self.bytes { view.prefix(bytes) } else { Some(view) }
    }

    fn version(&self) -> Option<u64> {
        self.with(|tensor| tensor.getattr(intern!(tensor.py(), "_version")).or_pass_on()?.extract().ok())
    }
}

/// `None` for a tensor whose storage does not hold its elements.
pub fn view_of(tensor: &Bound<'_, PyAny>) -> Option<View> {
    let (py, Tensor { dtype, count, address }) = (tensor.py(), tensor.tensor()?);
    let number = |of: &Bound<'_, PyAny>, name| of.call_method0(name).or_pass_on()?.extract::<u64>().ok();
    let sizes: Vec<u64> = tensor.getattr(intern!(py, "shape")).or_pass_on()?.extract().ok()?;
    let strides: Vec<u64> = tensor.call_method0(intern!(py, "stride")).or_pass_on()?.extract().ok()?;
    let element = number(tensor, intern!(py, "element_size"))?;
    let view = View::new(address.or((count == 0).then_some(0))?, dtype, element, &sizes, &strides);
    let room = number(&tensor.call_method0(intern!(py, "untyped_storage")).or_pass_on()?, intern!(py, "nbytes"))?;
    view.within(number(tensor, intern!(py, "storage_offset"))?.saturating_mul(element), room)
}
