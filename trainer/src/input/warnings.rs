//! Warnings about cells that are valid, but may not mean what their author intended.

use foldhash::HashMap;

use super::cell::{index, quoted};
use super::columns::{ColumnRole, Columns};
use super::layout::Layout;
use super::lines::Place;

/// A column with more distinct values than this holds identifiers or free text, where values that differ only in case
/// or a final period are normal.
const MAX_KEYWORDS: usize = 100;

/// At most one warning for each column, judged from the start of the file.
pub fn about<'a>(layout: &'a Layout, columns: &'a Columns) -> impl Iterator<Item = String> + 'a {
    // Spreadsheets use semicolons as separators in the locales that write 1234 as 1.234.
    let points_may_group = layout.separator == b';' && columns.decimal.is_none();
    columns.columns.iter().enumerate().filter_map(move |(position, column)| {
        let cells = layout.cells(position);
        let (line, warning) = match column.role {
            ColumnRole::Categorical => similar_spellings(cells),
            ColumnRole::Numeric | ColumnRole::Label if points_may_group => grouped_thousands(cells),
            _ => None,
        }?;
        Some(format!("{}: {warning}", Place { file: &layout.file, line, column: position + 1 }))
    })
}

fn similar_spellings<'a>(cells: impl Iterator<Item = (u64, &'a [u8])>) -> Option<(u64, String)> {
    let mut spellings = HashMap::default();
    let mut warning = None;
    for (line, cell) in cells {
        let first = *spellings.entry(cell.strip_suffix(b".").unwrap_or(cell).to_ascii_lowercase()).or_insert(cell);
        if first != cell && warning.is_none() {
            let (first, cell) = (quoted(first), quoted(cell));
            warning =
                Some((line, format!("{cell} and {first} are read as two values; if they are one, spell them alike")));
        }
        if spellings.len() > MAX_KEYWORDS {
            return None;
        }
    }
    warning
}

fn grouped_thousands<'a>(cells: impl Iterator<Item = (u64, &'a [u8])>) -> Option<(u64, String)> {
    let is_grouped = |cell: &[u8]| match cell.strip_prefix(b"-").unwrap_or(cell) {
        [high @ .., b'.', _, _, b'0'..=b'9'] => index(high).is_some_and(|high| (1..1000).contains(&high)),
        _ => false,
    };
    let mut pointed = cells.filter(|(_, cell)| cell.contains(&b'.')).peekable();
    let &(line, first) = pointed.peek()?;
    let warning =
        format!("{} is read as a fraction; if its point separates thousands, pass --decimal comma", quoted(first));
    pointed.all(|(_, cell)| is_grouped(cell)).then_some((line, warning))
}
