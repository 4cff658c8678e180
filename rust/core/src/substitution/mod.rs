//! The minimax substitution, as one root search for every loss and generator.
//!
//! Outcome k has a loss budget bₖ. Each loss decides in closed form whether some prediction
//! satisfies all budgets. The budgets increase with a scalar s, so the minimax prediction is at the
//! root of a decreasing function of s, which a bracketed Newton search finds.

mod budgets;
mod game;
mod newton;

use crate::array::ForecastLayout;
use crate::generator::{Dual, Generator};
use crate::simd::{
    Isa, Mask, Reduction, Vector, as_scalars, as_scalars_mut, ensure_length, kernel,
};

use newton::{BudgetCurve, find_root};

pub(crate) use budgets::Budgets;
pub(crate) use game::{DirectSolver, Game, IntervalBounds, Minimax, Solver};

/// A budget that counts as infinite but does not overflow in arithmetic.
pub(crate) const MAX_BUDGET: f64 = 1e300;
/// A relative excess of at most this value is attributed to rounding, and does not raise c above 1.
pub(crate) const C_TOLERANCE: f64 = 1e-12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SubstitutionMethod {
    /// Minimizes c subject to u(loss) ≤ c·Ψ for every outcome.
    Ratio,
    /// Minimizes d subject to u(loss) ≤ Ψ + d for every outcome.
    Difference,
    /// The weighted mean of the forecasts.
    Mean,
    /// The weighted mean, for a loss and rate at which it is known to satisfy c = 1.
    BayesMixture,
}

impl SubstitutionMethod {
    pub fn uses_search(self) -> bool {
        matches!(self, Self::Ratio | Self::Difference)
    }
}

#[inline(always)]
pub(crate) fn compute_dual_sqrt<S: Isa>(x: Dual<S>) -> Dual<S> {
    let value = x.value.sqrt();
    Dual::new(value, value.gt(0.0).select(x.derivative / (2.0 * value), 0.0))
}

/// A game under a generator, and the lane layout of its columns.
#[derive(Clone, Copy)]
pub(crate) struct SubstitutionProblem<'a, S: Isa> {
    pub generator: &'a dyn Generator<S>,
    pub layout: ForecastLayout,
    pub game: &'a dyn Game<S>,
    pub bounds: IntervalBounds,
    pub reduction: Reduction,
}

/// The scratch buffers of the substitution.
#[derive(Clone)]
pub(crate) struct SubstitutionSolver<S: Isa> {
    /// The pseudo-prediction ψ, with its two smallest entries first.
    rows: Vec<Vector<S>>,
    /// The unnormalized prediction, in the same order.
    masses: Vec<Vector<S>>,
    /// The remaining buffers serve budgets that are nonlinear in s. An offset is the logarithm of
    /// the part of a row's cost that does not depend on s, and a target is ln u(budget).
    ln_offsets: Vec<Dual<S>>,
    ln_targets: Vec<Dual<S>>,
    budgets: Vec<Dual<S>>,
}

impl<S: Isa> SubstitutionSolver<S> {
    pub fn new() -> Self {
        let [ln_offsets, ln_targets, budgets] = [const { Vec::new() }; 3];
        Self { rows: Vec::new(), masses: Vec::new(), ln_offsets, ln_targets, budgets }
    }

    /// Writes the prediction for `psi`, in the layout of `psi`, and returns its c. Padding lanes of
    /// `psi` must be infinite.
    #[inline(never)]
    pub fn solve(
        &mut self,
        problem: &SubstitutionProblem<S>,
        minimax: &dyn Minimax<S>,
        method: SubstitutionMethod,
        psi: &[Vector<S>],
        prediction: &mut [Vector<S>],
    ) -> Vector<S> {
        kernel!({
            let SubstitutionProblem { generator, layout, bounds, .. } = *problem;
            let (reduction, power) = (problem.reduction.specialize::<S>(), generator.get_power());
            let source_indices = self.move_smallest_first(reduction, psi);
            let row_count = if problem.game.count_columns(layout.get_forecast_width()) == 2 {
                2
            } else {
                self.rows.len()
            };
            let (smallest, second_smallest) = (self.rows[0], self.rows[1]);
            // With fewer than two finite entries the prediction needs no search.
            let has_two_finite = second_smallest.lt(MAX_BUDGET);
            let needs_search = method == SubstitutionMethod::Ratio
                || power != Some(1.0)
                || !minimax.is_shift_invariant();
            let mut masses = std::mem::take(&mut self.masses);
            let sorted_masses = ensure_length(&mut masses, self.rows.len());
            let mut curve = BudgetCurve::new(self, row_count, problem, method);
            let order = curve.order;
            let s =
                find_root(&mut curve, minimax, &bounds, has_two_finite & Mask::splat(needs_search));
            minimax.write_minimizer(&curve.get_root_budgets(), &mut sorted_masses[..row_count]);
            sorted_masses[row_count..].fill(Vector::zero());
            swap_with_leading_row(sorted_masses, reduction, 1, source_indices[1]);
            swap_with_leading_row(sorted_masses, reduction, 0, source_indices[0]);
            let leading_count = sorted_masses.len() - prediction.len();
            normalize_masses(
                reduction,
                layout.get_forecast_width(),
                &mut sorted_masses[leading_count..],
                prediction,
            );
            self.masses = masses;
            if problem.game.is_interval() {
                let upper_mass = if reduction == Reduction::Horizontal {
                    as_scalars(prediction)[1].into()
                } else {
                    prediction[1]
                };
                prediction[0] = upper_mass.mul_add(bounds[1] - bounds[0], bounds[0]).min(bounds[1]);
            }
            if method == SubstitutionMethod::Difference {
                return self.compute_required_c(problem, psi, prediction);
            }
            let c = if let Some(p) = power { s.pow(p) } else { (s.ln() * order).exp() };
            let degenerate_c = (smallest.gt(0.0) & smallest.lt(MAX_BUDGET)).select(0.0, 1.0);
            has_two_finite.select(s.gt(1e290).select(f64::INFINITY, c), degenerate_c)
        })
    }

    /// Returns the c of any prediction: the maximum of u(loss)/u(ψ) over the columns.
    #[inline(never)]
    pub fn compute_required_c(
        &mut self,
        problem: &SubstitutionProblem<S>,
        psi: &[Vector<S>],
        prediction: &[Vector<S>],
    ) -> Vector<S> {
        kernel!({
            let SubstitutionProblem { generator, layout, game, bounds, reduction } = *problem;
            let column_count = game.count_columns(layout.get_forecast_width());
            let losses = if layout.has_classes_in_lanes() {
                let losses = ensure_length(&mut self.rows, psi.len());
                game.write_loss_table(prediction, layout.get_forecast_width(), bounds, losses);
                losses
            } else {
                let (losses, group) =
                    ensure_length(&mut self.rows, column_count + layout.get_forecast_width())
                        .split_at_mut(column_count);
                for (index, entry) in group.iter_mut().enumerate() {
                    *entry = if reduction == Reduction::Horizontal {
                        as_scalars(prediction)[index].into()
                    } else {
                        prediction[index]
                    };
                }
                game.write_loss_table(group, layout.get_forecast_width(), bounds, losses);
                if reduction == Reduction::Horizontal {
                    for index in 0..psi.len() * S::LANES {
                        let loss = if index < column_count { losses[index].first() } else { 0.0 };
                        as_scalars_mut(losses)[index] = loss;
                    }
                }
                losses
            };
            let (losses, power) = (&losses[..psi.len()], generator.get_power());
            self.ln_offsets.resize(psi.len(), Dual::new(0.0, 0.0));
            self.ln_targets.resize(psi.len(), Dual::new(0.0, 0.0));
            if power.is_none() {
                generator.ln_apply(losses, &mut self.ln_offsets);
                generator.ln_apply(psi, &mut self.ln_targets);
            }
            let (mut max_ratio, mut max_loss) = (Vector::zero(), Vector::zero());
            // Rounding limits how close a prediction can be to a vertex or a bound.
            if matches!(game.get_solver(), Solver::Search(minimax) if minimax.is_bounded()) {
                for &loss in losses {
                    max_loss = max_loss.max(loss);
                }
            }
            let tolerance = reduction.reduce_max(max_loss) * C_TOLERANCE;
            for (index, (&loss, &psi)) in losses.iter().zip(psi).enumerate() {
                let ratio = match power {
                    Some(_) => loss / psi,
                    None => (self.ln_offsets[index].value - self.ln_targets[index].value).exp(),
                };
                let ratio = (loss.ge(psi) & (loss - psi).le(tolerance)).select(1.0, ratio);
                max_ratio = max_ratio.max(psi.lt(MAX_BUDGET).select(ratio, 0.0));
            }
            reduction.reduce_max(max_ratio).pow(power.unwrap_or(1.0))
        })
    }

    /// Copies `psi` to `rows` with the two smallest entries first, and returns their source
    /// indices. Under a horizontal reduction, two extra leading rows receive them.
    #[inline(always)]
    fn move_smallest_first(&mut self, reduction: Reduction, psi: &[Vector<S>]) -> [Vector<S>; 2] {
        let leading_count = if reduction == Reduction::Horizontal { 2 } else { 0 };
        self.rows.resize(leading_count + psi.len(), Vector::zero());
        let (leading, other_rows) = self.rows.split_at_mut(leading_count);
        leading.fill(f64::INFINITY.into());
        let (mut smallest, mut second_smallest) =
            (Vector::splat(f64::INFINITY), Vector::splat(f64::INFINITY));
        for (row, &entry) in other_rows.iter_mut().zip(psi) {
            (*row, smallest, second_smallest) =
                (entry, smallest.min(entry), second_smallest.min(smallest.max(entry)));
        }
        let mut source_indices = [Vector::zero(); 2];
        for (leading_index, source_index) in source_indices.iter_mut().enumerate() {
            if reduction == Reduction::Horizontal {
                let min_value = smallest.reduce_min();
                let lane = smallest.eq(min_value).first_true().unwrap_or(0);
                smallest = Mask::only(lane).select(second_smallest, smallest);
                let row = self.rows[2..]
                    .iter()
                    .position(|row| as_scalars(std::slice::from_ref(row))[lane] == min_value);
                *source_index = Vector::splat(((2 + row.unwrap_or(0)) * S::LANES + lane) as f64);
            } else {
                for (index, entry) in self.rows.iter().enumerate().skip(leading_index).rev() {
                    *source_index = entry
                        .eq([smallest, second_smallest][leading_index])
                        .select(index as f64, *source_index);
                }
            }
            swap_with_leading_row(&mut self.rows, reduction, leading_index, *source_index);
        }
        source_indices
    }
}

/// Swaps the row at `leading_index` with the entry at `source_index`.
#[inline(always)]
fn swap_with_leading_row<S: Isa>(
    rows: &mut [Vector<S>],
    reduction: Reduction,
    leading_index: usize,
    source_index: Vector<S>,
) {
    let leading = rows[leading_index];
    let mut source_value = leading;
    if reduction == Reduction::Horizontal {
        let (row, lane) =
            (source_index.first() as usize / S::LANES, source_index.first() as usize % S::LANES);
        source_value = as_scalars(&rows[row..])[lane].into();
        rows[row] = Mask::only(lane).select(leading, rows[row]);
    } else {
        for (index, entry) in rows.iter_mut().enumerate().skip(leading_index + 1) {
            let is_source = source_index.eq(index as f64);
            (source_value, *entry) =
                (is_source.select(*entry, source_value), is_source.select(leading, *entry));
        }
    }
    rows[leading_index] = source_value;
}

/// Scales `masses` to sum to 1. An interval game has a forecast width of 1 but two masses.
#[inline(always)]
fn normalize_masses<S: Isa>(
    reduction: Reduction,
    forecast_width: usize,
    masses: &mut [Vector<S>],
    output: &mut [Vector<S>],
) {
    if let (Reduction::Horizontal, [full_vectors @ .., last]) = (reduction, &mut *masses) {
        *last =
            Mask::first(forecast_width.max(2) - full_vectors.len() * S::LANES).select(*last, 0.0);
    }
    let mut mass_sum = Vector::zero();
    for &mass in &*masses {
        mass_sum += mass;
    }
    let mass_sum = reduction.sum(mass_sum);
    for (&mass, output) in masses.iter().zip(output) {
        *output = mass / mass_sum;
    }
}
