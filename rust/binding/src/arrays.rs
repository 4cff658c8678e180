//! NumPy input and output. All arrays reach the core through this module.

use numpy::{PyArray1, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use quasisum_core::{ArrayView, Dtype};

const MIN_LENGTH_FOR_UNINITIALIZED_OUTPUT: usize = 1 << 14;

/// A NumPy array of real numbers. Its views borrow from it, which keeps it alive.
pub struct InputArray<'py> {
    array: Bound<'py, PyUntypedArray>,
    dtype: Dtype,
    element_size: usize,
}

macro_rules! reader {
    ($element:ty, $from_bytes:ident) => {
        Dtype::Other(|bytes| <$element>::$from_bytes(*bytes.first_chunk().unwrap()) as f64)
    };
}

impl<'py> FromPyObject<'_, 'py> for InputArray<'py> {
    type Error = PyErr;

    #[allow(clippy::cast_lossless, reason = "the macro also casts f64 to itself")]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let array = object.cast::<PyUntypedArray>()?.to_owned();
        let descriptor = array.dtype();
        let element_size = descriptor.itemsize();
        let dtype = match (descriptor.kind(), element_size, descriptor.byteorder()) {
            (b'f', 8, b'>') => reader!(f64, from_be_bytes),
            (b'f', 4, b'>') => reader!(f32, from_be_bytes),
            (b'f', 8, _) => Dtype::F64,
            (b'f', 4, _) => Dtype::F32,
            (b'i', 8, b'=' | b'<') => Dtype::I64,
            (b'i', 4, b'=' | b'<') => reader!(i32, from_le_bytes),
            (b'i', 1, _) => reader!(i8, from_le_bytes),
            (b'u' | b'b', 1, _) => Dtype::U8,
            (b'f' | b'i' | b'u' | b'O', ..) => {
                return array.call_method1("astype", ("float64",))?.extract();
            }
            _ => {
                return Err(PyTypeError::new_err(format!(
                    "expected an array of real numbers, got dtype {descriptor}"
                )));
            }
        };
        Ok(Self { array, dtype, element_size })
    }
}

impl InputArray<'_> {
    pub fn get_shape(&self) -> &[usize] {
        self.array.shape()
    }

    /// Returns a view with three axes. `expected_lengths` holds the required length of each, or
    /// `None` for an axis that the array must not have. Raises `ValueError` that names `name`
    /// otherwise.
    pub fn get_view(
        &self,
        name: &str,
        expected_lengths: [Option<usize>; 3],
    ) -> PyResult<ArrayView<'_>> {
        let (shape, strides) = (self.array.shape(), self.array.strides());
        if !expected_lengths.iter().flatten().eq(shape) {
            let expected: Vec<_> = expected_lengths.iter().flatten().collect();
            return Err(PyValueError::new_err(format!(
                "{name} must have shape {expected:?}, got {shape:?}"
            )));
        }
        let mut remaining_strides = strides.iter();
        let view_strides = expected_lengths
            .map(|axis| axis.and_then(|_| remaining_strides.next().copied()).unwrap_or(0));
        let (mut bytes_before, mut bytes_after) = (0, self.element_size);
        for (&length, &stride) in shape.iter().zip(strides) {
            *(if stride < 0 { &mut bytes_before } else { &mut bytes_after }) +=
                length.saturating_sub(1) * stride.unsigned_abs();
        }
        let bytes = if shape.contains(&0) {
            &[]
        } else {
            // SAFETY: the span extends from the array's lowest element to the end of its highest,
            // so it lies in one allocation, which `self.array` keeps alive. As for NumPy's own
            // functions, nothing may write to it meanwhile, including a progress callback. That
            // also applies to the bytes between the elements of a strided view, which full-vector
            // loads read and discard.
            unsafe {
                std::slice::from_raw_parts(
                    (*self.array.as_array_ptr()).fields.data.cast::<u8>().sub(bytes_before),
                    bytes_before + bytes_after,
                )
            }
        };
        Ok(ArrayView {
            bytes,
            origin: bytes_before,
            dtype: self.dtype,
            shape: expected_lengths.map(|axis| axis.unwrap_or(1)),
            strides: view_strides,
        })
    }

    /// Returns the length of `axis`, or 0 if the array has no such axis. `get_view` then raises.
    pub fn get_length(&self, axis: usize) -> usize {
        self.get_shape().get(axis).copied().unwrap_or(0)
    }
}

/// A new array, which is inaccessible to Python until `into_array`.
pub struct OutputArray<'py>(Array<'py>);

impl<'py> OutputArray<'py> {
    /// A large array comes from `numpy.empty`, so that an excessive size raises `MemoryError` and
    /// the memory is written only once. The caller must write every entry.
    pub fn new(py: Python<'py>, length: usize) -> PyResult<Self> {
        if length < MIN_LENGTH_FOR_UNINITIALIZED_OUTPUT {
            // NaN makes an unwritten entry visible in tests, which use small arrays.
            let mut output = Self(PyArray1::zeros(py, length, false));
            output.as_mut_slice().fill(f64::NAN);
            return Ok(output);
        }
        Ok(Self(py.import("numpy")?.call_method1("empty", (length,))?.cast_into()?))
    }

    pub fn new_each<const N: usize>(py: Python<'py>, lengths: [usize; N]) -> PyResult<[Self; N]> {
        let arrays = lengths
            .into_iter()
            .map(|length| Self::new(py, length))
            .collect::<PyResult<Vec<_>>>()?;
        Ok(arrays.try_into().unwrap_or_else(|_| unreachable!("there is one array per length")))
    }

    pub fn as_mut_slice(&mut self) -> &mut [f64] {
        // SAFETY: the array is new, so this is the only reference to it, and the core writes each
        // entry before reading it.
        unsafe { self.0.as_slice_mut() }.expect("a new array is contiguous and aligned")
    }

    pub fn into_array(self) -> Array<'py> {
        self.0
    }
}

pub type Array<'py, T = f64> = Bound<'py, PyArray1<T>>;
