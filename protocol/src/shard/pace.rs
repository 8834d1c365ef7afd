//! How fast a shard fills new copies: as fast as leaves training more than half of the speed that it had before.
//!
//! How much of their processors and links the two share shows only in how fast the workers' requests come.

use std::collections::VecDeque;
use std::time::Duration;

/// The part of its usual speed that training keeps.
const SHARE: f64 = 0.55;
/// A shard scans for a stint at a time, and then rests if training is behind. So a move has a third of the time even
/// when it is something else that slows training.
const STINT: Duration = Duration::from_millis(10);
pub const REST: Duration = Duration::from_millis(20);
/// The usual speed is that of this many ticks.
const USUAL_TICKS: usize = 16;
/// The most that training counts as ahead or behind, so that the early part of a long move does not decide the rest.
const LEEWAY_SECONDS: f64 = 0.25;

pub struct Pace {
    /// How many partitions the shard is the primary of.
    primaries: usize,
    /// Whether any shard is filling a copy, which slows the workers of all.
    is_moving: bool,
    counted_at: Duration,
    /// The requests since then, for each partition. Giving partitions away does not change that measure.
    requests: f64,
    /// The requests and seconds of the last ticks that had requests and no move.
    usual: VecDeque<(f64, f64)>,
    /// How far training is ahead of its share, in seconds at its usual speed.
    lead_seconds: f64,
    stint_began: Option<Duration>,
    /// Whether a worker has asked for anything since the last stint.
    has_served: bool,
}

impl Pace {
    pub fn new(now: Duration) -> Pace {
        Pace {
            primaries: 0,
            is_moving: false,
            counted_at: now,
            requests: 0.0,
            usual: VecDeque::new(),
            lead_seconds: 0.0,
            stint_began: None,
            has_served: false,
        }
    }

    pub fn follow(&mut self, now: Duration, primaries: usize, is_moving: bool) {
        if is_moving != self.is_moving {
            self.count(now);
        }
        (self.primaries, self.is_moving) = (primaries, is_moving);
    }

    pub fn is_moving(&self) -> bool {
        self.is_moving
    }

    /// Notes a worker's request, which asks something of so many partitions.
    pub fn serve(&mut self, partitions: usize) {
        self.requests += partitions as f64 / self.primaries.max(1) as f64;
        self.has_served = true;
    }

    /// Takes in the requests since it was last called. It has to be, at every tick.
    pub fn count(&mut self, now: Duration) {
        let seconds = (now - std::mem::replace(&mut self.counted_at, now)).as_secs_f64();
        let requests = std::mem::take(&mut self.requests);
        if self.is_moving {
            let usual = self.usual.iter().fold((0.0, 0.0), |sums, tick| (sums.0 + tick.0, sums.1 + tick.1));
            // With no usual speed to go by, training counts as behind.
            let trained_seconds = if self.usual.is_empty() { 0.0 } else { requests * usual.1 / usual.0 };
            self.lead_seconds += trained_seconds - SHARE * seconds;
            self.lead_seconds = self.lead_seconds.clamp(-LEEWAY_SECONDS, LEEWAY_SECONDS);
            return;
        }
        self.lead_seconds = 0.0;
        // A pause, such as the wait for a failover, says nothing of the usual speed.
        if requests > 0.0 {
            self.usual.truncate(USUAL_TICKS - 1);
            self.usual.push_front((requests, seconds));
        }
    }

    /// For a shard that is about to scan: whether it has to rest first. It never has to while nobody trains.
    pub fn must_rest(&mut self, now: Duration) -> bool {
        if now - *self.stint_began.get_or_insert(now) < STINT {
            return false;
        }
        self.count(now);
        self.stint_began = None;
        std::mem::take(&mut self.has_served) && self.lead_seconds < 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Model {
        pace: Pace,
        now: Duration,
        primaries: usize,
    }

    impl Model {
        /// A shard that has served training for two seconds.
        fn warm() -> Model {
            let now = Duration::ZERO;
            let mut model = Model { pace: Pace::new(now), now, primaries: 200 };
            model.run(32 * 64, None, 1.0);
            model
        }

        /// Training runs at the speed `scanning` while the shard scans, if there is a move, and otherwise at `resting`.
        /// Returns its mean speed, and the part of the time that was spent scanning.
        fn run(&mut self, milliseconds: u32, scanning: Option<f64>, resting: f64) -> (f64, f64) {
            self.pace.follow(self.now, self.primaries, scanning.is_some());
            let (mut rested_at, mut trained, mut scanned) = (self.now, 0.0, 0.0);
            for millisecond in 1..=milliseconds {
                if scanning.is_some() && self.now >= rested_at && self.pace.must_rest(self.now) {
                    rested_at = self.now + REST;
                }
                let scanning = scanning.filter(|_| self.now >= rested_at);
                let speed = scanning.unwrap_or(resting);
                if speed > 0.0 {
                    self.pace.serve((speed * self.primaries as f64) as usize);
                }
                (trained, scanned) = (trained + speed, scanned + f64::from(scanning.is_some()));
                self.now += Duration::from_millis(1);
                if millisecond % 64 == 0 {
                    self.pace.count(self.now);
                }
            }
            (trained / f64::from(milliseconds), scanned / f64::from(milliseconds))
        }
    }

    fn assert_near(value: f64, expected: f64) {
        assert!((value - expected).abs() < 0.03, "{value} is not near {expected}");
    }

    #[test]
    fn training_keeps_its_share_whatever_scanning_costs_it() {
        for scanning in [0.1, 0.3, 0.5] {
            assert_near(Model::warm().run(3000, Some(scanning), 1.0).0, SHARE);
        }
    }

    #[test]
    fn a_shard_does_not_rest_if_that_is_of_no_use_to_training() {
        assert_near(Model::warm().run(3000, Some(0.7), 1.0).1, 1.0);
        assert_near(Model::warm().run(3000, Some(0.0), 0.0).1, 1.0);
    }

    #[test]
    fn a_move_goes_on_when_something_else_slows_training_and_speeds_up_when_that_ends() {
        let mut model = Model::warm();
        assert_near(model.run(60_000, Some(0.1), 0.1).1, 1.0 / 3.0);
        model.run(2000, Some(0.7), 1.0);
        assert_near(model.run(1000, Some(0.7), 1.0).1, 1.0);
    }

    #[test]
    fn neither_a_pause_nor_fewer_partitions_change_the_usual_speed() {
        let mut model = Model::warm();
        model.run(3000, None, 0.0);
        model.primaries /= 2;
        assert_near(model.run(3000, Some(0.2), 1.0).0, SHARE);
    }

    #[test]
    fn the_usual_speed_is_the_latest() {
        let mut model = Model::warm();
        model.run(1500, None, 4.0);
        assert_near(model.run(3000, Some(1.0), 4.0).0 / 4.0, SHARE);
    }
}
