// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Summaries of samples. Each is NaN for no samples.

/// The mean that suits ratios: a gain and an equal loss cancel.
pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    mean(values.into_iter().map(f64::ln)).exp()
}

fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// The value `fraction` of the way through the sorted `values`, interpolated.
pub fn quantile(values: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else {
        return f64::NAN;
    };
    let place = fraction * last as f64;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

/// The middle one of `values`.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

/// Half the interquartile range, as a fraction of the median.
pub fn spread(values: &[f64]) -> f64 {
    let at = |fraction| quantile(values.iter().copied(), fraction);
    (at(0.75) - at(0.25)) / 2.0 / at(0.5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gain_and_an_equal_loss_cancel() {
        assert!((geometric_mean([4.0, 0.25, 27.0]) - 3.0).abs() < 1e-12);
    }

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        let values = [11.0, 9.0, 1e6, 10.0, 8.0];
        assert_eq!(median(values), 10.0);
        assert_eq!(spread(&values), 0.1);
        assert_eq!(median([1.0, 2.0]), 1.5);
        assert!(median([]).is_nan());
    }
}
