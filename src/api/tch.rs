//! Conversions to and from `tch::Tensor`. Neither copies.
#![allow(unsafe_code)]

use super::{Shareable, Tensor, Value};
use crate::frontend::ValueBuilder;
use crate::{Error, Result};

#[cxx::bridge(namespace = "cudashare::glue")]
mod glue {
    // SAFETY: cxx checks these declarations against the header.
    unsafe extern "C++" {
        include!("cudashare/cpp/tch/glue.h");

        type Tensor;
        type TensorImpl;

        fn impl_of(tensor: &Tensor) -> *mut TensorImpl;
        /// # Safety
        /// The caller gives up one reference to a live tensor.
        unsafe fn adopt(tensor: *mut TensorImpl) -> UniquePtr<Tensor>;
    }
}

/// The same memory, on torch's current stream. If torch resizes the storage, the result keeps the
/// old bytes.
///
/// ```
/// let x = tch::Tensor::from_slice(&[1.0f32, 2.0]);
/// let token = cudashare::share(&x)?;
/// let y = tch::Tensor::try_from(&cudashare::open(&token)?)?;
/// assert!(y.equal(&x));
/// # Ok::<(), cudashare::Error>(())
/// ```
impl TryFrom<&tch::Tensor> for Tensor {
    type Error = Error;

    fn try_from(tensor: &tch::Tensor) -> Result<Self> {
        // SAFETY: tch's pointer is an `at::Tensor`, which keeps its impl while it is borrowed.
        unsafe { Self::from_torch(glue::impl_of(&*tensor.as_ptr().cast()).cast()) }
    }
}

/// The same memory, ready on torch's current stream. It keeps the lease, as a [`Tensor`] does.
impl TryFrom<&Tensor> for tch::Tensor {
    type Error = Error;

    fn try_from(tensor: &Tensor) -> Result<Self> {
        let mut made = None;
        // SAFETY: the impl is given up to us, and tch frees its `at::Tensor` with `delete`.
        let take = |raw: *mut _| unsafe {
            made = Some(Self::from_ptr(glue::adopt(raw as _).into_raw().cast()));
        };
        Tensor::to_torch([tensor].into_iter(), take)?;
        Ok(made.expect("each tensor gives one"))
    }
}

/// For a value that is a single tensor.
impl TryFrom<&Value> for tch::Tensor {
    type Error = Error;

    fn try_from(value: &Value) -> Result<Self> {
        value.as_tensor().ok_or_else(|| value.is_not("a tensor"))?.try_into()
    }
}

impl Shareable for tch::Tensor {
    fn pack(&self, builder: &mut ValueBuilder) -> Result<()> {
        Tensor::try_from(self)?.pack(builder)
    }
}
