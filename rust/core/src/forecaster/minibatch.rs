//! The sum of several rounds, which a rule then learns as one. Rows that share weights and become
//! known together form such a minibatch, so that their order does not matter and the past is
//! discounted once.

use crate::rule::Feedback;
use crate::rule::hedge::impute_sleeping_cost;
use crate::simd::{Isa, Mask, Vector, kernel, reset_buffer};

#[derive(Clone)]
pub(super) struct Minibatch<S: Isa> {
    /// With the gradient trick, the costs are minus the regrets and the learner's cost is zero.
    costs: Vec<Vector<S>>,
    learner_cost: Vector<S>,
    /// 1 for an expert that was awake in some round.
    activations: Vec<Vector<S>>,
    is_open: bool,
}

impl<S: Isa> Minibatch<S> {
    pub fn new() -> Self {
        Self {
            costs: Vec::new(),
            learner_cost: Vector::zero(),
            activations: Vec::new(),
            is_open: false,
        }
    }

    #[inline(never)]
    pub fn add_round<A>(&mut self, feedback: &Feedback<S, A>) {
        kernel!({
            if !std::mem::replace(&mut self.is_open, true) {
                reset_buffer(&mut self.costs, feedback.costs.len(), Vector::zero());
                reset_buffer(&mut self.activations, feedback.costs.len(), Vector::zero());
                self.learner_cost = Vector::zero();
            }
            let Feedback { learner_cost, cost_scale, uses_gradient, .. } = *feedback;
            let finite_cost = learner_cost.is_finite().select(learner_cost, 0.0);
            for (index, (&cost, &activation)) in
                feedback.costs.iter().zip(feedback.activations).enumerate()
            {
                self.costs[index] += if uses_gradient {
                    (cost - learner_cost) * activation * cost_scale
                } else {
                    impute_sleeping_cost(cost, activation, finite_cost)
                };
                self.activations[index] = activation.gt(0.0).select(1.0, self.activations[index]);
            }
            if !uses_gradient {
                self.learner_cost += learner_cost;
            }
        });
    }

    /// Returns `feedback` with the sums in place of its own round, and ends the minibatch.
    #[inline(always)]
    pub fn take_feedback<'a, A: Copy>(
        &'a mut self,
        feedback: &Feedback<'a, S, A>,
    ) -> Feedback<'a, S, A> {
        self.is_open = false;
        Feedback {
            costs: &self.costs[..feedback.costs.len()],
            activations: &self.activations[..feedback.costs.len()],
            learner_cost: self.learner_cost,
            cost_scale: Vector::splat(1.0),
            all_awake: false,
            may_have_infinite_cost: Mask::splat(true),
            ..*feedback
        }
    }
}
