//! Conversion of strided runs of elements. All pass through f32 or i64, so there is no loop for each pair of types.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Element;
use crate::Store;
use crate::precision::narrowed;

/// How many elements are converted at a time.
pub const STAGE: usize = 256;

/// Elements to read, `stride` apart.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
    pub stride: usize,
}

impl Reader<'_> {
    /// The run that starts `offset` elements further into memory.
    #[inline(always)]
    pub fn at(self, offset: usize) -> Self {
        Self { bytes: &self.bytes[offset * self.element.bytes()..], ..self }
    }

    #[inline(always)]
    pub fn floats(self, values: &mut [f32]) {
        match self.element {
            Element::F32 => self.read(values, |value: f32| value),
            Element::Bf16 => self.read(values, |bits: u16| f32::from_bits(u32::from(bits) << 16)),
            Element::F16 if self.stride == 1 => {
                cast_slice::<_, f16>(self.bytes)[..values.len()].convert_to_f32_slice(values)
            }
            Element::F16 => self.read(values, f16::to_f32),
            Element::I64 => self.read(values, |value: i64| value as f32),
            Element::I32 => self.read(values, |value: i32| value as f32),
            Element::U8 => self.read(values, |value: u8| value.into()),
            Element::Bool => self.read(values, |value: u8| value.min(1).into()),
            Element::Blocks(_) => unreachable!("blocks are read whole"),
        }
    }

    #[inline(always)]
    fn integers(self, values: &mut [i64]) {
        match self.element {
            Element::I64 => self.read(values, |value: i64| value),
            Element::I32 => self.read(values, |value: i32| value.into()),
            Element::U8 => self.read(values, |value: u8| value.into()),
            Element::Bool => self.read(values, |value: u8| value.min(1).into()),
            _ => unreachable!("floats are read as floats"),
        }
    }

    #[inline(always)]
    fn read<T: Pod, Wide>(self, values: &mut [Wide], widen: impl Fn(T) -> Wide) {
        let source: &[T] = cast_slice(self.bytes);
        if self.stride == 1 {
            values.iter_mut().zip(source).for_each(|(value, &source)| *value = widen(source));
        } else {
            values.iter_mut().enumerate().for_each(|(index, value)| *value = widen(source[index * self.stride]));
        }
    }
}

/// Elements to write, `stride` apart.
pub struct Writer<'a> {
    pub element: Element,
    pub bytes: &'a mut [u8],
    pub stride: usize,
    pub store: Store,
}

impl Writer<'_> {
    /// The writer for some of the elements.
    #[inline(always)]
    fn part(&mut self, range: Range<usize>) -> Writer<'_> {
        let size = self.element.bytes();
        let bytes = &mut self.bytes[range.start * self.stride * size..((range.end - 1) * self.stride + 1) * size];
        Writer { bytes, ..*self }
    }

    #[inline(always)]
    pub fn floats(self, values: &[f32]) {
        let add = self.store == Store::Add;
        match self.element {
            Element::F32 => self.write(values, |old: f32, new| if add { old + new } else { new }),
            Element::Bf16 if add => {
                self.write(values, |old: u16, new| narrowed(f32::from_bits(u32::from(old) << 16) + new).to_bits())
            }
            Element::Bf16 => self.write(values, |_: bf16, new| narrowed(new)),
            Element::F16 if self.stride == 1 && !add => {
                cast_slice_mut::<_, f16>(self.bytes).convert_from_f32_slice(values)
            }
            Element::F16 => {
                self.write(values, |old: f16, new| f16::from_f32(if add { old.to_f32() + new } else { new }))
            }
            _ => unreachable!("integers are written as integers"),
        }
    }

    #[inline(always)]
    fn integers(self, values: &[i64]) {
        let add = self.store == Store::Add;
        match self.element {
            Element::I64 => self.write(values, |old: i64, new| new.wrapping_add(if add { old } else { 0 })),
            Element::I32 => self.write(values, |old: i32, new| (new as i32).wrapping_add(if add { old } else { 0 })),
            Element::U8 => self.write(values, |old: u8, new| (new as u8).wrapping_add(if add { old } else { 0 })),
            Element::Bool => self.write(values, |old: u8, new| u8::from((new != 0) | (add & (old != 0)))),
            _ => unreachable!("floats are written as floats"),
        }
    }

    #[inline(always)]
    fn write<T: Pod, Wide: Copy>(self, values: &[Wide], update: impl Fn(T, Wide) -> T) {
        let slots: &mut [T] = cast_slice_mut(self.bytes);
        if self.stride == 1 {
            slots.iter_mut().zip(values).for_each(|(slot, &value)| *slot = update(*slot, value));
        } else {
            slots.iter_mut().step_by(self.stride).zip(values).for_each(|(slot, &value)| *slot = update(*slot, value));
        }
    }
}

/// Room for elements on their way from one type to another.
pub struct Stage {
    floats: [f32; STAGE],
    integers: [i64; STAGE],
}

impl Stage {
    #[inline(always)]
    pub fn new() -> Self {
        Self { floats: [0.0; STAGE], integers: [0; STAGE] }
    }

    /// Moves `len` elements.
    #[inline(always)]
    pub fn convert(&mut self, len: usize, source: Reader, mut destination: Writer) {
        let (from, to) = (source.element, destination.element);
        let adjacent = source.stride == 1 && destination.stride == 1;
        if from == to && to != Element::Bool && adjacent && destination.store == Store::Overwrite {
            return destination.bytes.copy_from_slice(&source.bytes[..len * to.bytes()]);
        }
        for start in (0..len).step_by(STAGE) {
            let count = STAGE.min(len - start);
            let (floats, integers) = (&mut self.floats[..count], &mut self.integers[..count]);
            let (source, destination) = (source.at(start * source.stride), destination.part(start..start + count));
            if from.is_float() || to.is_float() {
                source.floats(floats);
            } else {
                source.integers(integers);
            }
            if to.is_float() {
                destination.floats(floats);
                continue;
            }
            if from.is_float() {
                integers.iter_mut().zip(floats).for_each(|(integer, float)| *integer = saturate(*float, to));
            }
            destination.integers(integers);
        }
    }
}

#[inline(always)]
fn saturate(value: f32, element: Element) -> i64 {
    match element {
        Element::I32 => (value as i32).into(),
        Element::U8 => (value as u8).into(),
        Element::Bool => (value != 0.0).into(),
        _ => value as i64,
    }
}
