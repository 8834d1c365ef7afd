//! The `paramesh-sim` command: runs seeds of the random simulator.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::process::ExitCode;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use clap::Parser;
use paramesh_sim::{branches, run_seed};
use serde_json::json;

/// Runs simulated Paramesh clusters under random faults, and checks their promises.
#[derive(Parser)]
#[command(version, after_help = "Examples:\n  paramesh-sim --seeds 0..2000\n  paramesh-sim --seed 17 --trace")]
#[command(group = clap::ArgGroup::new("which").required(true))]
struct Cli {
    /// Run the seeds from A up to, but not including, B
    #[arg(long, value_name = "A..B", value_parser = parse_range, group = "which")]
    seeds: Option<Range<u64>>,
    /// Run one seed
    #[arg(long, value_name = "S", group = "which", value_parser = clap::value_parser!(u64).range(..u64::MAX))]
    seed: Option<u64>,
    /// Print every event of that seed
    #[arg(long, conflicts_with = "seeds")]
    trace: bool,
    /// Make stdout one JSON object
    #[arg(long)]
    json: bool,
    /// Seeds to run at a time [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<std::num::NonZeroUsize>,
}

fn parse_range(text: &str) -> Result<Range<u64>, String> {
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range
        .filter(|range: &Range<u64>| !range.is_empty())
        .ok_or("write two numbers, the smaller first, as in 0..2000".into())
}

#[derive(Default)]
struct Totals {
    seeds: u64,
    simulated: Duration,
    failures: BTreeMap<u64, String>,
    faults: BTreeMap<String, u64>,
    reached: BTreeMap<String, u64>,
    trace: Vec<String>,
}

fn run(cli: &Cli) -> Totals {
    let seeds = Mutex::new(cli.seeds.clone().or(cli.seed.map(|seed| seed..seed + 1)).unwrap_or_default());
    let next_seed = || seeds.lock().expect("no thread panics with the lock").next();
    let mut totals = Totals { reached: branches().map(|branch| (branch, 0)).collect(), ..Totals::default() };
    let (reports, received) = mpsc::channel();
    std::thread::scope(|scope| {
        for reports in vec![reports; cli.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from)] {
            scope.spawn(move || {
                std::iter::from_fn(next_seed).try_for_each(|seed| reports.send((seed, run_seed(seed, cli.trace))).ok())
            });
        }
        let mut shown = Instant::now();
        for (seed, report) in received {
            (totals.seeds, totals.simulated, totals.trace) =
                (totals.seeds + 1, totals.simulated + report.simulated, report.trace);
            for (sums, counts) in [(&mut totals.faults, report.faults), (&mut totals.reached, report.reached)] {
                counts.into_iter().for_each(|(name, count)| *sums.entry(name).or_default() += count);
            }
            totals.failures.extend(
                report
                    .failure
                    .inspect(|failure| eprintln!("seed {seed} failed: {failure}"))
                    .map(|failure| (seed, failure)),
            );
            if shown.elapsed() > Duration::from_secs(10) {
                eprintln!("{} seeds so far, {} failed", totals.seeds, totals.failures.len());
                shown = Instant::now();
            }
        }
    });
    totals
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let Totals { seeds, simulated, failures, faults, reached, trace } = run(&cli);
    let (seconds, failed): (_, Vec<_>) = (simulated.as_secs_f64(), failures.keys().collect());
    let output = if cli.json {
        let mut object = json!({ "seeds": seeds, "simulated_seconds": seconds, "failures": failed, "faults": faults, "reached": reached });
        if cli.trace {
            object["trace"] = trace.into();
        }
        object.to_string()
    } else {
        let counts = |counts: &BTreeMap<String, u64>| {
            counts.iter().map(|(name, count)| format!("\n  {name:24} {count}")).collect::<String>()
        };
        let trace: String = trace.iter().map(|line| format!("{line}\n")).collect();
        let (faults, reached) = (counts(&faults), counts(&reached));
        format!(
            "{trace}faults:{faults}\nbranches reached:{reached}\n{seeds} seeds, {seconds:.0} simulated seconds, failures: {failed:?}"
        )
    };
    // The reader of a long trace may have stopped reading.
    let _ = writeln!(std::io::stdout(), "{output}");
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
