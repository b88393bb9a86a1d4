//! Has the driver carry out a walk, by its copies of rows.
#![allow(unsafe_code)]

use super::strides::{Axis, Walk, visit};
use crate::Result;
use crate::cuda::{Address, MAX_PITCH, Stream};

impl Walk {
    /// The longest axis that the driver can take as rows, and the others.
    fn rows(&self) -> (Option<Axis>, Vec<Axis>) {
        let mut axes = self.axes.clone();
        let is_pitch = |step: isize| (self.width..=MAX_PITCH).contains(&(step as usize));
        let usable = (0..axes.len()).filter(|&n| is_pitch(axes[n].near) && is_pitch(axes[n].far));
        (usable.max_by_key(|&n| axes[n].count).map(|n| axes.remove(n)), axes)
    }

    /// How many copies [`Self::enqueue`] makes.
    pub fn driver_calls(&self) -> usize {
        self.rows().1.iter().map(|axis| axis.count).product()
    }

    /// Enqueues copies from the far side to the near one.
    ///
    /// # Safety
    /// Each side is memory of the stream's GPU, or pinned, and lives until the copies have run.
    pub unsafe fn enqueue(&self, stream: Stream, to: Address, from: Address) -> Result<()> {
        let (scope, (rows, others)) = (stream.enter()?, self.rows());
        // SAFETY: the caller's promise.
        visit(&others, to.1, from.1, &|near, far| unsafe {
            match rows {
                None => stream.transfer(&scope, (to.0, near), (from.0, far), self.width),
                Some(rows) => {
                    let (to, from) = ((near, rows.near as usize), (far, rows.far as usize));
                    stream.copy_rows(&scope, to, from, (self.width, rows.count))
                }
            }
        })
    }
}
