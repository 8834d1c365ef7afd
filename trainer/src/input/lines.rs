//! A data file as numbered lines, whatever its compression, byte-order mark and line ends.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;

/// A longer row is refused, so that a file with no line ends is not read whole into memory.
pub const MAX_ROW_BYTES: usize = 16 << 20;
/// The layout of a file is judged from this much of its start, or from `SAMPLE_LINES` lines if those are longer.
const SAMPLE_BYTES: usize = 1 << 20;
const SAMPLE_LINES: u64 = 16;
const BUFFER_BYTES: usize = 1 << 16;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Reads forwards only, so a pipe serves as well as a file.
pub struct Lines {
    name: String,
    reader: Box<dyn BufRead>,
    line: Vec<u8>,
    number: u64,
    /// The last line ended with a carriage return, so a line feed that follows belongs to it.
    after_return: bool,
}

impl Lines {
    /// Opens `path`, and advances `progress` by the bytes taken from it.
    pub fn open(path: &Path, progress: &ProgressBar) -> Result<Self> {
        let name = path.display().to_string();
        let open = || -> io::Result<Box<dyn Read>> {
            let mut file = BufReader::with_capacity(BUFFER_BYTES, progress.wrap_read(File::open(path)?));
            let compressed = file.fill_buf()?.starts_with(&GZIP_MAGIC);
            Ok(if compressed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
        };
        let bytes = open().with_context(|| format!("cannot read {name}"))?;
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self::new(name, BufReader::with_capacity(BUFFER_BYTES, text)))
    }

    fn new(name: String, reader: impl BufRead + 'static) -> Self {
        Self { name, reader: Box::new(reader), line: Vec::new(), number: 0, after_return: false }
    }

    /// Copies the first lines, and returns a reader that starts with them again.
    pub fn sample(mut self) -> Result<(Sample, Self)> {
        let mut text = Vec::new();
        while (text.len() < SAMPLE_BYTES || self.number < SAMPLE_LINES) && self.advance()? {
            if self.number == 1 && self.line.contains(&0) {
                bail!("{} is not a text file: save it as CSV or libsvm, plain or gzip", self.name);
            }
            text.extend_from_slice(&self.line);
            text.push(b'\n');
        }
        self.skip_line_feed()?;
        let sample = Sample { name: self.name.clone(), text: text.clone() };
        Ok((sample, Self::new(self.name, Cursor::new(text).chain(self.reader))))
    }

    /// Moves to the next line, or returns false at the end of the file.
    pub fn advance(&mut self) -> Result<bool> {
        self.skip_line_feed()?;
        self.line.clear();
        self.number += 1;
        loop {
            let buffer = self.reader.fill_buf().with_context(|| format!("cannot read {}", self.name))?;
            if buffer.is_empty() {
                return Ok(!self.line.is_empty());
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            self.line.extend_from_slice(&buffer[..length]);
            self.after_return = buffer.get(length) == Some(&b'\r');
            self.reader.consume(length + usize::from(end.is_some()));
            if self.line.len() > MAX_ROW_BYTES {
                let limit = MAX_ROW_BYTES >> 20;
                bail!("{}, line {}: the line is longer than the limit of {limit} MiB", self.name, self.number);
            }
            if end.is_some() {
                return Ok(true);
            }
        }
    }

    fn skip_line_feed(&mut self) -> Result<()> {
        if std::mem::take(&mut self.after_return) {
            let buffer = self.reader.fill_buf().with_context(|| format!("cannot read {}", self.name))?;
            let length = usize::from(buffer.first() == Some(&b'\n'));
            self.reader.consume(length);
        }
        Ok(())
    }

    /// The current line, without its line end.
    pub fn line(&self) -> &[u8] {
        &self.line
    }

    /// The current line's number, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

/// The first lines of a file, which can be read many times.
pub struct Sample {
    pub name: String,
    text: Vec<u8>,
}

impl Sample {
    pub fn lines(&self) -> Lines {
        Lines::new(self.name.clone(), Cursor::new(self.text.clone()))
    }

    pub fn is_empty(&self) -> bool {
        self.text.trim_ascii().is_empty()
    }

    /// The lines that are neither blank nor comments.
    pub fn content(&self) -> impl Iterator<Item = &[u8]> {
        let lines = self.text.split(|&byte| byte == b'\n');
        lines.filter(|line| !matches!(line.trim_ascii_start().first(), None | Some(b'#')))
    }
}

/// A position in a data file, for messages. `column` counts from 1: cells in a table, or bytes in a sparse row.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a str,
    pub line: u64,
    pub column: usize,
}

impl Place<'_> {
    pub fn error(self, problem: impl Display) -> anyhow::Error {
        anyhow!("{self}: {problem}")
    }
}

impl Display for Place<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, line {}, column {}", self.file, self.line, self.column)
    }
}
