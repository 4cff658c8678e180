//! The inputs and outputs of many consecutive rounds of one learner.

use std::ops::Range;

use crate::array::ArrayView;

pub struct Batch<'a> {
    /// Shape (rounds, experts, forecast width).
    pub forecasts: ArrayView<'a>,
    /// Shape (rounds, 1, 1). NaN marks a missing outcome.
    pub outcomes: ArrayView<'a>,
    /// Shape (rounds, experts, 1).
    pub awake: Option<ArrayView<'a>>,
    pub delay: Delay,
}

/// Round t is predicted from the outcomes of the rounds before t − delay.
pub enum Delay {
    Fixed(usize),
    /// For each round, the first round whose outcome it may not use. Non-decreasing.
    PerRound(Vec<i64>),
}

impl Delay {
    /// `delays` has shape (rounds, 1, 1). An outcome that a round may not use is withheld from all
    /// earlier rounds too.
    pub fn from_delays(delays: &ArrayView) -> Self {
        let (mut first_unknown_rounds, mut min_round) = (vec![0; delays.shape[0]], i64::MAX);
        for (round, first_unknown) in first_unknown_rounds.iter_mut().enumerate().rev() {
            min_round = min_round.min(round as i64 - delays.get([round, 0, 0]).max(0.0) as i64);
            *first_unknown = min_round;
        }
        Self::PerRound(first_unknown_rounds)
    }

    pub(crate) fn is_zero(&self) -> bool {
        matches!(self, Self::Fixed(0))
    }
}

/// Each array has one row per round. `c` and `weights` are empty unless they are requested.
pub struct BatchOutputs<'a> {
    pub predictions: &'a mut [f64],
    /// NaN for a round that was not learned.
    pub losses: &'a mut [f64],
    /// The constant that AA's prediction attained.
    pub c: &'a mut [f64],
    /// Shape (rounds, experts, levels).
    pub weights: &'a mut [f64],
}

impl BatchOutputs<'_> {
    /// Returns the rows of `rounds`.
    pub(crate) fn slice_rounds(&mut self, rounds: Range<usize>) -> BatchOutputs<'_> {
        let round_count = self.losses.len();
        let arrays = [&mut *self.predictions, self.losses, self.c, self.weights];
        let [predictions, losses, c, weights] = arrays.map(|array| {
            let row_length = array.len() / round_count;
            &mut array[rounds.start * row_length..rounds.end * row_length]
        });
        BatchOutputs { predictions, losses, c, weights }
    }

    /// Splits the rows into chunks of `chunk_round_count` rounds. The last may be shorter.
    pub(crate) fn split_into_chunks(
        &mut self,
        chunk_round_count: usize,
    ) -> impl ExactSizeIterator<Item = BatchOutputs<'_>> + Send {
        let round_count = self.losses.len();
        let mut arrays = [&mut *self.predictions, self.losses, self.c, self.weights].map(|array| {
            let chunk_length = array.len() / round_count * chunk_round_count;
            array.chunks_mut(chunk_length.max(1))
        });
        (0..round_count.div_ceil(chunk_round_count)).map(move |_| {
            let [predictions, losses, c, weights] =
                arrays.each_mut().map(|chunks| chunks.next().unwrap_or_default());
            BatchOutputs { predictions, losses, c, weights }
        })
    }
}
