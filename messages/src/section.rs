//! Sections: the keys and values of one table, laid out raw. A blob holds any number of them, back to back.
//!
//! A section is four `u32` (table, key count, values per key, argument), the keys, the values, and padding to 8 bytes.

use std::ops::Range;

use crate::{Blob, Buffer, PartitionId, TableDef, TableId};

const HEADER_BYTES: usize = 16;

#[derive(Debug, Clone, Copy)]
pub struct Section<'a> {
    pub table: TableId,
    /// Values per key. It is 0 where only keys travel.
    pub width: usize,
    pub argument: Argument,
    pub keys: &'a [u64],
    pub values: &'a [f32],
}

/// The one setting that travels with a section. Its meaning depends on what the section is for, and only its 32 bits are
/// sent and stored, so each meaning has a constructor and an accessor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Argument(u32);

impl Argument {
    pub const NONE: Argument = Argument(0);

    /// For a push.
    #[inline]
    pub fn from_learning_rate(lr: f32) -> Argument {
        Argument(lr.to_bits())
    }

    #[inline]
    pub fn learning_rate(self) -> f32 {
        f32::from_bits(self.0)
    }

    /// For a pull: whether keys with no row read as zeros, rather than as their first value.
    pub fn from_zeros_if_missing(zeros: bool) -> Argument {
        Argument(zeros.into())
    }

    #[inline]
    pub fn zeros_if_missing(self) -> bool {
        self.0 == 1
    }

    /// For a load: how many updates the table has had. With 0, the table keeps its count.
    pub fn from_update_count(count: u64) -> Argument {
        Argument(count.try_into().unwrap_or(u32::MAX))
    }

    pub fn update_count(self) -> Option<u64> {
        (self.0 != 0).then_some(self.0.into())
    }

    /// For the rows of a new copy: whether the scan has reached their partition, so that all its rows are about to come.
    pub fn from_is_scanned(is_scanned: bool) -> Argument {
        Argument(is_scanned.into())
    }

    pub fn is_scanned(self) -> bool {
        self.0 == 1
    }

    /// For a block of admission counts: 0 for the present period, and 1 for the last.
    pub fn from_period(period: usize) -> Argument {
        Argument(period as u32)
    }

    pub fn period(self) -> usize {
        self.0 as usize
    }
}

impl Section<'_> {
    #[inline]
    pub fn size(count: usize, width: usize) -> usize {
        HEADER_BYTES + count * 8 + (count * width * 4).next_multiple_of(8)
    }

    pub fn to_blob(&self) -> Blob {
        let mut writer = SectionWriter::new(Section::size(self.keys.len(), self.width));
        writer.add(self.table, self.argument, self.keys, self.width).copy_from_slice(self.values);
        writer.finish()
    }
}

/// The sections of `blob`, up to the first that is malformed.
#[inline]
pub fn sections(blob: &Blob) -> Sections<'_> {
    Sections { bytes: blob, last: 0..0 }
}

#[derive(Clone)]
pub struct Sections<'a> {
    bytes: &'a [u8],
    last: Range<usize>,
}

impl Sections<'_> {
    /// Where in the blob the section just returned lies.
    pub fn last_range(&self) -> Range<usize> {
        self.last.clone()
    }

    /// Whether the sections returned so far make up the whole blob.
    pub fn is_exhausted(&self) -> bool {
        self.last.end == self.bytes.len()
    }
}

impl<'a> Iterator for Sections<'a> {
    type Item = Section<'a>;

    #[inline]
    fn next(&mut self) -> Option<Section<'a>> {
        let (header, rest) = self.bytes[self.last.end..].split_at_checked(HEADER_BYTES)?;
        let [table, count, width, argument]: [u32; 4] = bytemuck::pod_read_unaligned(header);
        let (count, width) = (count as usize, width as usize);
        let (keys, rest) = rest.split_at_checked(count * 8)?;
        let value_bytes = (count * width).checked_mul(4)?;
        let values = &rest.get(..value_bytes.checked_next_multiple_of(8)?)?[..value_bytes];
        self.last = self.last.end..self.last.end + Section::size(count, width);
        let (keys, values) = (bytemuck::cast_slice(keys), bytemuck::cast_slice(values));
        Some(Section { table: TableId(table), width, argument: Argument(argument), keys, values })
    }
}

/// The part of `blob` whose keys are in the partitions that it should `keep`. There are `count` partitions in all.
///
/// Every section stays, even with no keys, and a malformed blob stays whole. So each slice of a write is refused for
/// whatever the whole write would be refused for. The section of a table that `table` does not know stays whole too.
pub fn slice_sections<'a>(
    blob: &Blob,
    keep: impl Fn(PartitionId) -> bool,
    count: usize,
    table: impl Fn(TableId) -> Option<&'a TableDef>,
) -> Blob {
    let (mut writer, mut all) = (SectionWriter::new(blob.len()), sections(blob));
    for Section { table: id, width, argument, keys, values } in &mut all {
        let home = table(id).map(|def| def.declared.partitioner(count));
        let kept = Vec::from_iter((0..keys.len()).filter(|&at| home.as_ref().is_none_or(|home| keep(home(keys[at])))));
        let (kept_keys, kept_values) = writer.add_empty(id, argument, kept.len(), width);
        for (place, &at) in kept.iter().enumerate() {
            kept_keys[place] = keys[at];
            kept_values[place * width..][..width].copy_from_slice(&values[at * width..][..width]);
        }
    }
    // The copy lets go of a buffer that was made for the whole blob.
    if all.is_exhausted() { Blob::copy_of(&writer.finish()) } else { blob.clone() }
}

/// Fills a buffer whose size is known beforehand.
pub struct SectionWriter {
    buffer: Buffer,
    written: usize,
}

impl SectionWriter {
    pub fn new(capacity_bytes: usize) -> Self {
        SectionWriter { buffer: Buffer::new(capacity_bytes), written: 0 }
    }

    /// Adds a section, and returns its values for the caller to fill in.
    #[inline]
    pub fn add(&mut self, table: TableId, argument: Argument, keys: &[u64], width: usize) -> &mut [f32] {
        let (places, values) = self.add_empty(table, argument, keys.len(), width);
        places.copy_from_slice(keys);
        values
    }

    /// The same, but the caller fills in the keys too.
    #[inline]
    pub fn add_empty(
        &mut self,
        table: TableId,
        argument: Argument,
        count: usize,
        width: usize,
    ) -> (&mut [u64], &mut [f32]) {
        let start = self.written;
        self.written += Section::size(count, width);
        let (header, rest) = self.buffer[start..self.written].split_at_mut(HEADER_BYTES);
        header.copy_from_slice(bytemuck::bytes_of(&[table.0, count as u32, width as u32, argument.0]));
        let (key_bytes, rest) = rest.split_at_mut(count * 8);
        let (values, padding) = bytemuck::cast_slice_mut::<u8, f32>(rest).split_at_mut(count * width);
        if let Some(padding) = padding.first_mut() {
            *padding = 0.0;
        }
        (bytemuck::cast_slice_mut(key_bytes), values)
    }

    pub fn written(&self) -> usize {
        self.written
    }

    pub fn finish(mut self) -> Blob {
        self.buffer.truncate(self.written);
        self.buffer.freeze()
    }
}
