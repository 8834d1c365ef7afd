//! Exports a checkpoint to safetensors with an external merge sort. Each group of partitions is sorted in memory and
//! written to a temporary spill file as a run, and the runs are then merged into the output.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use paramesh_formats::checkpoint::{CheckpointReader, StoredTable};
use paramesh_messages::Shape;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;

use super::Blocks;
use crate::call::block_on;
use crate::{Error, Result};

/// A sorted run in the spill file: `rows` rows in key order from `offset` on. Each row is a key and then its weights.
struct Run {
    offset: u64,
    rows: usize,
}

struct Spilled<'a> {
    table: &'a StoredTable,
    runs: Vec<Run>,
}

impl Spilled<'_> {
    fn rows(&self) -> usize {
        self.runs.iter().map(|run| run.rows).sum()
    }
}

pub fn export(reader: &CheckpointReader, path: &Path, mut progress: impl FnMut(f64)) -> Result<()> {
    let failed = |error: io::Error| Error::Failed(format!("cannot write {}: {error}", path.display()));
    // Put the spill file in the output's directory, which must have free space anyway.
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut spill = BufWriter::new(tempfile::tempfile_in(directory).map_err(failed)?);
    let total = 2.0 * reader.row_counts(|_, _| true).values().sum::<usize>().max(1) as f64;
    let mut done = 0;
    let mut advance = |rows: usize| {
        done += rows;
        progress(done as f64 / total);
    };

    let mut tables = Vec::new();
    for table in &reader.manifest.tables {
        let (width, mut runs) = (table.declared.width(), Vec::new());
        for group in reader.groups(table) {
            let rows = block_on(reader.rows(table, group, width))?;
            runs.push(Run { offset: spill.stream_position().map_err(failed)?, rows: rows.keys.len() });
            for (key, row) in rows.keys.iter().zip(rows.values.chunks(width)) {
                spill
                    .write_all(&key.to_le_bytes())
                    .and_then(|()| spill.write_all(bytemuck::cast_slice(row)))
                    .map_err(failed)?;
            }
            advance(rows.keys.len());
        }
        tables.push(Spilled { table, runs });
    }
    tables.sort_by_key(|spilled| &spilled.table.declared.name);
    let header = header(&tables)?;
    let write = || {
        let spill = spill.into_inner()?;
        let output = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(directory)?;
        write_arrays(&output, &header, &tables, &spill, advance)?;
        output.as_file().sync_all()?;
        output.persist(path)?;
        Ok(())
    };
    write().map_err(failed)
}

/// Builds the safetensors header. The 8-byte key arrays are placed before all the 4-byte value arrays, so that each
/// array is aligned for its type.
fn header(tables: &[Spilled<'_>]) -> Result<Vec<u8>> {
    let (mut keys, mut values) = (Vec::new(), Vec::new());
    for spilled in tables {
        let name = &spilled.table.declared.name;
        match &spilled.table.declared.shape {
            Shape::Table { dim } => {
                keys.push((format!("{name}.keys"), Dtype::I64, vec![spilled.rows()]));
                values.push((format!("{name}.values"), Dtype::F32, vec![spilled.rows(), *dim]));
            }
            Shape::Tensor { shape } => values.push((name.clone(), Dtype::F32, shape.clone())),
        }
    }
    let (mut names, mut arrays, mut end) = (BTreeSet::from(["__metadata__".to_owned()]), Vec::new(), 0);
    for (name, dtype, shape) in keys.into_iter().chain(values) {
        if !names.insert(name.clone()) {
            return Err(Error::Refused(format!("cannot export: the name {name:?} would stand for two things")));
        }
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        arrays.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let metadata = Metadata::new(None, arrays).map_err(|error| Error::Failed(format!("cannot export: {error}")))?;
    let mut json = serde_json::to_vec(&metadata).expect("a header is JSON");
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

fn write_arrays(
    output: &NamedTempFile,
    header: &[u8],
    tables: &[Spilled<'_>],
    spill: &File,
    mut advance: impl FnMut(usize),
) -> io::Result<()> {
    let is_table = |spilled: &&Spilled<'_>| spilled.table.declared.tensor_len().is_none();
    let key_bytes: usize = tables.iter().filter(is_table).map(|spilled| 8 * spilled.rows()).sum();
    let (mut keys, mut values) = (BufWriter::new(output.reopen()?), BufWriter::new(output.reopen()?));
    keys.write_all(header)?;
    values.seek(SeekFrom::Start((header.len() + key_bytes) as u64))?;
    for spilled in tables {
        let mut blocks = (!is_table(&spilled)).then(|| Blocks::new(spilled.table));
        let mut written = Ok(());
        let mut emit = |row: &[f32]| {
            written = std::mem::replace(&mut written, Ok(())).and_then(|()| values.write_all(bytemuck::cast_slice(row)))
        };
        merge(spilled, spill, |key, row| {
            advance(1);
            match &mut blocks {
                Some(blocks) => blocks.take(key, row, &mut emit),
                None => {
                    keys.write_all(&key.to_le_bytes())?;
                    emit(row);
                }
            }
            Ok(())
        })?;
        blocks.into_iter().for_each(|blocks| blocks.finish(&mut emit));
        written?;
    }
    keys.flush().and(values.flush())
}

/// Reads a file from an offset on, without moving its cursor.
struct At<'a>(&'a File, u64);

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

fn merge(spilled: &Spilled<'_>, spill: &File, mut visit: impl FnMut(u64, &[f32]) -> io::Result<()>) -> io::Result<()> {
    let mut runs: Vec<_> = spilled.runs.iter().map(|run| (BufReader::new(At(spill, run.offset)), run.rows)).collect();
    let next_key = |(reader, left): &mut (BufReader<At<'_>>, usize)| -> io::Result<Option<i64>> {
        let (Some(fewer), mut key) = (left.checked_sub(1), [0; 8]) else { return Ok(None) };
        *left = fewer;
        reader.read_exact(&mut key).map(|()| Some(i64::from_le_bytes(key)))
    };
    let mut heads = BinaryHeap::new();
    for (at, run) in runs.iter_mut().enumerate() {
        heads.extend(next_key(run)?.map(|key| Reverse((key, at))));
    }
    let mut row = vec![0f32; spilled.table.declared.width()];
    while let Some(Reverse((key, at))) = heads.pop() {
        runs[at].0.read_exact(bytemuck::cast_slice_mut(&mut row))?;
        visit(key as u64, &row)?;
        heads.extend(next_key(&mut runs[at])?.map(|key| Reverse((key, at))));
    }
    Ok(())
}
