//! Turns the records of a CSV or TSV file into rows of features.

use anyhow::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::cell::{fold_name, is_missing, number, quoted, resembles_number};
use super::columns::{ColumnRole, Columns};
use super::layout::Layout;
use super::lines::{Lines, Place};
use super::records::Records;
use super::{Label, Row};

/// Gives each row to `visit`. The label's column may be absent only if `labelled` is false.
pub fn read(
    lines: Lines,
    layout: &Layout,
    columns: &Columns,
    labelled: bool,
    mut visit: impl FnMut(Label, &Row) -> Result<()>,
) -> Result<()> {
    let located = columns.locate(layout, labelled)?;
    let width = located.iter().map(|(position, _)| position + 1).fold(layout.width, usize::max);
    let label =
        located.iter().find(|(_, column)| column.role == ColumnRole::Label).map_or(0, |&(position, _)| position);
    let features = located.into_iter().filter(|(_, column)| column.role != ColumnRole::Label);
    let mut features: Vec<_> =
        features.map(|(at, column)| (xxh3_64(fold_name(&column.name).as_bytes()), at, column)).collect();
    // Sums are rounded in this order, so it must not depend on the order of the file's columns.
    features.sort_by_key(|&(key, ..)| key);

    let mut records = Records::new(lines, layout.separator);
    let mut row = Row::default();
    while records.advance(width)? {
        if records.line() <= layout.preamble_lines {
            continue;
        }
        let count = records.cell_count();
        if count < width || (width..count).any(|position| !records.cell(position).is_empty()) {
            return Err(records.place(count.min(width)).error(format!("expected {width} cells, found {count}")));
        }
        row.clear();
        for &(key, position, column) in &features {
            let cell = records.cell(position);
            if column.role == ColumnRole::Categorical {
                row.ones.push(xxh3_64_with_seed(&cell, key));
            } else if let Some(value) = number(&cell, columns.decimal) {
                row.valued.push((key, value as f32));
            } else if is_missing(&cell) {
                row.ones.push(xxh3_64_with_seed(b"", key));
            } else {
                return Err(not_a_number(records.place(position), &column.name, &cell));
            }
        }
        visit(Label { text: &records.cell(label), decimal: columns.decimal, place: records.place(label) }, &row)?;
    }
    Ok(())
}

fn not_a_number(place: Place, column: &str, cell: &[u8]) -> anyhow::Error {
    let cure = if resembles_number(cell) {
        "train with --decimal point (for 1,234.5) or --decimal comma (for 1.234,5)"
    } else {
        "correct or empty the cell"
    };
    let cell = quoted(cell);
    place.error(format!(
        "{cell} is not a finite number, as {column:?} needs; {cure}, or train with --categorical {column:?}"
    ))
}
