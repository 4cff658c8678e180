//! The records of predictions that await an outcome, and how an update finds its record.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::error::{Error, Result};
use crate::round::is_close;

/// Limits on the records without a `round_id`. Beyond them, the oldest is evicted.
const MAX_RECORD_COUNT: usize = 1 << 18;
const MAX_VALUE_COUNT: usize = 1 << 25;
/// The count that is kept however long a record is.
const MIN_RECORD_COUNT: usize = 64;

const SAMPLE_LENGTH: usize = 8;
/// The relative error of a conversion to float32.
const FLOAT32_TOLERANCE: f64 = f32::EPSILON as f64;
/// The significant bits of bfloat16, the least precise type that forecasts are stored in.
const MIN_BIT_COUNT: i32 = 8;
/// A larger difference, relative to the largest sampled entry, is never attributed to rounding.
const MAX_ROUNDING_TOLERANCE: f64 = 0.01;

/// Identifies a round's input. Sleeping experts at its end have no effect, so it stays valid when
/// experts are added.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint {
    hash: u64,
    /// A weighted mean of the entries times their activations, and then evenly spaced entries.
    sample: [f64; SAMPLE_LENGTH],
}

impl Fingerprint {
    /// Overwrites the arrays. `awake` may be empty.
    pub fn from_input(forecasts: &mut [f64], awake: &mut [f64], forecast_width: usize) -> Self {
        let (mut expert_count, mut is_fractional) = (0, false);
        for (expert, forecast) in forecasts.chunks_exact_mut(forecast_width).enumerate() {
            let activation = awake.get(expert).copied().unwrap_or(1.0);
            if activation > 0.0 && !forecast[0].is_nan() {
                (expert_count, is_fractional) = (expert + 1, is_fractional || activation < 1.0);
                // Adding 0 turns −0 into +0.
                for entry in forecast {
                    *entry += 0.0;
                }
            } else {
                forecast.fill(f64::NAN);
                awake.get_mut(expert).into_iter().for_each(|activation| *activation = 0.0);
            }
        }
        let entries = &mut forecasts[..expert_count * forecast_width];
        let mut hash = xxh3_64(bytemuck::cast_slice(entries));
        let mut sample = [f64::NAN; SAMPLE_LENGTH];
        for (index, value) in sample[1..].iter_mut().enumerate() {
            let entry = entries.get(index * entries.len() / (SAMPLE_LENGTH - 1));
            *value = entry.copied().unwrap_or(f64::NAN);
        }
        if is_fractional {
            hash = xxh3_64_with_seed(bytemuck::cast_slice(&awake[..expert_count]), hash);
            for (forecast, activation) in entries.chunks_exact_mut(forecast_width).zip(awake) {
                for entry in forecast {
                    *entry *= *activation;
                }
            }
        }
        sample[0] = compute_weighted_mean(entries);
        Self { hash, sample }
    }

    /// Returns by how much rounding can have changed each value of the sample: to the decimals that
    /// it has, to the significant digits or bits of the most precise entry, or to float32.
    fn compute_tolerances(&self) -> [f64; SAMPLE_LENGTH] {
        let finite_values = self.sample.iter().filter(|value| value.is_finite());
        let scale = finite_values.fold(0.0, |max, value| value.abs().max(max));
        let precisions = self.sample.map(Precision::from_value);
        let (mut digit_count, mut bit_count) = (1, MIN_BIT_COUNT);
        for precision in precisions[1..].iter().flatten() {
            digit_count = digit_count.max(precision.digit_count);
            bit_count = bit_count.max(precision.bit_count);
        }
        let mut tolerances = precisions.map(|precision| {
            let unit = precision
                .map_or(1.0, |precision| precision.compute_rounding_unit(digit_count, bit_count));
            (0.5 * unit).min(MAX_ROUNDING_TOLERANCE * scale) + FLOAT32_TOLERANCE * scale
        });
        tolerances[0] = tolerances.into_iter().fold(0.0, f64::max);
        tolerances
    }
}

/// The significant digits and bits of a number, and the exponents of the leading ones.
#[derive(Clone, Copy)]
struct Precision {
    digit_count: i32,
    decimal_exponent: i32,
    bit_count: i32,
    binary_exponent: i32,
}

impl Precision {
    /// Returns `None` if `value` is zero, subnormal or not finite.
    fn from_value(value: f64) -> Option<Self> {
        let magnitude = Some(value.abs()).filter(|magnitude| magnitude.is_normal())?;
        // A decimal that was stored as float32 has its original digits only in that type.
        let text = match magnitude as f32 {
            narrowed if f64::from(narrowed) == magnitude => format!("{narrowed:e}"),
            _ => format!("{magnitude:e}"),
        };
        let (mantissa, exponent) = text.split_once('e')?;
        let bits = magnitude.to_bits();
        Some(Self {
            digit_count: mantissa.bytes().filter(u8::is_ascii_digit).count() as i32,
            decimal_exponent: exponent.parse().ok()?,
            bit_count: 53 - bits.trailing_zeros().min(52) as i32,
            binary_exponent: (bits >> 52) as i32 - 1023,
        })
    }

    /// Returns the largest of three units: of the number's last decimal, and of the last of
    /// `digit_count` significant digits or `bit_count` significant bits.
    fn compute_rounding_unit(self, digit_count: i32, bit_count: i32) -> f64 {
        let last_decimal = (self.decimal_exponent + 1 - self.digit_count).min(0);
        let decimal_unit = 10_f64.powi(last_decimal.max(self.decimal_exponent + 1 - digit_count));
        decimal_unit.max(2_f64.powi(self.binary_exponent + 1 - bit_count))
    }
}

/// The weights vary with the index, so that a permutation changes the result.
fn compute_weighted_mean(entries: &[f64]) -> f64 {
    let (mut sum, mut weight_sum) = (0.0, 1.0);
    for (index, &entry) in entries.iter().enumerate().filter(|(_, entry)| entry.is_finite()) {
        let weight = f64::from(1 + ((index as u32).wrapping_mul(0x9e37_79b9) >> 24));
        (sum, weight_sum) = (sum + weight * entry, weight_sum + weight);
    }
    sum / weight_sum
}

/// Returns an integer that is ordered as `f64::total_cmp` orders `value`.
fn to_ordered_bits(value: f64) -> u64 {
    if value.is_sign_negative() { !value.to_bits() } else { value.to_bits() | 1 << 63 }
}

#[derive(Clone)]
pub struct IssuedRecord {
    pub round_id: Option<String>,
    /// If the input is unknown, the hash is 0 and the sample is NaN.
    pub input_hash: u64,
    pub input_sample: [f64; SAMPLE_LENGTH],
    /// The prediction, and then the member predictions.
    pub values: Vec<f64>,
}

/// Each record has an index, which increases in the order of issue.
#[derive(Default)]
pub(super) struct IssuedRecords {
    records: BTreeMap<u64, IssuedRecord>,
    next_index: u64,
    indices_by_id: HashMap<String, u64>,
    indices_without_id: BTreeSet<u64>,
    /// Pairs of a key and an index.
    by_hash: BTreeSet<(u64, u64)>,
    by_mean: BTreeSet<(u64, u64)>,
    capacity: usize,
    pub has_evicted: bool,
}

impl IssuedRecords {
    pub fn new(record_length: usize) -> Self {
        Self {
            capacity: (MAX_VALUE_COUNT / record_length).clamp(MIN_RECORD_COUNT, MAX_RECORD_COUNT),
            ..Self::default()
        }
    }

    pub fn from_records(
        record_length: usize,
        records: Vec<IssuedRecord>,
        has_evicted: bool,
    ) -> Result<Self> {
        let mut result = Self { has_evicted, ..Self::new(record_length) };
        for IssuedRecord { round_id, input_hash, input_sample, values } in records {
            if values.len() != record_length
                || round_id.as_deref().is_some_and(|round_id| result.find_by_id(round_id).is_some())
            {
                return Err(Error::invalid_input(
                    "an issued record has the wrong length or a repeated round_id",
                ));
            }
            result.insert_record(
                round_id,
                Fingerprint { hash: input_hash, sample: input_sample },
                values,
            );
        }
        Ok(result)
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn list_records(&self) -> Vec<IssuedRecord> {
        self.records.values().cloned().collect()
    }

    pub fn get_values(&self, index: u64) -> &[f64] {
        &self.records[&index].values
    }

    /// `round_id` must not have a record.
    pub fn insert_record(
        &mut self,
        round_id: Option<String>,
        Fingerprint { hash, sample }: Fingerprint,
        values: Vec<f64>,
    ) {
        let index = self.next_index;
        self.next_index += 1;
        match &round_id {
            Some(round_id) => _ = self.indices_by_id.insert(round_id.clone(), index),
            None => _ = self.indices_without_id.insert(index),
        }
        self.by_hash.insert((hash, index));
        self.by_mean.insert((to_ordered_bits(sample[0]), index));
        self.records.insert(
            index,
            IssuedRecord { round_id, input_hash: hash, input_sample: sample, values },
        );
        if self.indices_without_id.len() > self.capacity
            && let Some(&oldest) = self.indices_without_id.first()
        {
            self.remove_record(oldest);
            self.has_evicted = true;
        }
    }

    pub fn remove_record(&mut self, index: u64) {
        let Some(record) = self.records.remove(&index) else { return };
        match &record.round_id {
            Some(round_id) => _ = self.indices_by_id.remove(round_id),
            None => _ = self.indices_without_id.remove(&index),
        }
        self.by_hash.remove(&(record.input_hash, index));
        self.by_mean.remove(&(to_ordered_bits(record.input_sample[0]), index));
    }

    pub fn find_by_id(&self, round_id: &str) -> Option<u64> {
        self.indices_by_id.get(round_id).copied()
    }

    /// Finds a record of the same input, or else of an input that differs only by rounding.
    pub fn find_by_input(
        &self,
        fingerprint: &Fingerprint,
        prediction: Option<&[f64]>,
    ) -> Option<u64> {
        let equal = self.by_hash.range((fingerprint.hash, 0)..=(fingerprint.hash, u64::MAX));
        self.select_record(equal.map(|&(_, index)| index), prediction).or_else(|| {
            let (sample, tolerances) = (fingerprint.sample, fingerprint.compute_tolerances());
            let [low, high] =
                [sample[0] - tolerances[0], sample[0] + tolerances[0]].map(to_ordered_bits);
            let is_rounding = |index: &u64| {
                let mut entries =
                    self.records[index].input_sample.iter().zip(sample).zip(tolerances);
                entries.all(|((&a, b), tolerance)| {
                    a.total_cmp(&b).is_eq() || (a - b).abs() <= tolerance
                })
            };
            let nearby = self.by_mean.range((low.min(high), 0)..=(high, u64::MAX));
            let mut similar: Vec<u64> =
                nearby.map(|&(_, index)| index).filter(is_rounding).collect();
            similar.sort_unstable();
            self.select_record(similar.into_iter(), prediction)
        })
    }

    /// Returns the oldest of `candidates`, which are in the order of issue. If `prediction` is given,
    /// it returns the newest that equals it, or else the oldest of those that are closest to it.
    /// Without `prediction`, a record with a `round_id` is used only if there is no other.
    fn select_record(
        &self,
        mut candidates: impl DoubleEndedIterator<Item = u64> + Clone,
        prediction: Option<&[f64]>,
    ) -> Option<u64> {
        let Some(prediction) = prediction else {
            return candidates
                .clone()
                .find(|index| self.records[index].round_id.is_none())
                .or_else(|| candidates.next());
        };
        let compute_distance = |index: &u64| -> f64 {
            prediction
                .iter()
                .zip(self.get_values(*index))
                .map(|(a, b)| if a == b { 0.0 } else { (a - b).abs() })
                .sum()
        };
        let newest_equal = candidates.clone().rfind(|index| compute_distance(index) == 0.0);
        newest_equal.or_else(|| {
            candidates.min_by(|a, b| compute_distance(a).total_cmp(&compute_distance(b)))
        })
    }

    /// Finds the oldest record of this prediction, whatever its input was.
    pub fn find_by_prediction(&self, prediction: &[f64]) -> Option<u64> {
        let is_match = |record: &IssuedRecord| {
            prediction.iter().zip(&record.values).all(|(&a, &b)| is_close(a, b))
        };
        self.records.iter().find(|(_, record)| is_match(record)).map(|(&index, _)| index)
    }
}
