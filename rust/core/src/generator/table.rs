//! A user-defined generator, as a piecewise polynomial of degree 7.
//!
//! The cells of u are indexed by the leading bits of x, so a lookup needs no logarithm. The cells
//! of the inverse return ln x and are evenly spaced in ln u. Outside the table, u is extrapolated
//! as a power function.

use std::sync::Arc;

use super::GeneratorFormula;
use crate::simd::{Isa, LANES, Vector, transpose};

/// Each octave of x has 2^`CELL_BITS` cells.
const CELL_BITS: u32 = 5;
const CELLS_PER_OCTAVE: usize = 1 << CELL_BITS;
const DEGREE: usize = LANES - 1;
const FRACTION_BITS: u32 = 52 - CELL_BITS;

/// The coefficients of one polynomial, lowest degree first.
type Cell = [f64; LANES];

/// One end of the table, and the exponent with which u is extrapolated beyond it.
#[derive(Clone, Debug)]
struct TableBoundary {
    x: f64,
    ln_u: f64,
    power: f64,
}

#[derive(Clone, Debug, serde::Deserialize)]
#[serde(try_from = "TableParameters")]
pub struct Table {
    low: TableBoundary,
    high: TableBoundary,
    forward_cells: Arc<[Cell]>,
    inverse_cells: Arc<[Cell]>,
}

#[derive(serde::Deserialize)]
struct TableParameters {
    /// Little-endian float64: the two boundaries, the cells of u, then the cells of its inverse.
    values: serde_bytes::ByteBuf,
    degree: usize,
    cells_per_octave: usize,
}

impl TryFrom<TableParameters> for Table {
    type Error = String;

    fn try_from(parameters: TableParameters) -> Result<Self, String> {
        let TableParameters { values: bytes, degree, cells_per_octave } = parameters;
        if (degree, cells_per_octave) != (DEGREE, CELLS_PER_OCTAVE) {
            return Err(format!(
                "a generator table must have degree={DEGREE} and \
                 cells_per_octave={CELLS_PER_OCTAVE}, \
                 got degree={degree} and cells_per_octave={cells_per_octave}"
            ));
        }
        let describe_corruption = || {
            format!(
                "the generator table is corrupt: its {} bytes do not hold 2 boundaries and the \
                 cells between them",
                bytes.len()
            )
        };
        let values: Vec<f64> =
            bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect();
        let (boundaries, cells) =
            values.split_first_chunk::<6>().ok_or_else(describe_corruption)?;
        let [low, high] = [0, 3].map(|i| TableBoundary {
            x: boundaries[i],
            ln_u: boundaries[i + 1],
            power: boundaries[i + 2],
        });
        let forward_count = high.x.to_bits().saturating_sub(low.x.to_bits()) >> FRACTION_BITS;
        match cells.as_chunks().0.split_at_checked(forward_count as usize) {
            Some((forward_cells @ [_, ..], inverse_cells @ [_, ..])) => Ok(Self {
                low,
                high,
                forward_cells: forward_cells.into(),
                inverse_cells: inverse_cells.into(),
            }),
            _ => Err(describe_corruption()),
        }
    }
}

/// Returns each lane's polynomial and its derivative at t in [0, 1]. The low 32 bits of a lane of
/// `index` hold the cell index.
#[inline(always)]
fn evaluate_cells<S: Isa>(
    cells: &[Cell],
    index: Vector<S>,
    t: Vector<S>,
) -> (Vector<S>, Vector<S>) {
    let mut derivatives = [Vector::zero(); 4];
    let value = Vector::from_subvectors(
        #[inline(always)]
        |subvector_index| {
            let (mut rows, t) = ([Vector::zero(); LANES], t.get_subvector(subvector_index));
            for (row, index) in rows.iter_mut().zip(index.get_subvector(subvector_index).lanes()) {
                *row = Vector::new(cells[(index.to_bits() as u32 as usize).min(cells.len() - 1)]);
            }
            let coefficients = transpose(rows);
            let mut value = coefficients[LANES - 1];
            for i in (0..LANES - 1).rev() {
                derivatives[subvector_index] = derivatives[subvector_index].mul_add(t, value);
                value = value.mul_add(t, coefficients[i]);
            }
            value
        },
    );
    (
        value,
        Vector::from_subvectors(
            #[inline(always)]
            |subvector_index| derivatives[subvector_index],
        ),
    )
}

impl Table {
    /// Returns u(x) and x·u′(x), for x inside the table.
    #[inline(always)]
    fn interpolate<S: Isa>(&self, x: Vector<S>) -> (Vector<S>, Vector<S>) {
        const ONE_BITS: u64 = 1.0_f64.to_bits();
        let first_cell = self.low.x.to_bits() >> FRACTION_BITS;
        let index = x.map_bits(
            #[inline(always)]
            |bits| (bits >> FRACTION_BITS) - first_cell,
        );
        let position = x.map_bits(
            #[inline(always)]
            |bits| (bits & ((1_u64 << 52) - 1)) | ONE_BITS,
        ) * CELLS_PER_OCTAVE as f64;
        let (value, derivative) =
            evaluate_cells(&self.forward_cells, index, position - position.floor());
        (value, derivative * position)
    }

    /// Returns ln u(x) and the elasticity, for x outside the table.
    #[inline(always)]
    fn extrapolate<S: Isa>(&self, x: Vector<S>) -> (Vector<S>, Vector<S>) {
        let (low, high, is_below) = (&self.low, &self.high, x.lt(self.low.x));
        let power = is_below.select(low.power, high.power);
        let ln_ratio = (x / is_below.select(low.x, high.x)).ln();
        (ln_ratio.mul_add(power, is_below.select(low.ln_u, high.ln_u)), power)
    }
}

impl GeneratorFormula for Table {
    #[inline(always)]
    fn compute_value<S: Isa>(&self, x: Vector<S>) -> Vector<S> {
        let is_in_table = x.ge(self.low.x) & x.lt(self.high.x);
        let value = self.interpolate(x).0;
        if is_in_table.all() {
            value
        } else {
            is_in_table.select(value, self.extrapolate(x).0.exp())
        }
    }

    #[inline(always)]
    fn compute_ln_value<S: Isa>(&self, x: Vector<S>) -> (Vector<S>, Vector<S>) {
        let is_in_table = x.ge(self.low.x) & x.lt(self.high.x);
        let ((value, scaled_derivative), (ln_u, power)) =
            (self.interpolate(x), self.extrapolate(x));
        (is_in_table.select(value.ln(), ln_u), is_in_table.select(scaled_derivative / value, power))
    }

    #[inline(always)]
    fn compute_ln_inverse<S: Isa>(
        &self,
        z: Vector<S>,
        _guess: Vector<S>,
    ) -> (Vector<S>, Vector<S>) {
        let (low, high, cell_count) = (&self.low, &self.high, self.inverse_cells.len() as f64);
        let cells_per_unit = cell_count / (high.ln_u - low.ln_u);
        let clamped = z.clamp(low.ln_u, high.ln_u);
        let position = (clamped - low.ln_u) * cells_per_unit;
        let cell = position.floor().min(cell_count - 1.0);
        // The low bits of 2⁵² + n are n.
        let (ln_x, derivative) =
            evaluate_cells(&self.inverse_cells, cell + (1_u64 << 52) as f64, position - cell);
        let inverse_power = z.lt(low.ln_u).select(1.0 / low.power, 1.0 / high.power);
        let derivative = z.eq(clamped).select(derivative * cells_per_unit, inverse_power);
        ((z - clamped).mul_add(inverse_power, ln_x).exp(), 1.0 / derivative)
    }
}
