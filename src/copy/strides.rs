//! Walks the elements of a strided tensor with as few, and as long, copies as its layout allows.
#![allow(unsafe_code)]

use crate::wire::Layout;

/// One dimension of a copy between two layouts, which call it `near` and `far`. Steps are bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub count: usize,
    pub near: isize,
    pub far: isize,
}

/// A copy of `width` bytes for each combination of the axes, the fastest of which is first.
#[derive(Clone, Debug)]
pub struct Walk {
    pub width: usize,
    pub axes: Vec<Axis>,
}

impl Walk {
    /// Joins the axes that continue one another on both sides.
    pub fn new(mut width: usize, axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut joined: Vec<Axis> = Vec::new();
        for axis in axes {
            let continues = |count: usize, near: isize, far: isize| {
                let after = |step: isize| step.checked_mul(count as isize);
                after(near) == Some(axis.near) && after(far) == Some(axis.far)
            };
            match joined.last_mut() {
                None if continues(width, 1, 1) => width *= axis.count,
                Some(last) if continues(last.count, last.near, last.far) => {
                    last.count *= axis.count
                }
                _ => joined.push(axis),
            }
        }
        Self { width, axes: joined }
    }

    /// The same copy in the other direction.
    pub fn reversed(&self) -> Self {
        let swap = |axis: &Axis| Axis { near: axis.far, far: axis.near, ..*axis };
        Self { width: self.width, axes: self.axes.iter().map(swap).collect() }
    }

    /// Copies CPU memory from the far side to the near one.
    ///
    /// # Safety
    /// Both are the addresses of the first elements of layouts that are mapped and do not overlap.
    pub unsafe fn copy(&self, near: usize, far: usize) {
        let whole = Axis { count: 1, near: 0, far: 0 };
        let (&row, outer) = self.axes.split_first().unwrap_or((&whole, &[]));
        let copy_row = |near, far| {
            // SAFETY: the caller's promise. A width that the compiler knows becomes one move.
            unsafe {
                match self.width {
                    1 => row.copy(near, far, 1),
                    2 => row.copy(near, far, 2),
                    4 => row.copy(near, far, 4),
                    8 => row.copy(near, far, 8),
                    width => row.copy(near, far, width),
                }
            }
            Ok::<(), std::convert::Infallible>(())
        };
        let Ok(()) = visit(outer, near, far, &copy_row);
    }
}

impl Axis {
    fn at(&self, index: usize, near: usize, far: usize) -> (usize, usize) {
        let step = |start: usize, step: isize| start.wrapping_add_signed(step * index as isize);
        (step(near, self.near), step(far, self.far))
    }

    /// # Safety
    /// As for `Walk::copy`.
    #[inline(always)]
    unsafe fn copy(&self, near: usize, far: usize, width: usize) {
        for index in 0..self.count {
            let (near, far) = self.at(index, near, far);
            // SAFETY: the caller's promise.
            unsafe { std::ptr::copy_nonoverlapping(far as *const u8, near as *mut u8, width) };
        }
    }
}

/// Calls `each` with the two addresses of every combination of the axes.
pub fn visit<E>(
    axes: &[Axis],
    near: usize,
    far: usize,
    each: &impl Fn(usize, usize) -> Result<(), E>,
) -> Result<(), E> {
    let Some((axis, inner)) = axes.split_last() else { return each(near, far) };
    (0..axis.count).try_for_each(|index| {
        let (near, far) = axis.at(index, near, far);
        visit(inner, near, far, each)
    })
}

/// How a tensor with at least one element relates to its row-major form.
pub struct Strides {
    element: usize,
    /// Row-major steps are near, and the tensor's own are far.
    axes: Vec<Axis>,
}

impl Strides {
    /// The size of the row-major form must fit an `isize`.
    pub fn of(layout: &Layout) -> Self {
        let (element, mut axes) = (layout.dtype.size(), Vec::new());
        let mut near = element as isize;
        for (&count, &stride) in layout.shape.iter().zip(&layout.strides).rev() {
            if count > 1 {
                let far = stride as isize * element as isize;
                axes.push(Axis { count: count as usize, near, far });
                near *= count as isize;
            }
        }
        Self { element, axes }
    }

    /// Between the row-major form and the tensor.
    pub fn direct(&self) -> Walk {
        Walk::new(self.element, self.axes.iter().copied())
    }

    /// The numbers of the axes, by the length of their steps in memory.
    fn in_memory_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.axes.len()).collect();
        order.sort_by_key(|&number| self.axes[number].far.unsigned_abs());
        order
    }

    /// Whether two elements may lie at one address.
    pub fn may_overlap(&self) -> bool {
        let mut span = self.element;
        self.in_memory_order().into_iter().any(|number| {
            let (Axis { count, far, .. }, inner) = (self.axes[number], span);
            span += (count - 1) * far.unsigned_abs();
            far.unsigned_abs() < inner
        })
    }

    /// Splits the way in two at a packed form: the tensor's memory without its gaps or repeats.
    pub fn by_way_of_packing(&self) -> Squeezed {
        let (mut size, mut first) = (self.element, 0);
        let (mut squeeze, mut arrange) = (Vec::new(), self.axes.clone());
        for number in self.in_memory_order() {
            let Axis { count, far, .. } = self.axes[number];
            arrange[number].far = far.signum() * size as isize;
            if far != 0 {
                first += if far < 0 { (count - 1) * size } else { 0 };
                squeeze.push(Axis { count, near: size as isize, far: far.abs() });
                size *= count;
            }
        }
        let (squeeze, arrange) =
            (Walk::new(self.element, squeeze), Walk::new(self.element, arrange));
        Squeezed { size, first, squeeze, arrange }
    }
}

pub struct Squeezed {
    pub size: usize,
    /// Where the first element lies in the packed form.
    pub first: usize,
    /// Between the starts of the packed form and of the tensor's memory. No step is negative.
    pub squeeze: Walk,
    /// Between the first elements of the row-major form and of the packed form.
    pub arrange: Walk,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::Dtype;

    /// Each element's place in the storage, in row-major order.
    fn places(layout: &Layout) -> Vec<usize> {
        let dimensions = layout.shape.iter().zip(&layout.strides);
        dimensions.fold(vec![layout.offset as usize], |starts, (&count, &stride)| {
            let row = |start: usize| (0..count).map(move |i| (start as i64 + i * stride) as usize);
            starts.into_iter().flat_map(row).collect()
        })
    }

    proptest! {
        #[test]
        fn both_ways_give_the_elements_in_row_major_order(
            dimensions in proptest::collection::vec((1i64..5, -12i64..13), 0..5),
        ) {
            let (shape, steps): (Vec<_>, Vec<_>) = dimensions.into_iter().unzip();
            let mut layout = Layout::new(Dtype::from_name("uint16").unwrap(), &shape, Some(&steps));
            let length = layout.fit_storage(1 << 20).unwrap().len() / 2;
            let storage: Vec<u16> = (0..length as u16).collect();
            let expected: Vec<u16> = places(&layout).into_iter().map(|at| storage[at]).collect();
            let (strides, start) = (Strides::of(&layout), storage.as_ptr() as usize);
            let plan = strides.by_way_of_packing();
            let (mut direct, mut indirect) = (vec![0u16; expected.len()], vec![0; expected.len()]);
            let mut packed = vec![0u16; plan.size / 2];
            let address = |list: &mut Vec<u16>| list.as_mut_ptr() as usize;
            // SAFETY: each list has the size that its layout needs.
            unsafe {
                strides.direct().copy(address(&mut direct), start + 2 * layout.offset as usize);
                plan.squeeze.copy(address(&mut packed), start);
                plan.arrange.copy(address(&mut indirect), address(&mut packed) + plan.first);
            }
            prop_assert_eq!(&direct, &expected);
            prop_assert_eq!(&indirect, &expected);
            let distinct: std::collections::BTreeSet<_> = expected.iter().collect();
            prop_assert!(distinct.len() == expected.len() || strides.may_overlap());
        }
    }
}
