//! Reads and validates all the data before connecting to a cluster, so that a bad file fails early and changes nothing.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::args::TrainArgs;
use super::input::{Schema, Source};
use super::labels::{Labels, Target};
use super::report;
use super::spill::{Spill, SpillWriter};

pub struct Dataset {
    pub schema: Schema,
    pub labels: Labels,
    pub target: Target,
    pub train: Spill,
    pub test: Option<Spill>,
}

impl Dataset {
    pub fn read(args: &TrainArgs) -> Result<Self> {
        let progress = report::reading_bar(args.data.iter().chain(&args.test));
        let open = |path: &PathBuf| Source::open(path, &args.format, &progress);
        let first = open(&args.data[0])?;
        let schema = first.infer_schema(&args.columns, &progress)?;

        let mut labels = Labels::new(args.learning.task);
        let (mut train, mut test) = (SpillWriter::new()?, SpillWriter::new()?);
        let mut random = fastrand::Rng::with_seed(args.learning.seed);
        for source in [Ok(first)].into_iter().chain(args.data[1..].iter().map(open)) {
            source?.read(&schema, true, &progress, |label, row| {
                let code = labels.code(label)?;
                if args.holdout.is_some_and(|share| random.f64() < share) {
                    return test.push(code, row);
                }
                labels.count(code);
                train.push(code, row)
            })?;
        }
        let train = train.finish()?;
        if train.rows == 0 {
            let cause = if args.holdout.is_some() { " that --holdout leaves" } else { "" };
            bail!("{} has no rows{cause} to train on", args.data[0].display());
        }
        let target = labels.settle(args.positive.as_deref())?;

        if let Some(path) = &args.test {
            open(path)?.read(&schema, true, &progress, |label, row| test.push(labels.code(label)?, row))?;
        }
        let test = test.finish()?;
        match (&args.test, args.holdout) {
            (Some(path), _) if test.rows == 0 => bail!("{} has no rows to test on", path.display()),
            (_, Some(share)) if test.rows == 0 => bail!("--holdout {share} took none of the {} rows", train.rows),
            _ => Ok(Self { schema, labels, target, train, test: Some(test).filter(|test| test.rows > 0) }),
        }
    }
}
