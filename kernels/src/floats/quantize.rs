//! Rounding weights to blocks.

use half::f16;

use super::BlockType;

impl BlockType {
    /// Rounds `values`, which are whole blocks of `Q8_0` or `Q4_0`, into `bytes`. A block that holds a value beyond the
    /// type's range gets a scale that is not finite.
    pub fn quantize(self, values: &[f32], bytes: &mut [u8]) {
        assert!(values.len().is_multiple_of(32) && bytes.len() == self.bytes_of(values.len()), "the blocks do not fit");
        for (values, block) in values.as_chunks().0.iter().zip(bytes.chunks_exact_mut(self.bytes())) {
            let (scale, integers) = block.split_at_mut(2);
            let rounded = match self {
                Self::Q8_0 => {
                    let rounded = Rounded::new(values, extreme(values).abs() / 127.0, 127.0);
                    integers.iter_mut().zip(rounded.integers).for_each(|(byte, integer)| *byte = integer as i8 as u8);
                    rounded
                }
                Self::Q4_0 => {
                    // A scale with less squared error clips the extreme value, which costs a model more than it gains.
                    let rounded = Rounded::new(values, extreme(values) / -8.0, 7.0);
                    let nibble = |at: usize| (rounded.integers[at] + 8.0) as u8;
                    integers.iter_mut().enumerate().for_each(|(at, byte)| *byte = nibble(at) | nibble(at + 16) << 4);
                    rounded
                }
                _ => panic!("{self} is only read"),
            };
            scale.copy_from_slice(&rounded.scale.to_le_bytes());
        }
    }
}

struct Rounded {
    scale: f16,
    integers: [f32; 32],
}

impl Rounded {
    /// The integers lie from `-1 - most` to `most`.
    fn new(values: &[f32; 32], scale: f32, most: f32) -> Self {
        // Adding and subtracting this leaves the nearest integer, with no call to the C library.
        const ROUNDER: f32 = 12_582_912.0;
        let scale = f16::from_f32(scale);
        let inverse = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
        Self { scale, integers: values.map(|value| (value * inverse).clamp(-1.0 - most, most) + ROUNDER - ROUNDER) }
    }
}

/// The value that is furthest from 0, or NaN if there is one.
fn extreme(values: &[f32; 32]) -> f32 {
    values.iter().copied().max_by_key(|value| value.abs().to_bits()).unwrap_or(0.0)
}
