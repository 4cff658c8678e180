//! Constant weights: the prior.

use serde::Deserialize;

use super::weights::write_weights;
use super::{CostLimits, Feedback, WeightRule};
use crate::simd::{Isa, LaneAxis, Vector};
use crate::state::{NoFields, define_fields};

#[derive(Clone, Debug, Deserialize)]
pub struct Mean;

define_fields! {
    struct Expert { prior = 0.0 }
}

impl WeightRule for Mean {
    type Learner<S: Isa> = NoFields<S>;
    type Expert<S: Isa> = Expert<S>;

    #[inline(always)]
    fn compute_weights<S: Isa, A: LaneAxis>(
        &self,
        _learner: &Self::Learner<S>,
        experts: &[Self::Expert<S>],
        weights: &mut [Vector<S>],
    ) -> Vector<S> {
        write_weights::<S, A>(
            weights,
            #[inline(always)]
            |index, _| experts[index].prior,
        )
    }

    #[inline(always)]
    fn update_weights<S: Isa, A: LaneAxis>(
        &self,
        _learner: &mut Self::Learner<S>,
        _experts: &mut [Self::Expert<S>],
        _weights: &mut [Vector<S>],
        feedback: &Feedback<S, A>,
    ) -> Vector<S> {
        feedback.weight_sum
    }

    #[inline(always)]
    fn scale_weight<S: Isa>(
        &self,
        _learner: &Self::Learner<S>,
        _expert: &mut Self::Expert<S>,
        _ratio: Vector<S>,
    ) {
    }

    fn get_cost_limits(&self) -> CostLimits {
        CostLimits { accepts_infinity: true, ..CostLimits::DEFAULT }
    }
}
