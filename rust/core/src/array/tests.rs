//! Compares the vector loads and stores with scalar indexing, at every SIMD level.

use super::{ArrayView, Dtype, TransposeBuffer, store_rows};
use crate::simd::{Isa, LANES, SimdLevel, Vector, as_scalars, as_scalars_mut, dispatch};

/// A dtype, and a function that returns the bytes of one element.
type ElementType = (Dtype, fn(u8) -> Vec<u8>);

const ELEMENT_TYPES: [ElementType; 5] = [
    (Dtype::F64, |value| f64::from(value).to_ne_bytes().into()),
    (Dtype::F32, |value| f32::from(value).to_ne_bytes().into()),
    (Dtype::I64, |value| i64::from(value).to_ne_bytes().into()),
    (Dtype::U8, |value| vec![value]),
    (Dtype::Other(|bytes| u16::from_be_bytes([bytes[0], bytes[1]]).into()), |value| vec![0, value]),
];

/// The axes from fastest to slowest, and the step of each axis as in a NumPy slice.
const MEMORY_ORDERS: [([usize; 3], [isize; 3]); 9] = [
    ([2, 1, 0], [1, 1, 1]),
    ([0, 1, 2], [1, 1, 1]),
    ([1, 2, 0], [1, 1, 1]),
    ([2, 1, 0], [2, 1, 1]),
    ([2, 1, 0], [1, 3, 1]),
    ([2, 1, 0], [1, 1, 2]),
    ([2, 1, 0], [-1, 1, 1]),
    ([2, 1, 0], [1, -1, 1]),
    ([0, 1, 2], [-1, -1, -1]),
];

const SHAPES: [[usize; 3]; 12] = [
    [1, 1, 1],
    [35, 1, 1],
    [35, 3, 1],
    [9, 8, 1],
    [9, 43, 1],
    [35, 3, 2],
    [35, 1, 5],
    [9, 19, 3],
    [3, 16, 4],
    [3, 9, 6],
    [9, 17, 7],
    [9, 11, 19],
];

/// Returns the value of an element. It depends on all three indices and fits in every dtype.
fn compute_element([round, expert, entry]: [usize; 3]) -> u8 {
    ((round * 89 + expert * 23 + entry) % 251) as u8
}

fn get_expected(index: [usize; 3]) -> f64 {
    compute_element(index).into()
}

/// Calls `check` on each combination of dtype, memory order and shape. Each array is misaligned and
/// ends with its last element, and unused bytes hold a value that no element has.
fn visit_test_views(check: impl Fn(&ArrayView)) {
    for (dtype, encode) in ELEMENT_TYPES {
        for (axes, steps) in MEMORY_ORDERS {
            for shape in SHAPES {
                let element_size = encode(0).len();
                let (mut strides, mut axis_size) = ([0; 3], element_size);
                let (mut origin, mut byte_count) = (1, 1 + element_size);
                for axis in axes {
                    strides[axis] = steps[axis] * axis_size as isize;
                    let extent = (shape[axis] - 1) * strides[axis].unsigned_abs();
                    origin += if steps[axis] < 0 { extent } else { 0 };
                    byte_count += extent;
                    axis_size *= shape[axis] * steps[axis].unsigned_abs();
                }
                let view = ArrayView { bytes: &[], origin, dtype, shape, strides };
                let mut bytes = vec![u8::MAX; byte_count];
                for flat_index in 0..shape.iter().product() {
                    let row = flat_index / shape[2];
                    let index = [row / shape[1], row % shape[1], flat_index % shape[2]];
                    bytes[view.get_offset(index)..][..element_size]
                        .copy_from_slice(&encode(compute_element(index)));
                }
                check(&ArrayView { bytes: &bytes, ..view });
            }
        }
    }
}

/// Asserts that `lanes` starts with `expected`, and that each padding lane repeats one of them.
fn assert_lanes(view: &ArrayView, lanes: &[f64], expected: &[f64]) {
    let (valid_lanes, padding_lanes) = lanes.split_at(expected.len());
    let context = (view.shape, view.strides);
    assert_eq!(valid_lanes, expected, "{context:?}");
    assert!(padding_lanes.iter().all(|value| expected.contains(value)), "{context:?}");
}

fn check_expert_loads<S: Isa>(view: &ArrayView) {
    let [round_count, expert_count, width] = view.shape;
    for (round, first_expert) in [(0, 0), (round_count - 1, 0), (round_count - 1, expert_count / 2)]
    {
        let group_count = (expert_count - first_expert).div_ceil(LANES);
        let mut loaded = vec![Vector::<S>::splat(-1.0); group_count * width];
        let mut buffer = loaded.clone();
        view.load_experts(round, first_expert, &mut loaded);
        for (index, lanes) in as_scalars(&loaded).chunks(LANES).enumerate() {
            let experts = (first_expert + index / width * LANES..expert_count).take(LANES);
            let expected: Vec<_> =
                experts.map(|expert| get_expected([round, expert, index % width])).collect();
            assert_lanes(view, lanes, &expected);
        }
        let mut visited = Vec::new();
        view.visit_groups(round, first_expert, &mut buffer, width, true, |index, group| {
            assert_eq!(index * width, visited.len());
            visited.extend_from_slice(group);
        });
        assert_eq!(as_scalars(&visited), as_scalars(&loaded));
        if width == 1 && first_expert == 0 && view.has_contiguous_experts() {
            visited.clear();
            view.visit_points(round, group_count, |_, vector| visited.push(vector));
            assert_eq!(as_scalars(&visited), as_scalars(&loaded));
        }
    }
}

fn check_round_loads<S: Isa>(view: &ArrayView) {
    let [total_round_count, expert_count, width] = view.shape;
    for first_round in [0, total_round_count.saturating_sub(S::LANES), total_round_count - 1] {
        let rounds = first_round..total_round_count.min(first_round + S::LANES);
        for first_expert in [0, expert_count / 2] {
            let mut loaded = vec![Vector::<S>::splat(-1.0); (expert_count - first_expert) * width];
            view.load_rounds(first_round, rounds.len(), first_expert, &mut loaded);
            for (index, lanes) in as_scalars(&loaded).chunks(S::LANES).enumerate() {
                let (expert, entry) = (first_expert + index / width, index % width);
                let expected: Vec<_> =
                    rounds.clone().map(|round| get_expected([round, expert, entry])).collect();
                assert_lanes(view, lanes, &expected);
            }
        }
    }
}

fn build_expected_round([_, expert_count, width]: [usize; 3], round: usize) -> Vec<f64> {
    (0..expert_count * width)
        .map(|index| get_expected([round, index / width, index % width]))
        .collect()
}

fn check_transpose_buffer(view: &ArrayView, level: SimdLevel) {
    let is_column_major =
        matches!((view.dtype, view.strides[0]), (Dtype::F64, 8) | (Dtype::F32, 4));
    let buffer = TransposeBuffer::try_new(view, level);
    assert_eq!(
        buffer.is_some(),
        is_column_major && view.shape[0] >= LANES && view.shape[1] * view.shape[2] > 1
    );
    let Some(mut buffer) = buffer else { return };
    for rounds in [0..view.shape[0], 2..view.shape[0]] {
        let transposed = buffer.transpose_rounds(view, rounds.clone());
        for round in rounds {
            assert!(transposed.equals_round(round, &build_expected_round(view.shape, round)));
        }
    }
}

fn check_row_stores<S: Isa>() {
    for width in [1, 2, 3, 4, 5, 6, 8, 9, 19] {
        let mut group = vec![Vector::<S>::zero(); width];
        for (index, value) in as_scalars_mut(&mut group).iter_mut().enumerate() {
            *value = (index % S::LANES * width + index / S::LANES) as f64;
        }
        for row_count in 1..=S::LANES {
            let mut actual = vec![-1.0; row_count * width];
            store_rows(&group, &mut actual);
            let expected: Vec<_> = (0..actual.len()).map(|index| index as f64).collect();
            assert_eq!(actual, expected, "width {width}");
        }
    }
}

#[test]
fn load_experts_matches_scalar_indexing() {
    for level in SimdLevel::list_available() {
        dispatch!(level, S => visit_test_views(check_expert_loads::<S>));
    }
}

#[test]
fn load_rounds_matches_scalar_indexing_for_narrow_and_wide_vectors() {
    for level in SimdLevel::list_available() {
        dispatch!(level, S => visit_test_views(check_round_loads::<S>));
        dispatch!(level, S => visit_test_views(check_round_loads::<<S as Isa>::Wide>));
    }
}

#[test]
fn transpose_rounds_matches_scalar_indexing() {
    for level in SimdLevel::list_available() {
        visit_test_views(|view| check_transpose_buffer(view, level));
    }
}

#[test]
fn store_rows_writes_each_lane_to_its_row() {
    for level in SimdLevel::list_available() {
        dispatch!(level, S => check_row_stores::<S>());
        dispatch!(level, S => check_row_stores::<<S as Isa>::Wide>());
    }
}

#[test]
fn copy_round_matches_scalar_indexing() {
    visit_test_views(|view| {
        let (round, mut actual) = (view.shape[0] - 1, Vec::new());
        view.copy_round(round, &mut actual);
        assert_eq!(actual, build_expected_round(view.shape, round));
    });
}

#[test]
fn equals_round_detects_any_changed_bit_or_length() {
    visit_test_views(|view| {
        let mut values = build_expected_round(view.shape, 0);
        assert!(view.equals_round(0, &values));
        assert!(!view.equals_round(0, &values[1..]));
        // The first element is 0, which differs from its negation only in the sign bit.
        for index in [0, values.len() - 1] {
            values[index] = -values[index];
            assert!(!view.equals_round(0, &values));
            values[index] = -values[index];
        }
    });
}
