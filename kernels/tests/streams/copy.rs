//! Strided transfers, against a loop over coordinates.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use slotgrad_kernels::copy::{Element, Transfer};

use super::*;

fn check(sizes: &[usize], from: &[usize], to: &[usize]) {
    let extent = |strides: &[usize]| {
        3 + sizes.iter().zip(strides).map(|(size, stride)| size.saturating_sub(1) * stride).sum::<usize>()
    };
    let dot =
        |coordinates: &[usize], strides: &[usize]| coordinates.iter().zip(strides).map(|(a, b)| a * b).sum::<usize>();
    let source = normal("source", extent(from));
    let mut sums = vec![None; extent(to)];
    for position in 0..sizes.iter().product() {
        let at = coordinates(sizes, position);
        *sums[dot(&at, to)].get_or_insert(0.0) += f64::from(source[dot(&at, from)]);
    }
    let transfer = Transfer::new(sizes, (Element::F32, from), (Element::F32, to));
    for store in STORES {
        let [actual] = agree((sizes, from, to, store), 2e-6, |engine| {
            let mut destination = Buffer::new(sums.len(), store).values;
            transfer.run(engine, cast_slice(&source), cast_slice_mut(&mut destination), store);
            [destination]
        });
        let (untouched, start) = if store == Store::Add { (0.25, 0.25) } else { (f32::NAN, 0.0) };
        let expected: Vec<_> = sums.iter().map(|sum| sum.map_or(untouched, |sum| start + sum as f32)).collect();
        assert_close(&actual, &expected, 1e-6, (sizes, from, to, store));
    }
}

#[test]
fn random_views_are_copied_broadcast_and_summed() {
    for seed in 0..150 {
        let (stream, mut position) = (Stream::new(seed), 0);
        let mut draw = |bound: usize| {
            position += 1;
            stream.bits(position) as usize % bound
        };
        let sizes: Vec<_> = (0..draw(5)).map(|_| [1, 2, 3, 5, 18][draw(5)]).collect();
        let [from, to] = [(); 2].map(|()| {
            let mut order: Vec<_> = (0..sizes.len()).collect();
            order.sort_by_cached_key(|&axis| draw(4) + sizes.len() - axis);
            let (mut strides, mut stride) = (vec![0; sizes.len()], 1 + draw(6) / 5);
            for axis in order {
                if draw(5) > 0 {
                    strides[axis] = stride;
                    stride *= sizes[axis] + draw(4) / 3;
                }
            }
            strides
        });
        check(&sizes, &from, &to);
    }
}

#[test]
fn large_views_are_shared_among_threads() {
    check(&[100_003], &[1], &[1]);
    check(&[700, 150], &[0, 1], &[151, 1]);
    check(&[2, 70, 501], &[35_070, 501, 1], &[35_070, 1, 70]);
    check(&[4, 3, 5001], &[15_003, 5001, 1], &[15_003, 1, 3]);
    check(&[4, 3, 5001], &[15_003, 1, 3], &[15_003, 5001, 1]);
    check(&[700, 150], &[150, 1], &[1, 0]);
    check(&[400, 300], &[300, 1], &[0, 1]);
    check(&[9, 17, 801], &[13_617, 801, 1], &[0, 1, 0]);
    check(&[200_001], &[1], &[0]);
}

fn transferred<A: Pod, B: Pod>(
    engine: &Engine,
    transfer: &Transfer,
    source: &[A],
    mut destination: Vec<B>,
    store: Store,
) -> Vec<B> {
    transfer.run(engine, cast_slice(source), cast_slice_mut(&mut destination), store);
    destination
}

#[test]
fn an_empty_sum_is_zero_and_an_empty_copy_does_nothing() {
    let sum = Transfer::new(&[0, 2], (Element::F32, &[2, 1]), (Element::F32, &[0, 1]));
    let copy = Transfer::new(&[3, 0], (Element::I64, &[0, 1]), (Element::I64, &[0, 1]));
    for engine in engines() {
        assert_eq!(transferred::<f32, _>(engine, &sum, &[], stale(2), Store::Overwrite), [0.0; 2]);
        assert_eq!(transferred::<f32, _>(engine, &sum, &[], vec![3f32; 2], Store::Add), [3.0; 2]);
        assert_eq!(transferred::<i64, _>(engine, &copy, &[], vec![7i64], Store::Overwrite), [7]);
    }
}

#[test]
fn long_sums_stay_accurate() {
    let source = vec![1000.1f32; 1 << 22];
    for width in [1, 4] {
        let rows = source.len() / width;
        let sum = Transfer::new(&[rows, width], (Element::F32, &[width, 1]), (Element::F32, &[0, 1]));
        for engine in engines() {
            let sums = transferred(engine, &sum, &source, stale(width), Store::Overwrite);
            assert_close(&sums, &vec![1000.1 * rows as f32; width], 1e-6, engine);
        }
    }
}

#[test]
fn elements_convert_as_casts_do() {
    fn cast<A: Pod, B: Pod + PartialEq + Debug>(from: Element, source: &[A], to: Element, expected: &[B]) {
        // Repeated beyond the length that is converted at a time, both adjacent and transposed.
        let (len, source) = (source.len(), source.repeat(300));
        let transposed: Vec<_> = expected.iter().flat_map(|&value| [value; 300]).collect();
        for (strides, expected) in [([len, 1], expected.repeat(300)), ([1, 300], transposed)] {
            let transfer = Transfer::new(&[300, len], (from, &[len, 1]), (to, &strides));
            for engine in engines() {
                let actual = transferred(engine, &transfer, &source, vec![B::zeroed(); source.len()], Store::Overwrite);
                assert_eq!(actual, expected, "{from:?} to {to:?} on {engine:?}");
            }
        }
    }
    use Element::*;
    let floats = [-1.9f32, 0.0, 0.5, 300.0, 1e30, f32::NAN];
    cast(F32, &floats, I64, &[-1, 0, 0, 300, i64::MAX, 0]);
    cast(F32, &floats, I32, &[-1, 0, 0, 300, i32::MAX, 0]);
    cast(F32, &floats, U8, &[0u8, 0, 0, 255, 255, 0]);
    cast(F32, &floats, Bool, &[1u8, 0, 1, 1, 1, 1]);
    cast(F32, &[1.003_906_3f32, 1.011_718_8], Bf16, &[1.0, 1.015_625].map(bf16::from_f32));
    cast(F32, &[0.1f32, 1e6], F16, &[f16::from_f32(0.1), f16::INFINITY]);
    cast(F16, &[-2.5, 0.125].map(f16::from_f32), Bf16, &[-2.5, 0.125].map(bf16::from_f32));
    cast(Bf16, &[-2.5, 7.0].map(bf16::from_f32), F32, &[-2.5f32, 7.0]);
    cast(I64, &[i64::MAX - 1, -3], I64, &[i64::MAX - 1, -3]);
    cast(I64, &[(1i64 << 32) + 5, -1], I32, &[5, -1]);
    cast(I32, &[256, 0, -1], Bool, &[1u8, 0, 1]);
    cast(I32, &[257, -1], U8, &[1u8, 255]);
    cast(U8, &[255u8, 3], F32, &[255f32, 3.0]);
    cast(Bool, &[2u8, 0], I64, &[1i64, 0]);
}

#[test]
fn other_types_are_summed_and_added_to() {
    let count = Transfer::new(&[1000, 2], (Element::Bool, &[2, 1]), (Element::Bf16, &[0, 1]));
    let add = Transfer::new(&[2], (Element::I32, &[1]), (Element::I64, &[1]));
    for engine in engines() {
        let counts = transferred(engine, &count, &[5u8, 0].repeat(1000), vec![bf16::from_f32(24.0); 2], Store::Add);
        assert_eq!(counts, [1024.0, 24.0].map(bf16::from_f32));
        assert_eq!(transferred(engine, &add, &[1, -2], vec![10i64, 20], Store::Add), [11, 18]);
    }
}

#[test]
#[should_panic(expected = "overlap")]
fn a_destination_that_overlaps_itself_is_refused() {
    Transfer::new(&[4, 4], (Element::F32, &[4, 1]), (Element::F32, &[2, 1]));
}
