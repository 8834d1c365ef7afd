//! A set of free runs of pages. Runs that touch are joined, so what one table gave back can serve another whose
//! extents have a different length.

use std::collections::{BTreeMap, BTreeSet};

/// Pages are numbered from the start of the arena.
pub struct FreeRuns {
    /// No run crosses a multiple of this, because the arena's regions are separate mappings.
    region_pages: usize,
    /// The length of each run, by its first page.
    by_start: BTreeMap<usize, usize>,
    /// The first pages of the runs of each length.
    by_length: BTreeMap<usize, BTreeSet<usize>>,
}

impl FreeRuns {
    pub fn new(region_pages: usize) -> FreeRuns {
        FreeRuns { region_pages, by_start: BTreeMap::new(), by_length: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.by_start.is_empty()
    }

    pub fn add(&mut self, mut start: usize, mut pages: usize) {
        let end = start + pages;
        if !end.is_multiple_of(self.region_pages) {
            pages += self.remove(end).unwrap_or(0);
        }
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
            && !start.is_multiple_of(self.region_pages)
        {
            self.remove(before);
            (start, pages) = (before, pages + length);
        }
        self.insert(start, pages);
    }

    /// Takes `pages` from the shortest run that has so many, and returns the first of them.
    pub fn take(&mut self, pages: usize) -> Option<usize> {
        let start = *self.by_length.range(pages..).next()?.1.first()?;
        let length = self.remove(start)?;
        if length > pages {
            self.insert(start + pages, length - pages);
        }
        Some(start)
    }

    /// Takes the longest run, or its first `most` pages. Returns their start and their number.
    pub fn take_longest(&mut self, most: usize) -> Option<(usize, usize)> {
        let pages = most.min(*self.by_length.last_key_value()?.0);
        Some((self.take(pages)?, pages))
    }

    /// How many pages could be taken in runs of `pages`.
    pub fn usable_pages(&self, pages: usize) -> usize {
        self.by_length.range(pages..).map(|(length, starts)| length / pages * pages * starts.len()).sum()
    }

    fn insert(&mut self, start: usize, pages: usize) {
        self.by_start.insert(start, pages);
        self.by_length.entry(pages).or_default().insert(start);
    }

    fn remove(&mut self, start: usize) -> Option<usize> {
        let pages = self.by_start.remove(&start)?;
        let starts = self.by_length.get_mut(&pages)?;
        starts.remove(&start);
        if starts.is_empty() {
            self.by_length.remove(&pages);
        }
        Some(pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn single_pages_freed_in_any_order_join_into_whole_regions_and_no_further() {
        let (mut runs, mut pages) = (FreeRuns::new(64), Vec::from_iter(0..192));
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
        pages.into_iter().for_each(|page| runs.add(page, 1));
        assert_eq!([1, 5, 64, 65].map(|pages| runs.usable_pages(pages)), [192, 180, 192, 0]);
        assert_eq!([60, 60, 4, 64, 5].map(|pages| runs.take(pages)), [Some(0), Some(64), Some(60), Some(128), None]);
    }
}
