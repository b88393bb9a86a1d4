//! Frames of a GPU whose memory no reader can map. They pass through slots in host memory.

use crate::Result;
use crate::cuda::{Gpu, Place};
use crate::memory::is_mappable;
use crate::tensor::LocalValue;

pub struct HostFrame {
    /// Where the readers put them back.
    pub gpu: &'static Gpu,
    /// For each tensor, whether it belongs there.
    pub tensors: Vec<bool>,
}

impl HostFrame {
    /// `None` where the slots can lie on the `device`, or else where the tensors do.
    #[inline]
    pub fn of(value: &LocalValue, device: Option<Place>) -> Result<Option<Self>> {
        let goal = |storage: usize| device.unwrap_or(value.storages[storage].place).gpu();
        let mut gpus = (0..value.storages.len()).filter_map(goal);
        let Some(gpu) = gpus.clone().find(|&gpu| !is_mappable(gpu)) else { return Ok(None) };
        if gpus.any(|other| other != gpu) {
            bail!(
                Unsupported,
                "this driver has neither VMM nor legacy IPC, so a frame can be of one GPU only. \
                 Give the Writer a device."
            );
        }
        let tensors = value.tree.tensors.iter().map(|it| goal(it.storage as usize).is_some());
        Ok(Some(Self { gpu, tensors: tensors.collect() }))
    }
}
