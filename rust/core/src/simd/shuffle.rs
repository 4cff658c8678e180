//! Lane permutations across narrow vectors, and a sorting network.

use fearless_simd::{prelude::*, u64x8};

use super::{Isa, LANES, Token, Vector};

/// Interleaves N vectors: the first lane of each, then the second lane of each, and so on.
#[inline(always)]
pub(crate) fn zip<S: Isa, const N: usize>(mut rows: [Vector<S>; N]) -> [Vector<S>; N] {
    if !N.is_power_of_two() {
        return shuffle::<S, N, true>(rows);
    }
    for _ in 0..N.ilog2() {
        let previous = rows;
        for i in 0..N / 2 {
            let (a, b) = (previous[i].get_raw(0), previous[i + N / 2].get_raw(0));
            (rows[2 * i], rows[2 * i + 1]) =
                (Vector::from_raw(a.zip_low(b)), Vector::from_raw(a.zip_high(b)));
        }
    }
    rows
}

/// The inverse of `zip`.
#[inline(always)]
pub(crate) fn unzip<S: Isa, const N: usize>(mut rows: [Vector<S>; N]) -> [Vector<S>; N] {
    if !N.is_power_of_two() {
        return shuffle::<S, N, false>(rows);
    }
    for _ in 0..N.ilog2() {
        let previous = rows;
        for i in 0..N / 2 {
            let (a, b) = (previous[2 * i].get_raw(0), previous[2 * i + 1].get_raw(0));
            (rows[i], rows[i + N / 2]) =
                (Vector::from_raw(a.unzip_low(b)), Vector::from_raw(a.unzip_high(b)));
        }
    }
    rows
}

#[inline(always)]
pub(crate) fn transpose<S: Isa>(rows: [Vector<S>; LANES]) -> [Vector<S>; LANES] {
    zip(rows)
}

/// Returns the sum of the i-th of N vectors in lane i. N is a power of two, at most eight.
#[inline(always)]
pub(crate) fn compute_horizontal_sums<S: Isa, const N: usize>(
    mut rows: [Vector<S>; N],
) -> Vector<S> {
    for stage in 0..3 {
        let count = (N >> stage).max(1);
        for i in 0..count.div_ceil(2) {
            let [even, odd] = unzip([rows[2 * i], rows[(2 * i + 1).min(count - 1)]]);
            rows[i] = even + odd;
        }
    }
    rows[0]
}

/// Sorts each lane in increasing order over `values`, by Batcher's merge exchange. The letters are
/// those of Knuth's Algorithm 5.2.2M.
#[inline(always)]
pub(crate) fn sort_lanes<S: Isa>(values: &mut [Vector<S>]) {
    let half_length = values.len().next_power_of_two() / 2;
    let mut p = half_length;
    while p > 0 {
        let (mut q, mut r, mut d) = (half_length, 0, p);
        loop {
            // Visits every i with i & p == r.
            let mut i = r;
            while i + d < values.len() {
                let (a, b) = (values[i], values[i + d]);
                (values[i], values[i + d]) = (a.min(b), a.max(b));
                i = ((i | p) + 1) & !p | r;
            }
            if q == p {
                break;
            }
            (d, q, r) = (q - p, q / 2, p);
        }
        p /= 2;
    }
}

/// Returns the source of lane `i` in `zip` or `unzip`, with lanes numbered across N vectors.
#[inline(always)]
const fn get_source_lane<const N: usize>(is_zip: bool, i: usize) -> usize {
    if is_zip { i % N * LANES + i / N } else { i % LANES * N + i / LANES }
}

/// Returns, for each output vector, the two-source permutations that merge in one row each.
const fn build_permutations<const N: usize>(is_zip: bool) -> [[[u64; LANES]; N]; N] {
    let (mut table, mut entry) = ([[[0; LANES]; N]; N], 0);
    while entry < N * N * LANES {
        let (i, row) = (entry / N, entry % N);
        let source_lane = get_source_lane::<N>(is_zip, i);
        let retained_lane = if row == 1 { source_lane % LANES } else { i % LANES };
        table[i / LANES][row][i % LANES] =
            (if source_lane / LANES == row { LANES + source_lane % LANES } else { retained_lane })
                as u64;
        entry += 1;
    }
    table
}

#[inline(always)]
fn shuffle<S: Isa, const N: usize, const IS_ZIP: bool>(rows: [Vector<S>; N]) -> [Vector<S>; N] {
    let mut output = rows;
    for (k, output) in output.iter_mut().enumerate() {
        // LLVM selects good instructions for the scalar form, except for AVX-512 in these cases.
        if Vector::<S>::is_one_register() && (IS_ZIP || N == 3) {
            let (mut merged, indices) =
                (rows[0].get_raw(0).bitcast(), &const { &build_permutations::<N>(IS_ZIP) }[k]);
            for row in 1..N {
                let index = u64x8::simd_from(S::Token::get_token(), indices[row]);
                merged = Vector::<S>::permute([merged, rows[row].get_raw(0).bitcast()], index);
            }
            *output = Vector::from_raw(merged.bitcast());
        } else {
            let mut lanes = [0.0; LANES];
            for (lane, value) in lanes.iter_mut().enumerate() {
                let source_lane = get_source_lane::<N>(IS_ZIP, k * LANES + lane);
                *value = rows[source_lane / LANES].lanes()[source_lane % LANES];
            }
            *output = Vector::new(lanes);
        }
    }
    output
}
