//! The members of an ensemble: a tuple, whose round methods are inlined, or a list of any length.

use super::{BoxedForecaster, Forecaster, RoundKernel};
use crate::simd::{Isa, LaneAxis};

/// A function that is generic over the member's type.
pub(super) trait MemberVisitor<S: Isa, A: LaneAxis> {
    fn visit_member(&mut self, index: usize, member: &mut impl RoundKernel<S, A>);
}

pub(super) trait Members<S: Isa, A: LaneAxis>: Send + 'static {
    fn count_members(&self) -> usize;

    fn get_member(&self, index: usize) -> &dyn Forecaster<S, A>;

    fn get_member_mut(&mut self, index: usize) -> &mut dyn Forecaster<S, A>;

    /// Returns the sums of `get_state_length` and of `count_member_predictions`.
    fn sum_lengths(&self, vector_count: usize) -> (usize, usize);

    fn visit_members(&mut self, visitor: &mut impl MemberVisitor<S, A>);
}

impl<S: Isa, A: LaneAxis> Members<S, A> for Vec<BoxedForecaster<S, A>> {
    #[inline(always)]
    fn count_members(&self) -> usize {
        self.len()
    }

    fn get_member(&self, index: usize) -> &dyn Forecaster<S, A> {
        &self[index]
    }

    fn get_member_mut(&mut self, index: usize) -> &mut dyn Forecaster<S, A> {
        &mut self[index]
    }

    fn sum_lengths(&self, vector_count: usize) -> (usize, usize) {
        let state_length = self.iter().map(|member| member.get_state_length(vector_count)).sum();
        (state_length, self.iter().map(Forecaster::count_member_predictions).sum())
    }

    #[inline(always)]
    fn visit_members(&mut self, visitor: &mut impl MemberVisitor<S, A>) {
        for (index, member) in self.iter_mut().enumerate() {
            visitor.visit_member(index, member);
        }
    }
}

macro_rules! impl_members_for_tuple {
    ($($index:tt $member:ident),*) => {
        impl<S: Isa, A: LaneAxis, $($member: RoundKernel<S, A>),*> Members<S, A> for ($($member,)*) {
            #[inline(always)]
            fn count_members(&self) -> usize {
                [$($index),*].len()
            }

            fn get_member(&self, index: usize) -> &dyn Forecaster<S, A> {
                [$(&self.$index as &dyn Forecaster<S, A>),*][index]
            }

            fn get_member_mut(&mut self, index: usize) -> &mut dyn Forecaster<S, A> {
                match index {
                    $($index => &mut self.$index,)*
                    _ => panic!("member index {index} is out of range"),
                }
            }

            #[inline(always)]
            fn sum_lengths(&self, vector_count: usize) -> (usize, usize) {
                (
                    0 $(+ self.$index.get_state_length(vector_count))*,
                    0 $(+ self.$index.count_member_predictions())*,
                )
            }

            #[inline(always)]
            fn visit_members(&mut self, visitor: &mut impl MemberVisitor<S, A>) {
                $(visitor.visit_member($index, &mut self.$index);)*
            }
        }
    };
}
impl_members_for_tuple!(0 F0, 1 F1);
impl_members_for_tuple!(0 F0, 1 F1, 2 F2, 3 F3);
