//! How well predictions match the test labels.

use std::fmt;

use serde::Serialize;

use super::labels::Target;

#[derive(Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Metrics {
    /// `auc` is `None` if all the test rows are of one class.
    Binary {
        rows: u64,
        auc: Option<f64>,
        log_loss: f64,
        accuracy: f64,
    },
    Regression {
        rows: u64,
        rmse: f64,
    },
}

pub struct Tally {
    binary: bool,
    rows: u64,
    loss: f64,
    correct: u64,
    /// The probabilities given to the negative rows, and to the positive ones.
    probabilities: [Vec<f64>; 2],
}

impl Tally {
    pub fn new(target: &Target) -> Self {
        let binary = matches!(target, Target::Binary { .. });
        Self { binary, rows: 0, loss: 0.0, correct: 0, probabilities: Default::default() }
    }

    pub fn add(&mut self, truth: f64, prediction: f64) {
        self.rows += 1;
        if !self.binary {
            self.loss += (prediction - truth).powi(2);
            return;
        }
        let positive = truth == 1.0;
        self.loss -= if positive { prediction } else { 1.0 - prediction }.max(f64::EPSILON).ln();
        self.correct += u64::from((prediction > 0.5) == positive);
        self.probabilities[usize::from(positive)].push(prediction);
    }

    pub fn finish(self) -> Metrics {
        let Self { rows, loss, correct, probabilities: [negatives, positives], .. } = self;
        let mean_loss = loss / rows as f64;
        if self.binary {
            let accuracy = correct as f64 / rows as f64;
            Metrics::Binary { rows, auc: auc(negatives, &positives), log_loss: mean_loss, accuracy }
        } else {
            Metrics::Regression { rows, rmse: mean_loss.sqrt() }
        }
    }
}

/// The chance that a positive row is ranked above a negative one, a tie counting as half.
fn auc(mut negatives: Vec<f64>, positives: &[f64]) -> Option<f64> {
    negatives.sort_unstable_by(f64::total_cmp);
    let doubled_wins = positives.iter().map(|&positive| {
        negatives.partition_point(|&negative| negative < positive)
            + negatives.partition_point(|&negative| negative <= positive)
    });
    let pairs = negatives.len() as f64 * positives.len() as f64;
    (pairs > 0.0).then(|| doubled_wins.map(|wins| wins as f64).sum::<f64>() / (2.0 * pairs))
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Binary { rows, auc, log_loss, accuracy } => {
                let auc = auc.map_or("undefined (one class)".to_owned(), |auc| format!("{auc:.4}"));
                write!(f, "test AUC {auc}, log loss {log_loss:.4}, accuracy {accuracy:.4}, on {rows} rows")
            }
            Self::Regression { rows, rmse } if rmse < 0.01 => write!(f, "test RMSE {rmse:.3e}, on {rows} rows"),
            Self::Regression { rows, rmse } => write!(f, "test RMSE {rmse:.4}, on {rows} rows"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::auc;

    #[test]
    fn auc_counts_a_tie_as_half_a_win() {
        assert_eq!(auc(vec![0.5, 0.1], &[0.5, 0.9]), Some(3.5 / 4.0));
        assert_eq!(auc(vec![], &[0.5]), None);
    }
}
