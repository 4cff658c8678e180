//! The scheduler: which outcome is learned next.
//!
//! Rounds are predicted in index order. Before a round is predicted, every earlier round whose due
//! time is at most its issue time is learned, in the order of due time and then of index.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub(super) trait Timeline {
    /// For the index after the last round: the time up to which outcomes are learned at the end.
    fn get_issue_time(&self, round: usize) -> i64;

    fn get_due_time(&self, round: usize) -> i64;
}

#[derive(Default)]
pub(super) struct Schedule {
    /// The next round to predict.
    next_round: usize,
    /// The rounds from here to `next_round` are pending, and their due times do not decrease.
    first_ordered_round: usize,
    /// The other pending rounds, with their due times.
    unordered_rounds: BinaryHeap<Reverse<(i64, usize)>>,
    /// The rounds from `next_round` to here are known to be regular.
    regular_end: usize,
}

impl Schedule {
    /// `pending_rounds` have been predicted and not learned, and their due times do not decrease.
    pub fn with_pending(pending_rounds: std::ops::Range<usize>) -> Self {
        Self {
            next_round: pending_rounds.end,
            first_ordered_round: pending_rounds.start,
            ..Self::default()
        }
    }

    pub fn get_next_round(&self) -> usize {
        self.next_round
    }

    /// Returns a lower bound on the pending rounds, which is `get_next_round` if there are none.
    pub fn get_first_pending_round(&self) -> usize {
        self.unordered_rounds
            .iter()
            .map(|Reverse((_, round))| *round)
            .fold(self.first_ordered_round, usize::min)
    }

    /// Returns the delay with which regular rounds would continue.
    pub fn get_delay(&self) -> usize {
        self.next_round - self.first_ordered_round
    }

    /// Removes and returns the next round to learn before `get_next_round` is predicted.
    #[inline]
    pub fn pop_due_round(&mut self, timeline: &impl Timeline) -> Option<usize> {
        self.pop_round_due_by(timeline, timeline.get_issue_time(self.next_round))
    }

    #[inline]
    pub fn pop_round_due_by(&mut self, timeline: &impl Timeline, time: i64) -> Option<usize> {
        let ordered = (self.get_delay() > 0)
            .then(|| (timeline.get_due_time(self.first_ordered_round), self.first_ordered_round));
        let unordered = self.unordered_rounds.peek().map(|Reverse(entry)| *entry);
        let (_, round) =
            ordered.into_iter().chain(unordered).min().filter(|&(due_time, _)| due_time <= time)?;
        if round == self.first_ordered_round {
            self.first_ordered_round += 1;
        } else {
            self.unordered_rounds.pop();
        }
        Some(round)
    }

    #[inline]
    pub fn mark_predicted(&mut self, timeline: &impl Timeline) {
        let round = self.next_round;
        if self.get_delay() > 0 && timeline.get_due_time(round) < timeline.get_due_time(round - 1) {
            let ordered_rounds = std::mem::replace(&mut self.first_ordered_round, round)..round;
            self.unordered_rounds
                .extend(ordered_rounds.map(|round| Reverse((timeline.get_due_time(round), round))));
        }
        self.next_round += 1;
    }

    /// Returns the end of the regular rounds from `get_next_round` on, up to `end`. After a regular
    /// round, exactly the round `get_delay` before it is due. No round may be due now.
    pub fn find_regular_end(&mut self, timeline: &impl Timeline, end: usize) -> usize {
        let delay = self.get_delay();
        let next_unordered_time =
            self.unordered_rounds.peek().map(|Reverse((due_time, _))| *due_time);
        let is_irregular = |&round: &usize| {
            let time = timeline.get_issue_time(round + 1);
            timeline.get_due_time(round - delay) > time
                || next_unordered_time.is_some_and(|due_time| due_time <= time)
                || (delay > 0
                    && (timeline.get_due_time(round - delay + 1) <= time
                        || timeline.get_due_time(round) < timeline.get_due_time(round - 1)))
        };
        let start = self.regular_end.max(self.next_round);
        self.regular_end = (start..end).find(is_irregular).unwrap_or(end.max(start));
        self.regular_end.min(end)
    }

    /// Records that the regular rounds before `end` have been predicted, each followed by a learned one.
    pub fn skip_regular_rounds(&mut self, end: usize) {
        self.first_ordered_round += end - self.next_round;
        self.next_round = end;
    }
}

#[cfg(test)]
mod tests {
    use super::{Schedule, Timeline};

    struct Times {
        issue: Vec<i64>,
        due: Vec<i64>,
    }

    impl Timeline for Times {
        fn get_issue_time(&self, round: usize) -> i64 {
            self.issue[round]
        }

        fn get_due_time(&self, round: usize) -> i64 {
            self.due[round]
        }
    }

    /// Returns (predicted round count, learned round) for each learned round.
    fn list_by_brute_force(times: &Times) -> Vec<(usize, usize)> {
        let (mut events, mut pending) = (Vec::new(), Vec::<usize>::new());
        for (round, &time) in times.issue.iter().enumerate() {
            pending.sort_by_key(|&round| (times.due[round], round));
            events.extend(
                pending.extract_if(.., |due| times.due[*due] <= time).map(|due| (round, due)),
            );
            pending.push(round);
        }
        events
    }

    fn list_by_schedule(times: &Times, max_block_length: usize) -> (Vec<(usize, usize)>, usize) {
        let (mut events, mut schedule, mut regular_count) = (Vec::new(), Schedule::default(), 0);
        loop {
            let round = schedule.get_next_round();
            events.extend(
                std::iter::from_fn(|| schedule.pop_due_round(times)).map(|due| (round, due)),
            );
            if round == times.due.len() {
                return (events, regular_count);
            }
            let end =
                schedule.find_regular_end(times, times.due.len()).min(round + max_block_length);
            events.extend((round..end).map(|round| (round + 1, round - schedule.get_delay())));
            schedule.skip_regular_rounds(end);
            regular_count += end - round;
            if end == round {
                schedule.mark_predicted(times);
            }
        }
    }

    #[test]
    fn schedule_matches_brute_force() {
        let mut state = 1_u64;
        let mut draw_below = |bound: u64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            ((state >> 33) % bound) as i64
        };
        for case in 0..300 {
            let issue: Vec<i64> = (0..61)
                .map(|round| round + i64::from(draw_below(30) == 0) * draw_below(3))
                .collect();
            let due = (0..60)
                .map(|round| {
                    round + case % 5 + i64::from(draw_below(12) == 0) * (draw_below(20) - 4)
                })
                .collect();
            let times = Times { issue, due };
            for max_block_length in [0, 3, 100] {
                assert_eq!(
                    list_by_schedule(&times, max_block_length).0,
                    list_by_brute_force(&times)
                );
            }
        }
    }

    #[test]
    fn fixed_delay_is_regular_after_the_first_rounds() {
        let times = Times { issue: (0..=20).collect(), due: (4..24).collect() };
        assert_eq!(list_by_schedule(&times, 100).1, 17);
    }
}
