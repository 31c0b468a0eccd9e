//! Which elements a strided array covers. An axis is a pair of a size and a stride.

/// How long a slice must be to hold the array. Saturates, so that an absurd array fits no slice.
#[inline]
pub(crate) fn extent(axes: impl IntoIterator<Item = (usize, usize)>) -> usize {
    let (mut len, mut is_empty) = (1usize, false);
    for (size, stride) in axes {
        is_empty |= size == 0;
        len = len.saturating_add(size.wrapping_sub(1).saturating_mul(stride));
    }
    if is_empty { 0 } else { len }
}

/// Whether each axis steps over all that the finer ones span, so that no two indices share an element.
pub(crate) fn is_disjoint(axes: impl Iterator<Item = (usize, usize)> + Clone) -> bool {
    extent(axes.clone()) == 0
        || axes.clone().enumerate().all(|(index, (size, stride))| {
            let finer = axes.clone().enumerate().filter(|&(other, (_, step))| other != index && step <= stride);
            size == 1 || extent(finer.map(|(_, axis)| axis)) <= stride
        })
}

/// Panics unless `values` is a dense array of these sizes.
#[track_caller]
pub(crate) fn assert_dense<T>(name: &str, values: &[T], sizes: &[usize]) {
    let len = sizes.iter().fold(1usize, |len, &size| len.saturating_mul(size));
    assert!(values.len() == len, "{name} has {} elements, but its sizes are {sizes:?}", values.len());
}

/// Cuts the start of `values` into buffers of these lengths.
#[track_caller]
pub(crate) fn carve<const N: usize>(mut values: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| values.split_off_mut(..len).expect("the scratch is too short"))
}
