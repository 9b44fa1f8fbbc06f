//! Where a tensor's elements lie.

use commtrace_schemas::Dtype;

#[derive(Clone, Debug)]
pub struct View {
    pub address: u64,
    pub dtype: Dtype,
    /// The bytes that are loaded at once: 1, 2, 4 or 8.
    pub(crate) unit: u64,
    /// Innermost first, with those joined that continue one another. There is at least one.
    pub(crate) dims: Vec<Dim>,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Dim {
    pub size: u64,
    /// In bytes.
    pub stride: u64,
}

impl View {
    /// `sizes` and `strides` are torch's. `element` is the size of one in bytes, a power of two.
    pub fn new(address: u64, dtype: Dtype, element: u64, sizes: &[u64], strides: &[u64]) -> Self {
        let unit = element.clamp(1, 8);
        let mut dims = vec![Dim { size: element / unit, stride: unit }];
        for (&size, &stride) in sizes.iter().zip(strides).rev().filter(|&(&size, _)| size != 1) {
            let stride = stride.saturating_mul(element);
            match dims.last_mut() {
                Some(last) if last.size == 1 => *last = Dim { size, stride },
                Some(last) if last.size.saturating_mul(last.stride) == stride => last.size *= size,
                _ => dims.push(Dim { size, stride }),
            }
        }
        Self { address, dtype, unit, dims }
    }

    /// So many elements of a dtype whose size is known.
    pub fn flat(address: u64, dtype: Dtype, count: u64) -> Option<Self> {
        Some(Self::new(address, dtype, dtype.size()?, &[count], &[1]))
    }

    pub fn bytes(&self) -> u64 {
        self.dims.iter().fold(self.unit, |bytes, dim| bytes.saturating_mul(dim.size))
    }

    /// Itself, if it fits in a storage of `room` bytes in which it begins at `offset`. FSDP shrinks that under its tensors.
    pub fn within(self, offset: u64, room: u64) -> Option<Self> {
        let reach = |dim: &Dim| dim.size.saturating_sub(1).saturating_mul(dim.stride);
        let end = self.dims.iter().map(reach).fold(offset.saturating_add(self.unit), u64::saturating_add);
        (self.bytes() == 0 || end <= room).then_some(self)
    }

    pub fn is_contiguous(&self) -> bool {
        matches!(self.dims[..], [dim] if dim.stride == self.unit) || self.bytes() == 0
    }

    /// Its first bytes, unless it has fewer, or they do not lie together.
    pub fn prefix(self, bytes: u64) -> Option<Self> {
        if bytes == self.bytes() {
            return Some(self);
        }
        let dims = vec![Dim { size: bytes / self.unit, stride: self.unit }];
        (bytes < self.bytes() && self.is_contiguous()).then_some(Self { dims, ..self })
    }

    /// Takes in a view that begins where this one ends, if `next` does.
    pub fn join(&mut self, next: &Self) -> bool {
        let fits = (self.dtype, self.unit, self.address + self.bytes()) == (next.dtype, next.unit, next.address);
        let joins = fits && self.is_contiguous() && next.is_contiguous();
        if joins {
            self.dims = vec![Dim { size: (self.bytes() + next.bytes()) / self.unit, stride: self.unit }];
        }
        joins
    }
}
