//! The specification of a forecaster, its validation, and its instantiation.

use std::any::Any;
use std::marker::PhantomData;

use serde::Deserialize;

use super::aa::{Aa, AaParameters};
use super::clip::Clipped;
use super::ensemble::{Ensemble, MAX_MEMBER_COUNT};
use super::log_linear::ClassPoolSpec;
use super::median::Median;
use super::members::Members;
use super::relative_loss::RelativeLoss;
use super::ridge::{self, Ridge};
use super::{BoxedForecaster, RoundKernel, WeightedAverage};
use crate::error::{Error, Result};
use crate::loss::{ForecastKind, Objective};
use crate::rule::{Boa, CostRatio, Hedge, Mean, MlPol, RuleVisitor, WeightRule, WeightRuleSpec};
use crate::simd::{Isa, LaneAxis};
use crate::substitution::SubstitutionMethod;

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub enum RuleSpec {
    WeightedAverage {
        rule: WeightRuleSpec,
        gradient: bool,
        forget: f64,
    },
    /// `learning_rate` and `share` are those of `Hedge`.
    Aa {
        learning_rate: Option<f64>,
        share: Option<f64>,
        method: SubstitutionMethod,
    },
    /// A penalty of `None` tunes itself.
    Ridge {
        penalty: Option<f64>,
    },
    ClassPool(ClassPoolSpec),
    Median,
    /// `average` learns as if it had predicted what `reference` does.
    RelativeLoss {
        average: Box<Self>,
        reference: Box<Self>,
    },
    Clipped {
        inner: Box<Self>,
    },
    /// `prior` has one entry per member.
    Ensemble {
        top: Box<Self>,
        members: Vec<Self>,
        prior: Vec<f64>,
    },
}

/// The structure of `Auto` on points. With static types, its members are inlined into one loop and
/// overlap in the CPU's pipeline. Any other structure gives the same bits through virtual calls.
type InlinedDefault<S, A> = Clipped<S, A, OuterEnsemble<S, A>>;
type OuterEnsemble<S, A> = Ensemble<
    S,
    A,
    WeightedAverage<S, A, CostRatio>,
    (InnerEnsemble<S, A>, WeightedAverage<S, A, MlPol>),
>;
type InnerEnsemble<S, A> = Ensemble<
    S,
    A,
    WeightedAverage<S, A, Boa>,
    (
        WeightedAverage<S, A, Mean>,
        WeightedAverage<S, A, Boa>,
        WeightedAverage<S, A, MlPol>,
        WeightedAverage<S, A, CostRatio>,
    ),
>;

impl RuleSpec {
    pub(crate) fn supports_learner_lanes(&self) -> bool {
        match self {
            Self::WeightedAverage { .. } | Self::Median | Self::RelativeLoss { .. } => true,
            Self::Clipped { inner } => inner.supports_learner_lanes(),
            Self::Aa { .. } | Self::Ridge { .. } | Self::ClassPool(_) => false,
            Self::Ensemble { top, members, .. } => {
                members.iter().chain([&**top]).all(Self::supports_learner_lanes)
            }
        }
    }

    pub(crate) fn build_forecaster<S: Isa, A: LaneAxis>(
        &self,
        objective: &Objective<S>,
        expert_count: usize,
    ) -> Result<BoxedForecaster<S, A>> {
        self.validate(objective, expert_count)?;
        let forecaster = FromSpec::from_spec(self, objective, expert_count);
        Ok(forecaster.expect("the caller checked `supports_learner_lanes`"))
    }

    fn validate<S: Isa>(&self, objective: &Objective<S>, expert_count: usize) -> Result<()> {
        let reason = match self {
            Self::Aa { method, .. }
                if method.uses_search() && objective.loss.get_game().is_none() =>
            {
                "this loss has no minimax substitution".into()
            }
            Self::Ridge { .. }
                if expert_count > ridge::MAX_EXPERT_COUNT
                    || objective.kind != ForecastKind::Point =>
            {
                format!(
                    "Ridge stores an experts × experts matrix and requires point forecasts from at most {} experts, got {expert_count}",
                    ridge::MAX_EXPERT_COUNT
                )
            }
            Self::Median
                if matches!(
                    objective.kind,
                    ForecastKind::Probabilities | ForecastKind::LogDensity
                ) =>
            {
                "the median requires points, quantiles or distribution functions".into()
            }
            Self::RelativeLoss { average, reference } => {
                if matches!(**average, Self::WeightedAverage { .. })
                    && matches!(**reference, Self::WeightedAverage { .. } | Self::Median)
                {
                    return reference.validate(objective, expert_count);
                }
                "a relative loss must compare a weighted average with a mean or the median".into()
            }
            Self::Clipped { inner } => {
                if matches!(objective.kind, ForecastKind::Point | ForecastKind::Quantiles) {
                    return inner.validate(objective, expert_count);
                }
                "clipping requires points or quantiles".into()
            }
            Self::ClassPool(spec) => return spec.validate(objective),
            Self::Ensemble { top, members, prior } => {
                let is_top_nested = matches!(**top, Self::Ensemble { .. } | Self::Clipped { .. });
                if (1..=MAX_MEMBER_COUNT).contains(&members.len())
                    && prior.len() == members.len()
                    && !is_top_nested
                {
                    top.validate(objective, members.len())?;
                    return members
                        .iter()
                        .try_for_each(|member| member.validate(objective, expert_count));
                }
                format!(
                    "an ensemble must have 1 to {MAX_MEMBER_COUNT} members, one prior for each, and a top that is not an ensemble"
                )
            }
            _ => return Ok(()),
        };
        Err(Error::invalid_input(reason))
    }
}

/// `from_spec` returns `None` if the type cannot represent the spec.
trait FromSpec<S: Isa, Spec: ?Sized = RuleSpec>: Sized {
    fn from_spec(spec: &Spec, objective: &Objective<S>, expert_count: usize) -> Option<Self>;
}

impl<S: Isa, A: LaneAxis> FromSpec<S> for BoxedForecaster<S, A> {
    fn from_spec(spec: &RuleSpec, objective: &Objective<S>, expert_count: usize) -> Option<Self> {
        match *spec {
            RuleSpec::WeightedAverage { ref rule, gradient, forget } => {
                Some(rule.visit_rule(BoxAverage {
                    gradient,
                    forget,
                    expert_count,
                    types: PhantomData,
                }))
            }
            RuleSpec::Aa { learning_rate, share, method } if const { A::HAS_ONE_LEARNER } => {
                let rule =
                    Hedge { learning_rate, share, uses_mean_cost: false, tracks_potential: true };
                Some(Self::new(
                    Aa::new(AaParameters { rule, method }, objective, expert_count),
                    expert_count,
                ))
            }
            RuleSpec::Ridge { penalty } if const { A::HAS_ONE_LEARNER } => {
                Some(Self::new(Ridge::new(penalty, expert_count), expert_count))
            }
            RuleSpec::ClassPool(ref spec) if const { A::HAS_ONE_LEARNER } => {
                Some(spec.build_forecaster(objective, expert_count))
            }
            RuleSpec::Median => Some(Self::new(Median::new(expert_count), expert_count)),
            RuleSpec::RelativeLoss { ref average, ref reference } => {
                let average = Self::from_spec(average, objective, expert_count)?;
                let reference = Self::from_spec(reference, objective, expert_count)?;
                Some(Self::new(RelativeLoss::new(average, reference, objective), expert_count))
            }
            RuleSpec::Clipped { .. } => {
                if const { !S::IS_BASELINE }
                    && let Some(default) =
                        InlinedDefault::<S, A>::from_spec(spec, objective, expert_count)
                {
                    return Some(Self::new(default, expert_count));
                }
                let clipped = Clipped::<S, A, Self>::from_spec(spec, objective, expert_count)?;
                Some(Self::new(clipped, expert_count))
            }
            _ => {
                let ensemble =
                    Ensemble::<S, A, Self, Vec<Self>>::from_spec(spec, objective, expert_count)?;
                Some(Self::new(ensemble, expert_count))
            }
        }
    }
}

struct BoxAverage<S, A> {
    gradient: bool,
    forget: f64,
    expert_count: usize,
    types: PhantomData<(S, A)>,
}

impl<S: Isa, A: LaneAxis> RuleVisitor for BoxAverage<S, A> {
    type Output = BoxedForecaster<S, A>;

    fn visit_rule<R: WeightRule>(self, rule: R) -> Self::Output {
        BoxedForecaster::new(
            WeightedAverage::new(rule, self.gradient, self.forget, self.expert_count),
            self.expert_count,
        )
    }
}

struct DowncastRule<T>(PhantomData<T>);

impl<T: WeightRule> RuleVisitor for DowncastRule<T> {
    type Output = Option<T>;

    fn visit_rule<R: WeightRule>(self, rule: R) -> Option<T> {
        (&rule as &dyn Any).downcast_ref().cloned()
    }
}

impl<S: Isa, A: LaneAxis, R: WeightRule> FromSpec<S> for WeightedAverage<S, A, R> {
    fn from_spec(spec: &RuleSpec, _objective: &Objective<S>, expert_count: usize) -> Option<Self> {
        let RuleSpec::WeightedAverage { rule, gradient, forget } = spec else { return None };
        Some(Self::new(
            rule.visit_rule(DowncastRule(PhantomData))?,
            *gradient,
            *forget,
            expert_count,
        ))
    }
}

impl<S: Isa, A: LaneAxis, Top, M> FromSpec<S> for Ensemble<S, A, Top, M>
where
    Top: RoundKernel<S, A> + FromSpec<S>,
    M: Members<S, A> + FromSpec<S, [RuleSpec]>,
{
    fn from_spec(spec: &RuleSpec, objective: &Objective<S>, expert_count: usize) -> Option<Self> {
        let RuleSpec::Ensemble { top, members, prior } = spec else { return None };
        let top = Top::from_spec(top, objective, members.len())?;
        Some(Self::new(
            top,
            M::from_spec(members, objective, expert_count)?,
            prior,
            objective,
            expert_count,
        ))
    }
}

impl<S: Isa, A: LaneAxis, F: RoundKernel<S, A> + FromSpec<S>> FromSpec<S> for Clipped<S, A, F> {
    fn from_spec(spec: &RuleSpec, objective: &Objective<S>, expert_count: usize) -> Option<Self> {
        let RuleSpec::Clipped { inner } = spec else { return None };
        Some(Self::new(F::from_spec(inner, objective, expert_count)?, objective, expert_count))
    }
}

impl<S: Isa, F: FromSpec<S>> FromSpec<S, [RuleSpec]> for Vec<F> {
    fn from_spec(
        specs: &[RuleSpec],
        objective: &Objective<S>,
        expert_count: usize,
    ) -> Option<Self> {
        specs.iter().map(|spec| F::from_spec(spec, objective, expert_count)).collect()
    }
}

macro_rules! impl_from_spec_for_tuple {
    ($($spec:ident $member:ident),*) => {
        impl<S: Isa, $($member: FromSpec<S>),*> FromSpec<S, [RuleSpec]> for ($($member,)*) {
            fn from_spec(specs: &[RuleSpec], objective: &Objective<S>, expert_count: usize) -> Option<Self> {
                let [$($spec),*] = specs else { return None };
                Some(($($member::from_spec($spec, objective, expert_count)?,)*))
            }
        }
    };
}
impl_from_spec_for_tuple!(first F0, second F1);
impl_from_spec_for_tuple!(first F0, second F1, third F2, fourth F3);
