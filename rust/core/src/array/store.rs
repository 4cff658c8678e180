//! Stores from the lanes of vectors to the rows of an array.

use crate::simd::{Isa, LANES, Vector, transpose, zip};

/// Writes lane i of `group` to row i of `output`, of shape (rows, `group.len()`). This is the
/// inverse of `load_rounds` for one expert.
#[inline(always)]
pub(crate) fn store_rows<S: Isa>(group: &[Vector<S>], output: &mut [f64]) {
    match group.len() {
        1 => return group[0].store(output),
        2 if output.len() == 2 * S::LANES => return store_packed::<S, 2>(group, output),
        3 if output.len() == 3 * S::LANES => return store_packed::<S, 3>(group, output),
        4 if output.len() == 4 * S::LANES => return store_packed::<S, 4>(group, output),
        5 if output.len() == 5 * S::LANES => return store_packed::<S, 5>(group, output),
        _ => {}
    }
    let width = group.len();
    for subvector_index in 0..S::SUBVECTOR_COUNT {
        // The last block goes first: it may overwrite the start of the next row, which is written
        // later.
        for first_entry in (0..width).step_by(LANES).rev() {
            let mut columns = [Vector::zero(); LANES];
            for (index, column) in columns.iter_mut().enumerate() {
                *column =
                    group[(first_entry + index).min(width - 1)].get_subvector(subvector_index);
            }
            for (lane, row) in transpose(columns).iter().enumerate() {
                let remaining = output
                    .get_mut((subvector_index * LANES + lane) * width + first_entry..)
                    .unwrap_or_default();
                if let Some(lanes) = remaining.first_chunk_mut() {
                    *lanes = row.lanes();
                } else {
                    for (index, value) in row.lanes().into_iter().enumerate() {
                        if let Some(output) = remaining.get_mut(index) {
                            *output = value;
                        }
                    }
                }
            }
        }
    }
}

/// Like `store_rows`, for the first entries of rows that start `row_stride` entries apart.
#[inline(always)]
pub(super) fn store_strided_rows<S: Isa>(
    group: &[Vector<S>],
    output: &mut [f64],
    row_stride: usize,
) {
    for (block_index, block) in group.chunks(LANES).enumerate() {
        let mut columns = [Vector::<S>::zero(); LANES];
        for (index, column) in columns.iter_mut().enumerate() {
            *column = block[index.min(block.len() - 1)];
        }
        for (lane, row) in transpose(columns).iter().enumerate() {
            let offset = lane * row_stride + block_index * LANES;
            if let Some(output) = output.get_mut(offset..offset + block.len()) {
                row.store(output);
            }
        }
    }
}

#[inline(always)]
fn store_packed<S: Isa, const WIDTH: usize>(group: &[Vector<S>], output: &mut [f64]) {
    let blocks = output.as_chunks_mut().0.as_chunks_mut::<WIDTH>().0;
    for (subvector_index, output) in blocks.iter_mut().enumerate().take(S::SUBVECTOR_COUNT) {
        let mut vectors = [Vector::zero(); WIDTH];
        for (vector, entry) in vectors.iter_mut().zip(group) {
            *vector = entry.get_subvector(subvector_index);
        }
        for (output, vector) in output.iter_mut().zip(zip(vectors)) {
            *output = vector.lanes();
        }
    }
}
