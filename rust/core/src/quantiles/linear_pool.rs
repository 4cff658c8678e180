//! The linear pool of quantile forecasts: the quantiles of a weighted mixture of distributions.
//!
//! A component's quantile function is linear in the normal score z = Φ⁻¹(τ), between its levels and
//! beyond them, so a normal distribution is represented exactly. Equal quantiles form an atom (a
//! point mass), which includes the tail if they are the outermost. The lanes are eight levels.

use crate::simd::{Isa, LANES, MAX_NORMAL_SCORE, Mask, Vector, kernel};

/// The root search stops when the CDF is within this fraction of the level.
const LEVEL_TOLERANCE: f64 = 1e-13;
/// More than bisection needs to reduce the range of f64 to one value.
const MAX_ITERATION_COUNT: usize = 5000;

/// At least two increasing levels. Each array is padded to full vectors with its last entry.
pub(crate) struct LevelGrid {
    pub level_count: usize,
    pub levels: Vec<[f64; LANES]>,
    /// Φ⁻¹ of the levels, and the normal density there.
    scores: Vec<[f64; LANES]>,
    densities: Vec<[f64; LANES]>,
}

impl LevelGrid {
    #[inline(never)]
    pub fn new<S: Isa>(levels: &[f64]) -> Self {
        let (level_count, levels) = (levels.len(), pad_levels(levels));
        let (mut scores, mut densities) = (levels.clone(), levels.clone());
        kernel!({
            for (scores, densities) in scores.iter_mut().zip(&mut densities) {
                let score = Vector::<S>::new(*scores).compute_normal_score();
                *scores = score.lanes();
                *densities = score.abs().compute_normal_tail().1.lanes();
            }
            Self { level_count, levels, scores, densities }
        })
    }

    /// Returns 1/density at `level_index`, from the difference of the adjacent `quantiles`.
    fn estimate_inverse_density(&self, quantiles: &[f64], level_index: usize) -> f64 {
        let scores = self.scores.as_flattened();
        let (low, high) = (level_index.max(1) - 1, (level_index + 1).min(self.level_count - 1));
        let density = self.densities.as_flattened()[level_index];
        let estimate =
            (quantiles[high] - quantiles[low]) / ((scores[high] - scores[low]) * density);
        if estimate.is_finite() { estimate.abs() } else { 0.0 }
    }
}

/// Returns full vectors of `values`, the last of which repeats the last value.
pub(crate) fn pad_levels(values: &[f64]) -> Vec<[f64; LANES]> {
    let pad_block = |block: &[f64]| std::array::from_fn(|lane| block[lane.min(block.len() - 1)]);
    values.chunks(LANES).map(pad_block).collect()
}

/// From `start` to the next segment, the normal score of x is `score` + `slope`·(x − `start`).
/// The first segment of a component extends downward from `start` instead.
#[derive(Clone, Copy)]
struct Segment {
    start: f64,
    score: f64,
    slope: f64,
}

/// `mass` includes the component's weight.
struct Atom {
    location: f64,
    mass: f64,
}

/// The mixture's CDF at x, its limit from the left, and its first two derivatives from the right.
struct CdfValue<S: Isa> {
    cdf: Vector<S>,
    left_limit: Vector<S>,
    density: Vector<S>,
    curvature: Vector<S>,
}

/// A mixture. Its buffers are reused after `clear`.
pub(crate) struct LinearPool<'a> {
    grid: &'a LevelGrid,
    weights: Vec<f64>,
    /// Shape (components, levels + 1).
    segments: Vec<Segment>,
    atoms: Vec<Atom>,
    /// The sorted quantiles of the last component.
    quantiles: Vec<f64>,
    /// By level, over the components: the minimum, the maximum and the weighted mean.
    statistics: [Vec<[f64; LANES]>; 3],
}

impl<'a> LinearPool<'a> {
    pub fn new(grid: &'a LevelGrid) -> Self {
        let mut pool = Self {
            grid,
            weights: Vec::new(),
            segments: Vec::new(),
            atoms: Vec::new(),
            quantiles: vec![0.0; grid.level_count],
            statistics: std::array::from_fn(|_| grid.levels.clone()),
        };
        pool.clear();
        pool
    }

    pub fn clear(&mut self) {
        self.weights.clear();
        self.segments.clear();
        self.atoms.clear();
        for (values, initial) in self.statistics.iter_mut().zip([f64::MAX, f64::MIN, 0.0]) {
            values.as_flattened_mut().fill(initial);
        }
    }

    /// Adds the component whose finite quantile at each level index is `get_quantile(index)`.
    /// Crossing quantiles are sorted. The weights of all components must sum to 1.
    #[inline(always)]
    pub fn add_component(&mut self, weight: f64, get_quantile: impl Fn(usize) -> f64) {
        if weight > 0.0 {
            for (index, quantile) in self.quantiles.iter_mut().enumerate() {
                *quantile = get_quantile(index);
            }
            self.append_segments(weight);
        }
    }

    #[inline(never)]
    fn append_segments(&mut self, weight: f64) {
        if !self.quantiles.is_sorted() {
            self.quantiles.sort_unstable_by(f64::total_cmp);
        }
        let (quantiles, last) = (&self.quantiles[..], self.quantiles.len() - 1);
        let (levels, scores) = (self.grid.levels.as_flattened(), self.grid.scores.as_flattened());
        let [minima, maxima, means] = self.statistics.each_mut().map(|v| v.as_flattened_mut());
        for (((&quantile, min), max), mean) in quantiles.iter().zip(minima).zip(maxima).zip(means) {
            *min = if quantile < *min { quantile } else { *min };
            *max = if quantile > *max { quantile } else { *max };
            *mean += weight * quantile;
        }
        let build_segment = |index: usize, low: usize, tail_score: f64| {
            let (start, width) = (quantiles[index], quantiles[low + 1] - quantiles[low]);
            if width < f64::MIN_POSITIVE {
                return Segment { start, score: tail_score, slope: 0.0 };
            }
            let slope = ((scores[low + 1] - scores[low]) / width).min(f64::MAX);
            Segment { start, score: scores[index], slope }
        };
        self.weights.push(weight);
        self.segments.push(build_segment(0, 0, -MAX_NORMAL_SCORE));
        self.segments.extend((0..last).map(|index| build_segment(index, index, scores[index])));
        self.segments.push(build_segment(last, last - 1, MAX_NORMAL_SCORE));
        for index in (0..last).filter(|&index| quantiles[index] == quantiles[index + 1]) {
            let low = if index == 0 { 0.0 } else { levels[index] };
            let high = if index + 1 == last { 1.0 } else { levels[index + 1] };
            let (location, mass) = (quantiles[index], weight * (high - low));
            match self.atoms.last_mut() {
                Some(atom) if atom.location == location => atom.mass += mass,
                _ => self.atoms.push(Atom { location, mass }),
            }
        }
    }

    #[inline(never)]
    fn evaluate_cdf<S: Isa>(&self, x: &Vector<S>) -> CdfValue<S> {
        kernel!({
            let (x, zero) = (*x, Vector::zero());
            let (min_x, max_x) = (x.reduce_min(), x.reduce_max());
            let (mut cdf, mut density, mut curvature, mut mass) = (zero, zero, zero, zero);
            let components = self.segments.chunks_exact(self.grid.level_count + 1);
            for (segments, &weight) in components.zip(&self.weights) {
                let first = segments[1..].partition_point(|segment| segment.start <= min_x);
                let (mut start, mut score, mut slope) = (
                    Vector::splat(segments[first].start),
                    Vector::splat(segments[first].score),
                    Vector::splat(segments[first].slope),
                );
                for segment in &segments[first + 1..] {
                    if segment.start > max_x {
                        break;
                    }
                    let is_reached = x.ge(segment.start);
                    start = is_reached.select(segment.start, start);
                    score = is_reached.select(segment.score, score);
                    slope = is_reached.select(segment.slope, slope);
                }
                let score = (x - start).mul_add(slope, score);
                let is_inside = score.abs().lt(MAX_NORMAL_SCORE);
                let (tail, normal_density) =
                    is_inside.select(score.abs(), MAX_NORMAL_SCORE).compute_normal_tail();
                cdf = score.lt(0.0).select(tail, 1.0 - tail).mul_add(weight, cdf);
                let term = is_inside.select(normal_density * weight * slope, 0.0);
                density += term;
                curvature = (term * slope).mul_add(-score, curvature);
            }
            for atom in &self.atoms {
                mass += x.eq(atom.location).select(atom.mass, 0.0);
            }
            CdfValue { cdf, left_limit: cdf - mass, density, curvature }
        })
    }

    /// Returns the atom in the open interval (`low`, `high`) that is nearest to `target`, or
    /// `target` if there is none.
    #[inline(always)]
    fn snap_to_atom<S: Isa>(
        &self,
        target: Vector<S>,
        low: Vector<S>,
        high: Vector<S>,
    ) -> Vector<S> {
        let (mut nearest, mut min_distance) = (target, Vector::splat(f64::INFINITY));
        for &Atom { location, .. } in &self.atoms {
            let distance = (target - location).abs();
            let is_nearer = low.lt(location) & high.gt(location) & distance.lt(min_distance);
            nearest = is_nearer.select(location, nearest);
            min_distance = is_nearer.select(distance, min_distance);
        }
        nearest
    }

    /// Returns the quantiles at eight levels, by Halley's method with bisection as a safeguard.
    /// A step stops at an atom, so that a root inside a jump of the CDF is exact.
    #[inline(always)]
    fn find_roots<S: Isa>(&self, block_index: usize) -> Vector<S> {
        let level = Vector::<S>::new(self.grid.levels[block_index]);
        // The mixture's quantile lies between those of its components.
        let min = Vector::new(self.statistics[0][block_index]);
        let max = Vector::new(self.statistics[1][block_index]);
        let is_level = Mask::first(self.grid.level_count - block_index * LANES);
        let mean = Vector::new(self.statistics[2][block_index]).clamp(min, max);
        let mut x = is_level.select(mean, mean.first());
        // The bracket is open, and there may be an atom at `min` or `max`.
        let mut low = (min - compute_resolution(min)).max(f64::MIN);
        let mut high = (max + compute_resolution(max)).min(f64::MAX);
        let mut is_active = is_level & min.lt(max);
        let mut step_lengths = [Vector::splat(f64::INFINITY); 2];
        for _ in 0..MAX_ITERATION_COUNT {
            if !is_active.any() {
                break;
            }
            let value = self.evaluate_cdf(&x);
            let residual = level - level.clamp(value.left_limit, value.cdf);
            let (is_below, resolution) = (residual.gt(0.0), compute_resolution(x));
            (low, high) = (is_below.select(x, low), is_below.select(high, x));
            is_active = is_active
                & residual.abs().gt(level * LEVEL_TOLERANCE)
                & (high - low).gt(resolution * 2.0);
            let newton_step = residual / value.density;
            let correction = newton_step * value.curvature / value.density * 0.5;
            let correction = correction.abs().lt(0.5).select(correction, 0.0);
            let length = (newton_step / (correction + 1.0)).abs().max(resolution);
            let target = x + is_below.select(length, -length);
            let is_accepted = target.gt(low) & target.lt(high) & length.lt(step_lengths[0] * 0.5);
            let next = self.snap_to_atom(
                is_accepted.select(target, low * 0.5 + high * 0.5),
                is_accepted.select(x.min(target), low),
                is_accepted.select(x.max(target), high),
            );
            step_lengths = [step_lengths[1], (next - x).abs()];
            x = is_active.select(next, x);
        }
        x.clamp(min, max)
    }

    /// Writes the mixture's quantiles, in increasing order. Where its CDF equals a level on a whole
    /// interval, the result is a point of that interval. There must be at least one component.
    #[inline(never)]
    pub fn write_quantiles<S: Isa>(&self, output: &mut [f64]) {
        kernel!({
            for (block_index, block) in output.chunks_mut(LANES).enumerate() {
                self.find_roots::<S>(block_index).store(block);
            }
            for index in 1..output.len() {
                output[index] = output[index].max(output[index - 1]);
            }
        });
    }

    /// Writes each expert's cost on the tangent at `prediction`, on which the pool's own cost is 0.
    /// `gradient` is that of the cost with respect to `prediction`.
    ///
    /// Moving weight to an expert with the CDF F moves the quantile q at level τ by
    /// (τ − F(q))/density. The density is estimated from `prediction`, which keeps the cost bounded
    /// between separate modes, and needs no weights when an outcome is late.
    #[inline(never)]
    pub fn linearize_costs<S: Isa>(
        &mut self,
        prediction: &[f64],
        gradient: &[f64],
        get_quantile: &dyn Fn(usize, usize) -> f64,
        costs: &mut [f64],
    ) {
        let grid = self.grid;
        let mut factors = vec![[0.0; LANES]; grid.levels.len()];
        for (index, derivative) in gradient.iter().enumerate() {
            factors.as_flattened_mut()[index] =
                derivative * grid.estimate_inverse_density(prediction, index);
        }
        let prediction = pad_levels(prediction);
        kernel!({
            for (expert, cost) in costs.iter_mut().enumerate() {
                self.clear();
                self.add_component(1.0, |index| get_quantile(expert, index));
                let mut sum = Vector::<S>::zero();
                for ((&level, &x), &factor) in grid.levels.iter().zip(&prediction).zip(&factors) {
                    let (level, value) = (Vector::new(level), self.evaluate_cdf(&Vector::new(x)));
                    let residual = level - level.clamp(value.left_limit, value.cdf);
                    // A self-tuned rate would amplify the error of the root search.
                    let is_significant = residual.abs().gt(10.0 * LEVEL_TOLERANCE);
                    sum += is_significant.select(residual * Vector::new(factor), 0.0);
                }
                *cost = sum.sum();
            }
        });
    }
}

/// Returns a step that is long enough to change `x`.
#[inline(always)]
fn compute_resolution<S: Isa>(x: Vector<S>) -> Vector<S> {
    x.abs().mul_add(f64::EPSILON, f64::MIN_POSITIVE)
}
