//! Generators: the increasing function u that maps a loss to its cost.
//!
//! Besides u and its inverse, a generator provides ln u and the inverse of that. The substitution
//! uses these to stay accurate where u would underflow or overflow.

mod exponential;
mod focal;
mod power;
mod table;

use std::sync::Arc;

use serde::Deserialize;

use crate::simd::{Isa, Vector, kernel};

macro_rules! register_generators {
    ($($name:ident($formula:ty),)*) => {
        /// A generator and its parameters, tagged by `name` in snake case. Cloning is cheap.
        #[derive(Clone, Debug, Deserialize)]
        #[serde(tag = "name", rename_all = "snake_case")]
        pub enum GeneratorSpec {
            $($name($formula),)*
        }

        impl GeneratorSpec {
            pub(crate) fn build_generator<S: Isa>(&self) -> Arc<dyn Generator<S>> {
                match self {
                    $(Self::$name(formula) => Arc::new(formula.clone()),)*
                }
            }
        }
    };
}

// One line per generator.
register_generators! {
    Power(power::Power),
    Focal(focal::Focal),
    Exponential(exponential::Exponential),
    Table(table::Table),
}

impl GeneratorSpec {
    /// u(x) = x, the generator of the ordinary sum.
    pub const IDENTITY: Self = Self::Power(power::Power { p: 1.0 });
}

/// A value and its derivative with respect to a variable that the caller chooses.
#[derive(Clone, Copy)]
pub(crate) struct Dual<S: Isa> {
    pub value: Vector<S>,
    pub derivative: Vector<S>,
}

impl<S: Isa> Dual<S> {
    #[inline(always)]
    pub fn new(value: impl Into<Vector<S>>, derivative: impl Into<Vector<S>>) -> Self {
        Self { value: value.into(), derivative: derivative.into() }
    }
}

/// The formulas of one generator. The elasticity is d ln u / d ln x.
trait GeneratorFormula: Send + Sync {
    fn compute_value<S: Isa>(&self, x: Vector<S>) -> Vector<S>;

    /// Returns ln u(x) and the elasticity at x.
    fn compute_ln_value<S: Isa>(&self, x: Vector<S>) -> (Vector<S>, Vector<S>);

    /// Returns the x with ln u(x) = z, and the elasticity there. `guess` estimates x, or is NaN.
    fn compute_ln_inverse<S: Isa>(&self, z: Vector<S>, guess: Vector<S>) -> (Vector<S>, Vector<S>);

    #[inline(always)]
    fn compute_inverse<S: Isa>(&self, y: Vector<S>) -> Vector<S> {
        self.compute_ln_inverse(y.ln(), f64::NAN.into()).0
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(&self, x: Vector<S>) -> Vector<S> {
        let x = Vector::splat(1e-300).max(x);
        let (z, elasticity) = self.compute_ln_value(x);
        elasticity * (z - x.ln()).exp()
    }

    /// Returns p if u(x) = xᵖ.
    fn get_power(&self) -> Option<f64> {
        None
    }
}

/// A generator on slices of vectors.
pub(crate) trait Generator<S: Isa>: Send + Sync {
    /// Replaces each x by u(x).
    fn apply(&self, x: &mut [Vector<S>]);
    /// Replaces each y by u⁻¹(y).
    fn invert(&self, y: &mut [Vector<S>]);
    /// Replaces each x by u′(x).
    fn differentiate(&self, x: &mut [Vector<S>]);
    /// Writes ln u(x) as the value, and the elasticity as the derivative.
    fn ln_apply(&self, x: &[Vector<S>], output: &mut [Dual<S>]);
    /// Solves ln u(x) = z. On entry the values of `x` are initial guesses, or NaN.
    fn ln_invert(&self, z: &[Dual<S>], x: &mut [Dual<S>]);
    fn get_power(&self) -> Option<f64>;
}

impl<S: Isa, F: GeneratorFormula> Generator<S> for F {
    fn apply(&self, x: &mut [Vector<S>]) {
        kernel!({
            match GeneratorFormula::get_power(self) {
                Some(1.0) => {}
                Some(2.0) => {
                    for x in x {
                        *x *= *x;
                    }
                }
                _ => {
                    for x in x {
                        *x = self.compute_value(*x);
                    }
                }
            }
        });
    }

    fn invert(&self, y: &mut [Vector<S>]) {
        kernel!({
            if GeneratorFormula::get_power(self) != Some(1.0) {
                for y in y {
                    *y = self.compute_inverse(*y);
                }
            }
        });
    }

    fn differentiate(&self, x: &mut [Vector<S>]) {
        kernel!({
            for x in x {
                *x = self.compute_derivative(*x);
            }
        });
    }

    fn ln_apply(&self, x: &[Vector<S>], output: &mut [Dual<S>]) {
        kernel!({
            for (&x, output) in x.iter().zip(output) {
                (output.value, output.derivative) = self.compute_ln_value(x);
            }
        });
    }

    fn ln_invert(&self, z: &[Dual<S>], x: &mut [Dual<S>]) {
        kernel!({
            for (z, x) in z.iter().zip(x) {
                let (value, elasticity) = self.compute_ln_inverse(z.value, x.value);
                let is_positive_finite = value.gt(0.0) & value.lt(f64::INFINITY);
                *x = Dual::new(
                    value,
                    is_positive_finite.select(z.derivative * value / elasticity, 0.0),
                );
            }
        });
    }

    fn get_power(&self) -> Option<f64> {
        GeneratorFormula::get_power(self)
    }
}
