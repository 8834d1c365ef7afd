//! Reads data files of every supported format into [`Row`]s. A malformed row is never skipped: it is an error that
//! gives its position in the file.

pub mod cell;
mod columns;
mod layout;
mod lines;
mod records;
mod sparse;
mod table;
mod warnings;

use std::path::Path;

use anyhow::{Result, bail};
use clap::builder::BoolishValueParser;
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};

pub use self::columns::{ColumnArgs, ColumnRole, Columns};
use self::layout::Layout;
pub use self::lines::Place;
use self::lines::{Lines, Sample};
use crate::UsageError;

/// An open data file.
pub struct Source {
    /// `None` if the format could not be detected, as when each line holds a single word.
    format: Option<Format>,
    header: Option<bool>,
    sample: Sample,
    lines: Lines,
}

/// The structure of the data. It is inferred from the first training file, and applies to every file that is used with
/// the model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Schema {
    /// Features are named by their indices.
    Sparse,
    Table(Columns),
}

/// The features of one example. A key is a sparse format's index, or a hash of a table's column and cell.
#[derive(Default)]
pub struct Row {
    /// The keys of the features whose value is 1. These are the majority in most data, so omitting the value saves
    /// memory and time.
    pub ones: Vec<u64>,
    pub valued: Vec<(u64, f32)>,
}

/// A row's label as the file has it.
#[derive(Clone, Copy)]
pub struct Label<'a> {
    pub text: &'a [u8],
    pub decimal: Option<cell::Decimal>,
    pub place: Place<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A label, then index:value pairs
    Libsvm,
    /// A label, then field:index:value triples
    Libffm,
    /// A label, then the indices whose value is 1
    Dummy,
    /// A table, separated by commas, semicolons, tabs or bars
    Csv,
    /// A table, separated by tabs
    Tsv,
}

/// What the user says about the form of the files. The rest is detected, file by file.
#[derive(Clone, Debug, clap::Args)]
pub struct FormatArgs {
    /// The format of the data [default: detected]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Whether a table's first row names its columns [default: detected]
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    header: Option<bool>,
}

impl Source {
    /// Opens `path`, and advances `progress` by the bytes taken from it.
    pub fn open(path: &Path, args: &FormatArgs, progress: &ProgressBar) -> Result<Self> {
        let (sample, lines) = Lines::open(path, progress)?.sample()?;
        if sample.is_empty() {
            bail!("{} has no rows: it is empty", sample.name);
        }
        let format = args.format.or_else(|| sparse::detect(&sample));
        Ok(Self { format, header: args.header, sample, lines })
    }

    pub fn infer_schema(&self, args: &ColumnArgs, progress: &ProgressBar) -> Result<Schema> {
        if self.format.is_none_or(Format::is_table) {
            let layout = self.layout(args.choices().map(|(_, name, _)| name))?;
            let columns = Columns::infer(&layout, args)?;
            warnings::about(&layout, &columns).for_each(|warning| progress.suspend(|| eprintln!("warning: {warning}")));
            return Ok(Schema::Table(columns));
        }
        match args.choices().next() {
            None => Ok(Schema::Sparse),
            Some((flag, ..)) => bail!(UsageError(format!(
                "{flag} is for the columns of a table, but {} lists features by index (if not, pass --format)",
                self.sample.name
            ))),
        }
    }

    /// Calls `visit` for each row, in order. If `labelled` is false, rows need no labels, and `visit` must ignore the
    /// label that it is passed.
    pub fn read(
        self,
        schema: &Schema,
        labelled: bool,
        progress: &ProgressBar,
        visit: impl FnMut(Label, &Row) -> Result<()>,
    ) -> Result<()> {
        let name = &self.sample.name;
        match (schema, self.format.map(Format::is_table)) {
            (Schema::Sparse, None | Some(false)) => {
                sparse::read(self.lines, self.format.unwrap_or(Format::Libsvm), labelled, visit)
            }
            (Schema::Table(columns), None | Some(true)) => {
                let layout = self.layout(columns.columns.iter().map(|column| &column.name))?;
                for line in &layout.titles {
                    progress.suspend(|| eprintln!("{name}, line {line}: taken as a title above the table"));
                }
                table::read(self.lines, &layout, columns, labelled, visit)
            }
            (Schema::Sparse, Some(true)) => {
                bail!("{name} is not libsvm, libffm or dummy, as the training data is (if it is, pass --format)")
            }
            (Schema::Table(_), Some(false)) => {
                bail!("{name} is not a table, as the training data is (if it is, pass --format)")
            }
        }
    }

    fn layout<'a>(&self, known_names: impl Iterator<Item = &'a String>) -> Result<Layout> {
        let known_names = known_names.map(|name| cell::fold_name(name)).collect();
        Layout::detect(&self.sample, self.format == Some(Format::Tsv), self.header, &known_names)
    }
}

impl Format {
    fn is_table(self) -> bool {
        matches!(self, Self::Csv | Self::Tsv)
    }
}

impl Row {
    fn clear(&mut self) {
        self.ones.clear();
        self.valued.clear();
    }
}
