// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Telling a difference from noise, by the sign test, which assumes nothing about how times are distributed.

use serde::Serialize;

/// How often two equal providers may be called different, in one figure.
const FALSE_ALARMS: f64 = 1.0 / 5000.0;
/// With fewer pairs than this, even a unanimous result would be a false alarm too often.
pub const FEWEST_PAIRS: usize = 14;

/// A ratio that was measured several times.
#[derive(Debug, PartialEq, Serialize)]
pub struct Ratio {
    pub median: f64,
    /// The bounds within which the true median lies.
    pub low: f64,
    pub high: f64,
    pub pairs: usize,
    pub difference: Difference,
}

/// What a [`Ratio`] says of our provider.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Difference {
    Faster,
    Slower,
    None,
}

impl Ratio {
    /// Sums up the stock provider's time over ours, in each of at least [`FEWEST_PAIRS`] pairs of turns.
    pub fn of(mut ratios: Vec<f64>) -> Self {
        let (median, pairs) = (median(&mut ratios), ratios.len());
        let outliers = outliers(pairs);
        let (low, high) = (ratios[outliers], ratios[pairs - 1 - outliers]);
        let difference = match (low > 1.0, high < 1.0) {
            (true, _) => Difference::Faster,
            (_, true) => Difference::Slower,
            _ => Difference::None,
        };
        Self { median, low, high, pairs, difference }
    }
}

/// Sorts the values, of which there is at least one, and gives their median.
pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// How many of the pairs may be left out at each end. Between equals, each pair is the toss of a coin.
fn outliers(pairs: usize) -> usize {
    let mut chance = 0.5_f64.powi(pairs as i32);
    let mut tail = chance;
    let is_rare = |&heads: &usize| {
        chance *= (pairs + 1 - heads) as f64 / heads as f64;
        tail += chance;
        2.0 * tail <= FALSE_ALARMS
    };
    (1..pairs).take_while(is_rare).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outliers_are_those_of_the_binomial_distribution() {
        assert_eq!([14, 17, 18, 32, 40].map(outliers), [0, 0, 1, 5, 8]);
        let unanimous = |pairs: usize| 2.0 * 0.5_f64.powi(pairs as i32);
        assert!(unanimous(FEWEST_PAIRS) <= FALSE_ALARMS && unanimous(FEWEST_PAIRS - 1) > FALSE_ALARMS);
    }

    #[test]
    fn a_difference_within_the_noise_is_none() {
        let with = |most: f64, odd: f64, odd_count: usize| {
            Ratio::of((0..32).map(|index| if index < odd_count { odd } else { most }).collect()).difference
        };
        assert_eq!([with(1.1, 0.5, 5), with(1.1, 0.99, 6)], [Difference::Faster, Difference::None]);
        assert_eq!([with(0.9, 2.0, 5), with(1.0, 1.0, 0)], [Difference::Slower, Difference::None]);
    }
}
