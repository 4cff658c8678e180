//! Rules that turn past regrets into weights.
//!
//! A rule is a formula on named fields. Its weights are not normalized, and each is proportional
//! to the expert's prior. All values are vectors, so one formula serves both lane axes; a rare
//! case is written as `if mask.any() { value = mask.select(..) }`, so that no learner affects
//! another.

mod boa;
mod cost_ratio;
mod feedback;
pub(crate) mod hedge;
mod mean;
mod mlewa;
mod mlpol;
mod mlprod;
mod normalhedge;
mod ogd;
mod weights;

use serde::Deserialize;

use crate::loss::MAX_COST;
use crate::simd::{Isa, LaneAxis, Mask, Vector};
use crate::state::FieldSet;

pub(crate) use {
    boa::Boa, cost_ratio::CostRatio, feedback::Feedback, hedge::Hedge, mean::Mean, mlpol::MlPol,
};

macro_rules! register_rules {
    ($($name:literal => $module:ident::$rule:ident,)*) => {
        /// A rule's name and hyperparameters.
        #[derive(Clone, Debug, Deserialize)]
        #[serde(tag = "name")]
        pub enum WeightRuleSpec {
            $(#[serde(rename = $name)] $rule($module::$rule),)*
        }

        impl WeightRuleSpec {
            pub(crate) fn visit_rule<V: RuleVisitor>(&self, visitor: V) -> V::Output {
                match self {
                    $(Self::$rule(rule) => visitor.visit_rule(rule.clone()),)*
                }
            }
        }
    };
}

register_rules! {
    "boa" => boa::Boa,
    "cost_ratio" => cost_ratio::CostRatio,
    "hedge" => hedge::Hedge,
    "mean" => mean::Mean,
    "mlewa" => mlewa::MlEwa,
    "mlpol" => mlpol::MlPol,
    "mlprod" => mlprod::MlProd,
    "normalhedge" => normalhedge::NormalHedge,
    "ogd" => ogd::Ogd,
}

/// A function that is generic over the rule's type.
pub(crate) trait RuleVisitor {
    type Output;

    fn visit_rule<R: WeightRule>(self, rule: R) -> Self::Output;
}

/// A sum of squared regrets below this value counts as zero.
const MIN_SQUARED_REGRET_SUM: f64 = 1e-300;

/// The costs that a forecaster can learn from.
#[derive(Clone, Copy)]
pub(crate) struct CostLimits {
    pub max_cost: f64,
    pub accepts_infinity: bool,
}

impl CostLimits {
    pub const DEFAULT: Self = Self { max_cost: MAX_COST, accepts_infinity: false };

    pub fn accepts_cost(self, cost: f64) -> bool {
        if cost == f64::INFINITY { self.accepts_infinity } else { cost <= self.max_cost }
    }

    pub fn intersect_with(self, other: Self) -> Self {
        Self {
            max_cost: self.max_cost.min(other.max_cost),
            accepts_infinity: self.accepts_infinity && other.accepts_infinity,
        }
    }
}

/// `self` holds hyperparameters only. Methods on vectors must be `#[inline(always)]`.
pub(crate) trait WeightRule: Clone + Send + Sync + 'static {
    /// The fields of each learner.
    type Learner<S: Isa>: FieldSet<S>;
    /// The fields of each expert. The first is `prior`. Zeros in the others mean "no history".
    type Expert<S: Isa>: FieldSet<S>;

    /// Computes `weights` from the fields and returns their sum. An expert whose prior is zero
    /// must have no influence.
    fn compute_weights<S: Isa, A: LaneAxis>(
        &self,
        learner: &Self::Learner<S>,
        experts: &[Self::Expert<S>],
        weights: &mut [Vector<S>],
    ) -> Vector<S>;

    /// Applies one round, replaces `weights` and returns their sum.
    fn update_weights<S: Isa, A: LaneAxis>(
        &self,
        learner: &mut Self::Learner<S>,
        experts: &mut [Self::Expert<S>],
        weights: &mut [Vector<S>],
        feedback: &Feedback<S, A>,
    ) -> Vector<S>;

    /// Changes the fields of a new expert so that its weight is multiplied by `ratio` ≤ 1.
    fn scale_weight<S: Isa>(
        &self,
        learner: &Self::Learner<S>,
        expert: &mut Self::Expert<S>,
        ratio: Vector<S>,
    );

    /// Updates the fields that depend on the priors, after those have changed.
    #[inline(always)]
    fn apply_prior<S: Isa, A: LaneAxis>(
        &self,
        _learner: &mut Self::Learner<S>,
        _experts: &mut [Self::Expert<S>],
    ) {
    }

    /// Returns the learners for which the round holds no information. Their state is kept.
    #[inline(always)]
    fn find_skipped_learners<S: Isa, A: LaneAxis>(
        &self,
        _learner: &Self::Learner<S>,
        _experts: &[Self::Expert<S>],
        _feedback: &Feedback<S, A>,
    ) -> Mask<S> {
        Mask::splat(false)
    }

    /// The limits without the gradient trick.
    fn get_cost_limits(&self) -> CostLimits {
        CostLimits::DEFAULT
    }
}
