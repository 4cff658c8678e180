//! Sorting the rows of a table into groups.

use rayon::slice::ParallelSliceMut;

use crate::error::Result;
use crate::memory::ensure_available;
use crate::progress::ProgressReporter;
use crate::thread_pool::get_pool;

const MAX_LENGTH_FOR_SERIAL_SORT: usize = 1 << 15;

/// An order-preserving map of a key's values to small integers: (value − min) / step, where the
/// step is the greatest common divisor. Daily timestamps in nanoseconds become day numbers.
struct KeyEncoding<'a> {
    values: &'a [i64],
    min_value: i64,
    /// The step is 2^`step_shift` times an odd factor.
    step_shift: u32,
    /// The inverse of the odd factor modulo 2⁶⁴.
    odd_factor_inverse: u64,
    /// Bits in the largest code.
    bit_count: u32,
}

impl<'a> KeyEncoding<'a> {
    fn new(values: &'a [i64]) -> Self {
        let (min_value, max_value) = values
            .iter()
            .fold((i64::MAX, i64::MIN), |(min, max), &value| (min.min(value), max.max(value)));
        let span = max_value.abs_diff(min_value);
        let mut step = span.max(1);
        let mut encoding = Self::with_step(values, min_value, span, step);
        for value in values {
            if step == 1 {
                break;
            }
            let mut offset = value.abs_diff(min_value);
            if encoding.divide_by_step(offset).checked_mul(step) != Some(offset) {
                while offset != 0 {
                    (step, offset) = (offset, step % offset);
                }
                encoding = Self::with_step(values, min_value, span, step);
            }
        }
        encoding
    }

    fn with_step(values: &'a [i64], min_value: i64, span: u64, step: u64) -> Self {
        let step_shift = step.trailing_zeros();
        let odd_factor = step >> step_shift;
        // Each Newton iteration doubles the number of correct bits, starting from 3.
        let odd_factor_inverse = (0..5).fold(odd_factor, |inverse, _| {
            inverse.wrapping_mul(2_u64.wrapping_sub(odd_factor.wrapping_mul(inverse)))
        });
        Self {
            values,
            min_value,
            step_shift,
            odd_factor_inverse,
            bit_count: (span / step).bit_width(),
        }
    }

    /// Exact if the step divides `offset`, and otherwise arbitrary.
    fn divide_by_step(&self, offset: u64) -> u64 {
        (offset >> self.step_shift).wrapping_mul(self.odd_factor_inverse)
    }

    fn encode_row(&self, row: usize) -> u64 {
        self.divide_by_step(self.values[row].abs_diff(self.min_value))
    }
}

fn sort_values<T: Ord + Send>(values: &mut [T], thread_count: usize) {
    let is_parallel = thread_count > 1 && values.len() > MAX_LENGTH_FOR_SERIAL_SORT;
    match is_parallel.then(|| get_pool(thread_count)).flatten() {
        Some(pool) if pool.current_num_threads() <= thread_count => {
            pool.install(|| values.par_sort_unstable());
        }
        _ => values.sort_unstable(),
    }
}

/// Returns 0, each index at which `starts_group` is true, and `row_count`.
fn collect_offsets(row_count: usize, starts_group: impl Fn(usize) -> bool) -> Result<Vec<i64>> {
    let mut offsets = Vec::new();
    for index in
        (0..=row_count).filter(|&index| index == 0 || index == row_count || starts_group(index))
    {
        if offsets.len() == offsets.capacity() {
            ensure_available(2 * size_of_val(&offsets[..]))?;
        }
        offsets.push(index as i64);
    }
    Ok(offsets)
}

/// Returns the row indices in the stable order of `keys`, which have equal lengths, and the group
/// offsets: 0, each position at which one of the first `group_key_count` keys changes, and the row
/// count. Cancellation is checked between passes over the rows.
pub fn group_rows(
    keys: &[&[i64]],
    group_key_count: usize,
    thread_count: usize,
    progress: &mut ProgressReporter,
) -> Result<(Vec<i64>, Vec<i64>)> {
    let row_count = keys.first().map_or(0, |key| key.len());
    let mut encodings = Vec::new();
    for key in keys {
        encodings.push(KeyEncoding::new(key));
        progress.record_work(0, row_count)?;
    }
    // One word per row holds the codes of all keys, and then the row index in the lowest bits.
    let row_bit_count = row_count.bit_width();
    let count_bits = |encodings: &[KeyEncoding]| {
        encodings.iter().map(|encoding| encoding.bit_count).sum::<u32>() + row_bit_count
    };
    if count_bits(&encodings) >= u64::BITS {
        return group_rows_by_wide_keys(keys, group_key_count, thread_count, progress);
    }
    ensure_available(row_count * size_of::<i64>())?;
    let mut words: Vec<i64> = (0..row_count as i64).collect();
    for (key_index, encoding) in
        encodings.iter().enumerate().filter(|(_, encoding)| encoding.bit_count > 0)
    {
        let shift = count_bits(&encodings[key_index + 1..]);
        for (row, word) in words.iter_mut().enumerate() {
            *word |= (encoding.encode_row(row) << shift) as i64;
        }
        progress.record_work(0, row_count)?;
    }
    sort_values(&mut words, thread_count);
    progress.record_work(0, row_count)?;
    let group_shift = count_bits(&encodings[group_key_count..]);
    let offsets =
        collect_offsets(row_count, |index| (words[index] ^ words[index - 1]) >> group_shift != 0)?;
    for word in &mut words {
        *word &= (1 << row_bit_count) - 1;
    }
    Ok((words, offsets))
}

/// Like `group_rows`, for keys that do not fit in one word: one stable sort per key, last key
/// first.
fn group_rows_by_wide_keys(
    keys: &[&[i64]],
    group_key_count: usize,
    thread_count: usize,
    progress: &mut ProgressReporter,
) -> Result<(Vec<i64>, Vec<i64>)> {
    let row_count = keys[0].len();
    // The peak is the old order, the pairs and the new order.
    ensure_available(row_count * 4 * size_of::<i64>())?;
    let mut rows: Vec<i64> = (0..row_count as i64).collect();
    for key in keys.iter().rev() {
        let mut pairs: Vec<_> =
            rows.iter().enumerate().map(|(position, &row)| (key[row as usize], position)).collect();
        sort_values(&mut pairs, thread_count);
        rows = pairs.iter().map(|&(_, position)| rows[position]).collect();
        progress.record_work(0, row_count)?;
    }
    let offsets = collect_offsets(row_count, |index| {
        keys[..group_key_count]
            .iter()
            .any(|key| key[rows[index] as usize] != key[rows[index - 1] as usize])
    })?;
    Ok((rows, offsets))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn group_rows_matches_comparison_sort_for_narrow_and_wide_keys() {
        for scale in [1, 86_400_000_000_000, i64::MAX / 7] {
            let make_key = |multiplier: i64, jitter: i64| -> Vec<i64> {
                (0..500).map(|row| (row * multiplier % 13 - 6) * scale + row % 3 * jitter).collect()
            };
            for jitter in [0, 1] {
                let (group_key, time_key) = (make_key(7, 0), make_key(5, jitter));
                let (rows, offsets) = group_rows(
                    &[&group_key, &time_key],
                    1,
                    2,
                    &mut ProgressReporter::new(&mut |_| true),
                )
                .unwrap();
                let mut expected: Vec<i64> = (0..500).collect();
                expected.sort_by_key(|&row| (group_key[row as usize], time_key[row as usize]));
                assert_eq!(rows, expected);
                assert_eq!((offsets.len(), offsets[0], offsets[13]), (14, 0, 500));
            }
        }
    }
}
