//! Sums sections of gradients, key by key.

use paramesh_messages::{Blob, Section, SectionWriter, mix};

/// Adds up `sections`, all of one table, from left to right, and divides by `divisor`.
/// The result has the first section's argument.
pub fn merge(sections: &[Section<'_>], divisor: u32) -> Blob {
    let Section { table, width, argument, .. } = sections[0];
    let total: usize = sections.iter().map(|section| section.keys.len()).sum();
    let mask = (2 * total).next_power_of_two() - 1;
    let mut slots = vec![u32::MAX; mask + 1];
    let mut keys = Vec::with_capacity(total);
    let mut targets = Vec::with_capacity(total);
    for &key in sections.iter().flat_map(|section| section.keys) {
        let mut slot = mix(key) as usize & mask;
        while slots[slot] != u32::MAX && keys[slots[slot] as usize] != key {
            slot = (slot + 1) & mask;
        }
        if slots[slot] == u32::MAX {
            slots[slot] = keys.len() as u32;
            keys.push(key);
        }
        targets.push(slots[slot] as usize);
    }

    let mut writer = SectionWriter::new(Section::size(keys.len(), width));
    let sums = writer.add(table, argument, &keys, width);
    let mut seen = 0;
    for (row, target) in sections.iter().flat_map(|section| section.values.chunks_exact(width)).zip(targets) {
        let sum = &mut sums[target * width..][..width];
        if target == seen {
            sum.copy_from_slice(row);
            seen += 1;
        } else {
            sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
    }
    if divisor > 1 {
        sums.iter_mut().for_each(|sum| *sum /= divisor as f32);
    }
    writer.finish()
}
