//! The formats that list each row's features by index: libsvm, libffm and dummy.

use anyhow::Result;

use super::cell::{index, leading_index, number, quoted};
use super::lines::{Lines, Place, Sample};
use super::{Format, Label, Row};

/// How many lines vote on a file's format.
const VOTERS: usize = 200;

/// Returns the format that most of the sample's lines are in, or `None` if no line shows a format.
pub fn detect(sample: &Sample) -> Option<Format> {
    let votes: Vec<Format> = sample.content().take(VOTERS).filter_map(vote).collect();
    let count = |format| votes.iter().filter(|&&vote| vote == format).count();
    // In a tie, the format that is later in this list wins.
    let candidates = [Format::Csv, Format::Dummy, Format::Libffm, Format::Libsvm];
    candidates.into_iter().max_by_key(|&format| count(format)).filter(|_| !votes.is_empty())
}

fn vote(line: &[u8]) -> Option<Format> {
    let line = without_comment(line);
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty() && !word.starts_with(b"qid:"));
    let first = words.next()?;
    let has_separator = |text: &[u8]| text.iter().any(|byte| b",;|\t".contains(byte));
    if has_separator(first) {
        return Some(Format::Csv);
    }
    // A label alone fits any format. If the first word is `index:value`, the row has no label and that is a feature.
    let features: Vec<&[u8]> = Some(first).filter(|word| word.contains(&b':')).into_iter().chain(words).collect();
    if features.is_empty() {
        return None;
    }
    let mostly = |format| 2 * features.iter().filter(|word| feature(word, format).is_some()).count() > features.len();
    let indexed = [Format::Libsvm, Format::Libffm].into_iter().find(|&format| mostly(format));
    // The dummy format may have one tab after the label. Integers that are all separated by tabs are a TSV row.
    let tabs = memchr::memchr_iter(b'\t', line).count();
    let listed = tabs < features.len().min(2) && features.iter().all(|word| index(word).is_some());
    indexed.or(listed.then_some(Format::Dummy)).or(has_separator(line).then_some(Format::Csv))
}

fn without_comment(line: &[u8]) -> &[u8] {
    &line[..memchr::memchr(b'#', line).unwrap_or(line.len())]
}

/// The text up to the first space, and the rest.
fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()))
}

/// The feature that `text` starts with, as its key and value, and what follows it.
#[inline]
fn feature(text: &[u8], format: Format) -> Option<((u64, f32), &[u8])> {
    let ends_word = |rest: &[u8]| rest.first().is_none_or(u8::is_ascii_whitespace);
    let (mut key, mut rest) = leading_index(text)?;
    if format == Format::Dummy {
        return ends_word(rest).then_some(((key, 1.0), rest));
    }
    if format == Format::Libffm {
        (key, rest) = leading_index(rest.strip_prefix(b":")?)?;
    }
    let value = rest.strip_prefix(b":")?;
    if let Some((whole, rest)) = leading_index(value).filter(|(_, rest)| ends_word(rest)) {
        return Some(((key, whole as f64 as f32), rest));
    }
    let (value, rest) = split_word(value);
    Some(((key, number(value, None)? as f32), rest))
}

/// Gives each row to `visit`. A row may lack its label only if `labelled` is false.
pub fn read(
    mut lines: Lines,
    format: Format,
    labelled: bool,
    mut visit: impl FnMut(Label, &Row) -> Result<()>,
) -> Result<()> {
    let mut features = Vec::new();
    let mut row = Row::default();
    while lines.advance()? {
        let line = without_comment(lines.line());
        let place =
            |rest: &[u8]| Place { file: lines.name(), line: lines.number(), column: line.len() - rest.len() + 1 };
        let start = line.trim_ascii_start();
        if start.is_empty() {
            continue;
        }
        let (label, mut rest) = split_word(start);
        let unlabelled = label.contains(&b':');
        if labelled && (unlabelled || label.contains(&b',')) {
            let what = if unlabelled { "a feature" } else { "a list of labels" };
            return Err(place(start).error(format!("{} is {what}, but a row must start with one label", quoted(label))));
        }
        if unlabelled {
            rest = start;
        }
        features.clear();
        while let text @ [_, ..] = rest.trim_ascii_start() {
            rest = match (feature(text, format), text.starts_with(b"qid:")) {
                (Some((feature, rest)), _) => {
                    features.push(feature);
                    rest
                }
                (None, true) => split_word(text).1,
                (None, false) => return Err(place(text).error(malformed(split_word(text).0, format))),
            };
        }
        merge(&mut features, &mut row);
        visit(Label { text: label, decimal: None, place: place(start) }, &row)?;
    }
    Ok(())
}

fn malformed(word: &[u8], format: Format) -> String {
    let expected = match format {
        Format::Dummy => "the dummy format's index, a whole number below 2^64",
        Format::Libffm => "libffm's field:index:value, with a whole index below 2^64 and a finite value",
        _ => "libsvm's index:value, with a whole index below 2^64 and a finite value",
    };
    format!("{} is not {expected} (for another format, pass --format)", quoted(word))
}

/// Puts features in order of index, adds up repeats and drops zeros, so that equal rows are stored alike.
fn merge(features: &mut [(u64, f32)], row: &mut Row) {
    features.sort_by_key(|&(key, _)| key);
    row.clear();
    for repeats in features.chunk_by(|a, b| a.0 == b.0) {
        let value = repeats.iter().map(|&(_, value)| value).sum::<f32>().clamp(f32::MIN, f32::MAX);
        if value == 1.0 {
            row.ones.push(repeats[0].0);
        } else if value != 0.0 {
            row.valued.push((repeats[0].0, value));
        }
    }
}
