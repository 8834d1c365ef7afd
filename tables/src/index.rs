//! The hash index of one table in one partition: linear probing, in pages of the arena.
//!
//! Slots are in the order of their keys' hashes, give or take a cluster. So a hash is a position that a scan can go on
//! from, however the index has grown or changed meanwhile, and on any copy.

use paramesh_messages::{mix, scale_hash};

use crate::arena::{Address, Arena, PAGE_BYTES};

const PAGE_SLOTS: usize = PAGE_BYTES / size_of::<Slot>();

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Slot {
    pub key: u64,
    /// `Address::NONE` in an empty slot.
    pub row: Address,
    /// The snapshot generation of the row's last change.
    pub stamp: u32,
}

pub struct Index {
    pages: Vec<Address>,
    len: usize,
    salt: u64,
    /// It grows when fuller than this.
    full_percent: usize,
}

impl Index {
    /// Partitions fill at one rate. A different `stagger` for each keeps them from all growing in the same step.
    pub fn new(salt: u64, stagger: u32) -> Index {
        Index { pages: Vec::new(), len: 0, salt, full_percent: 66 + stagger as usize % 10 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn hash(&self, key: u64) -> u64 {
        mix(key ^ self.salt)
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        self.pages.len() * PAGE_SLOTS
    }

    #[inline(always)]
    fn home(&self, key: u64) -> usize {
        scale_hash(self.hash(key), self.capacity())
    }

    #[inline(always)]
    fn after(&self, position: usize) -> usize {
        if position + 1 == self.capacity() { 0 } else { position + 1 }
    }

    #[inline(always)]
    fn address(&self, position: usize) -> Address {
        self.pages[position / PAGE_SLOTS].offset(position % PAGE_SLOTS * size_of::<Slot>())
    }

    #[inline(always)]
    fn slot(&self, arena: &Arena, position: usize) -> Slot {
        arena.get(self.address(position), 1)[0]
    }

    #[inline(always)]
    pub fn slot_mut<'a>(&self, arena: &'a mut Arena, position: usize) -> &'a mut Slot {
        &mut arena.get_mut(self.address(position), 1)[0]
    }

    #[inline(always)]
    pub fn prefetch(&self, arena: &Arena, key: u64) {
        if !self.pages.is_empty() {
            arena.prefetch(self.address(self.home(key)), 2 * size_of::<Slot>());
        }
    }

    /// The slot that holds `key`, or else the empty one where it belongs.
    #[inline(always)]
    pub fn probe(&self, arena: &Arena, key: u64) -> (usize, Slot) {
        if self.pages.is_empty() {
            return (0, Slot::default());
        }
        let mut position = self.home(key);
        loop {
            let page: &[Slot] = arena.get(self.pages[position / PAGE_SLOTS], PAGE_SLOTS);
            for slot in &page[position % PAGE_SLOTS..] {
                if slot.key == key || slot.row == Address::NONE {
                    return (position, *slot);
                }
                position += 1;
            }
            position %= self.capacity();
        }
    }

    /// Adds a key that is not there.
    pub fn insert(&mut self, arena: &mut Arena, slot: Slot) {
        if (self.len + 1) * 100 > self.capacity() * self.full_percent {
            self.resize(arena, (self.pages.len() * 3).div_ceil(2).max(1));
        }
        self.place(arena, slot);
        self.len += 1;
    }

    #[inline(always)]
    fn place(&self, arena: &mut Arena, slot: Slot) {
        let (position, _) = self.probe(arena, slot.key);
        *self.slot_mut(arena, position) = slot;
    }

    /// Makes room for `len` keys in all.
    pub fn reserve(&mut self, arena: &mut Arena, len: usize) {
        if len * 100 > self.capacity() * self.full_percent {
            self.resize(arena, (len * 100).div_ceil(60 * PAGE_SLOTS));
        }
    }

    fn resize(&mut self, arena: &mut Arena, pages: usize) {
        let fresh = (0..pages).map(|_| {
            let page = arena.allocate(1);
            arena.get_mut(page, PAGE_SLOTS).fill(Slot::default());
            page
        });
        let fresh = fresh.collect();
        let mut slots = [Slot::default(); PAGE_SLOTS];
        for page in std::mem::replace(&mut self.pages, fresh) {
            slots.copy_from_slice(arena.get(page, PAGE_SLOTS));
            arena.release(page, 1);
            slots.iter().filter(|slot| slot.row != Address::NONE).for_each(|slot| self.place(arena, *slot));
        }
    }

    /// Removes `key` and closes the gap, so that no tombstones build up.
    pub fn remove(&mut self, arena: &mut Arena, key: u64) -> Option<Address> {
        let (mut gap, removed) = self.probe(arena, key);
        if removed.row == Address::NONE {
            return None;
        }
        let distance = |from: usize, to: usize| if to >= from { to - from } else { to + self.capacity() - from };
        let mut position = gap;
        loop {
            position = self.after(position);
            let slot = self.slot(arena, position);
            if slot.row == Address::NONE {
                break;
            }
            if distance(self.home(slot.key), position) >= distance(gap, position) {
                *self.slot_mut(arena, gap) = slot;
                gap = position;
            }
        }
        *self.slot_mut(arena, gap) = Slot::default();
        self.len -= 1;
        Some(removed.row)
    }

    /// Appends about `count` slots to `out`: those whose hash is at least `from` and below the one returned, if any.
    pub fn scan(&self, arena: &Arena, from: u64, count: usize, out: &mut Vec<Slot>) -> Option<u64> {
        if self.len == 0 {
            return None;
        }
        let span = ((count.max(1) as u128) << 64) / self.len as u128;
        let next = u64::try_from(u128::from(from) + span).ok();
        let first = scale_hash(from, self.capacity());
        let homes = next.map_or(self.capacity() - 1, |next| scale_hash(next, self.capacity())) - first;
        let mut position = first;
        for walked in 0..self.capacity() {
            let slot = self.slot(arena, position);
            if slot.row != Address::NONE {
                let hash = self.hash(slot.key);
                if hash >= from && next.is_none_or(|next| hash < next) {
                    out.push(slot);
                }
            } else if walked >= homes {
                break;
            }
            position = self.after(position);
        }
        next
    }

    pub fn release(self, arena: &mut Arena) {
        self.pages.into_iter().for_each(|page| arena.release(page, 1));
    }
}
