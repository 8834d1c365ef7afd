//! A table's schema: which column is the label, and which are categorical, numeric or ignored.

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::cell::{Decimal, fold_name, index, quoted, resembles_number};
use super::layout::Layout;
use super::lines::Place;
use crate::UsageError;

/// A column with one of these names is the label, unless `--label` names another.
const LABEL_NAMES: [&str; 5] = ["label", "target", "y", "class", "click"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Columns {
    /// Whether the names come from a header. If not, they are the columns' numbers.
    pub named: bool,
    pub decimal: Option<Decimal>,
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub role: ColumnRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ColumnRole {
    Label,
    Categorical,
    Numeric,
    Ignored,
}

/// What the user says about a table's columns. The rest is inferred.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct ColumnArgs {
    /// The column to predict, by name or by number from 1 [default: the one named label, target, y, class or click;
    /// with no header, the first]
    #[arg(long, value_name = "COLUMN")]
    label: Option<String>,
    /// Columns whose values are names, even if they look like numbers
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    categorical: Vec<String>,
    /// Columns whose values are quantities
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    numeric: Vec<String>,
    /// Columns to leave out
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    ignore: Vec<String>,
    /// The decimal mark, for numbers with decimal commas or thousands separators
    #[arg(long, value_name = "MARK")]
    decimal: Option<Decimal>,
}

impl ColumnArgs {
    /// Each column that a flag names, with that flag and the role it gives.
    pub fn choices(&self) -> impl Iterator<Item = (&'static str, &String, ColumnRole)> {
        let lists = [
            ("--label", self.label.as_slice(), ColumnRole::Label),
            ("--categorical", &self.categorical, ColumnRole::Categorical),
            ("--numeric", &self.numeric, ColumnRole::Numeric),
            ("--ignore", &self.ignore, ColumnRole::Ignored),
        ];
        lists.into_iter().flat_map(|(flag, names, role)| names.iter().map(move |name| (flag, name, role)))
    }
}

impl Columns {
    pub fn infer(layout: &Layout, args: &ColumnArgs) -> Result<Self> {
        let numbers = || (1..=layout.width).map(|number| number.to_string()).collect();
        let names: Vec<String> = layout.header.clone().unwrap_or_else(numbers);
        let folded: Vec<String> = names.iter().map(|name| fold_name(name)).collect();
        if layout.rows.is_empty() {
            bail!("{} has a header but no rows", layout.file);
        }
        if layout.width < 2 {
            bail!(
                "{}, line {}: found neither a table's separators (comma, semicolon, tab or bar) nor libsvm, libffm or \
                 dummy features; --format names the format",
                layout.file,
                layout.preamble_lines.max(1),
            );
        }
        refuse_repeated_names(layout, &folded)?;

        let mut roles = vec![None; names.len()];
        for (flag, name, role) in args.choices() {
            let by_name = folded.iter().position(|folded| *folded == fold_name(name));
            let by_number = || name.trim().parse::<usize>().ok()?.checked_sub(1).filter(|&at| at < names.len());
            let Some(position) = by_name.or_else(by_number) else {
                bail!(UsageError(format!("{flag}: there is no column {name:?}; {}", describe(layout))));
            };
            if roles[position].replace(role).is_some_and(|earlier| earlier != role) {
                bail!(UsageError(format!("{flag}: column {name:?} is also named by another option")));
            }
        }
        if args.label.is_none() {
            let position = default_label(layout, &folded, &roles)?;
            roles[position] = Some(ColumnRole::Label);
        }

        let mut columns = Vec::new();
        for (position, (name, role)) in names.into_iter().zip(roles).enumerate() {
            let role = role.unwrap_or_else(|| infer_role(layout, position, &name));
            columns.push(Column { name, role });
        }
        if !columns.iter().any(Column::is_feature) {
            bail!(UsageError(format!("no column of {} is left to learn from", layout.file)));
        }
        Ok(Self { named: layout.header.is_some(), decimal: args.decimal, columns })
    }

    /// Finds the position of each needed column in a file: by name if both it and the training file have a header, and
    /// otherwise by position. The label is needed only if `labelled`.
    pub fn locate(&self, layout: &Layout, labelled: bool) -> Result<Vec<(usize, &Column)>> {
        let needed = |column: &Column| column.is_feature() || (labelled && column.role == ColumnRole::Label);
        if let Some(header) = layout.header.as_ref().filter(|_| self.named) {
            let folded: Vec<String> = header.iter().map(|name| fold_name(name)).collect();
            refuse_repeated_names(layout, &folded)?;
            let positions: foldhash::HashMap<&String, usize> = folded.iter().zip(0..).collect();
            let located = self.columns.iter().filter(|column| needed(column)).map(|column| {
                let missing = || anyhow!("the column {:?} is missing; {}", column.name, describe(layout));
                Ok((*positions.get(&fold_name(&column.name)).ok_or_else(missing)?, column))
            });
            return located.collect();
        }
        let lacks_label = !labelled && layout.found_width < self.columns.len();
        let present: Vec<_> =
            self.columns.iter().filter(|column| !lacks_label || column.role != ColumnRole::Label).collect();
        if !(layout.width..=layout.found_width).contains(&present.len()) {
            bail!("{} has {} columns, but the training data has {}", layout.file, layout.width, self.columns.len());
        }
        Ok(present.into_iter().enumerate().filter(|(_, column)| needed(column)).collect())
    }
}

impl Column {
    fn is_feature(&self) -> bool {
        matches!(self.role, ColumnRole::Categorical | ColumnRole::Numeric)
    }
}

fn describe(layout: &Layout) -> String {
    const SHOWN: usize = 40;
    let Layout { file, width, preamble_lines, .. } = layout;
    let Some(header) = &layout.header else {
        return format!("{file} has no header, so its columns are 1 to {width} (if it has one, pass --header yes)");
    };
    let more = if header.len() > SHOWN { "..." } else { "" };
    let names: Vec<String> = header.iter().take(SHOWN).map(|name| quoted(name.as_bytes())).collect();
    format!("the header of {file}, on line {preamble_lines}, has {}{more}", names.join(", "))
}

fn refuse_repeated_names(layout: &Layout, folded: &[String]) -> Result<()> {
    let mut seen = foldhash::HashSet::default();
    let Some(position) = folded.iter().position(|name| !name.is_empty() && !seen.insert(name)) else { return Ok(()) };
    let place = Place { file: &layout.file, line: layout.preamble_lines, column: position + 1 };
    Err(place.error(format!("the header has {:?} twice (if it is a row of data, pass --header no)", folded[position])))
}

fn default_label(layout: &Layout, folded: &[String], roles: &[Option<ColumnRole>]) -> Result<usize> {
    let is_candidate = |&position: &usize| match layout.header {
        Some(_) => LABEL_NAMES.contains(&folded[position].as_str()),
        None => position == 0,
    };
    let candidates = (0..folded.len()).filter(|&position| roles[position].is_none()).filter(is_candidate);
    match candidates.collect::<Vec<_>>()[..] {
        [position] => Ok(position),
        _ => bail!(UsageError(format!("name the column to predict with --label; {}", describe(layout)))),
    }
}

/// Guesses a column's role from the sample. A column of numbers with a few words in it is still numeric, so that
/// reading reports those words, which are probably mistakes.
fn infer_role(layout: &Layout, position: usize, name: &str) -> ColumnRole {
    // pandas and R write the row numbers under an empty name.
    if name.is_empty() {
        return ColumnRole::Ignored;
    }
    let cells: Vec<&[u8]> = layout.cells(position).map(|(_, cell)| cell).collect();
    let texts = cells.iter().filter(|cell| !resembles_number(cell)).count();
    let mostly_numbers = texts * 10 < cells.len();
    let zero_padded = |cell: &[u8]| cell.len() > 1 && cell[0] == b'0' && index(cell).is_some();
    let is_identifier = fold_name(name).rsplit('_').next() == Some("id") || cells.iter().any(|cell| zero_padded(cell));
    if is_identifier || !mostly_numbers { ColumnRole::Categorical } else { ColumnRole::Numeric }
}
