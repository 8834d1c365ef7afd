//! The pass that gives rows their gradients.

use std::cell::RefCell;

use paramesh_messages::{Declaration, Dtype, Layout};

use super::rules::{self, Rule};
use super::{INFINITE, Kernel, MOST_UNROLLED, Vectors, bf16, magnitude, unrolled};
use crate::arena::{Address, Arena};
use crate::index::Slot;

#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub layout: &'a Layout,
    /// One for each gradient, and then those that are wanted next. A slot with no row is passed over.
    pub slots: &'a [Slot],
    /// Of a row.
    pub lines: usize,
    pub gradients: &'a [f32],
    pub lr: f32,
    /// Which of the table's updates this is, from 1.
    pub count: u64,
}

/// Returns how many rows it left as they were, because their result would not have been finite.
pub fn update(vectors: Vectors, table: &Declaration, arena: &mut Arena, update: Update<'_>) -> u64 {
    thread_local! {
        static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
    }
    SCRATCH.with_borrow_mut(|scratch| {
        if scratch.len() < 4 * update.layout.width {
            scratch.resize(4 * update.layout.width, 0.0);
        }
        rules::dispatch(table, update.lr, update.count, Pass { vectors, arena, update, scratch })
    })
}

/// One pass over rows, waiting to be told its rule.
pub(super) struct Pass<'a> {
    vectors: Vectors,
    arena: &'a mut Arena,
    update: Update<'a>,
    scratch: &'a mut [f32],
}

impl Pass<'_> {
    pub(super) fn apply<R: Rule>(self, rule: R) -> u64 {
        self.vectors.run((self, rule))
    }
}

/// A row's weights, and each of its states for every weight. Those that the rule does not have are empty.
type Planes<'a> = [&'a mut [f32]; 3];

#[inline(always)]
fn planes<'a, R: Rule>(weights: &'a mut [f32], state: &'a mut [f32]) -> (Planes<'a>, &'a mut [f32]) {
    let (first, rest) = state.split_at_mut(if R::STATES > 0 { weights.len() } else { 0 });
    let (second, shared) = rest.split_at_mut(if R::STATES > 1 { weights.len() } else { 0 });
    ([weights, first, second], shared)
}

impl<R: Rule> Kernel for (Pass<'_>, R) {
    type Output = u64;

    #[inline(always)]
    fn run<const LANES: usize>(self) -> u64 {
        let (Pass { arena, update, scratch, .. }, rule) = self;
        let layout = *update.layout;
        if LANES == 1 || layout.dtype != Dtype::F32 || layout.width > MOST_UNROLLED {
            return rows::<R, LANES>(rule, arena, update, scratch);
        }
        // The scratch memory is a local array here, which the compiler can turn into registers.
        unrolled(
            layout.width,
            #[inline(always)]
            |width| {
                let layout = &Layout { width, weight_words: width, dtype: Dtype::F32, ..layout };
                rows::<R, LANES>(rule, arena, Update { layout, ..update }, &mut [0.0; 4 * MOST_UNROLLED])
            },
        )
    }
}

#[inline(always)]
fn rows<R: Rule, const LANES: usize>(mut rule: R, arena: &mut Arena, update: Update<'_>, scratch: &mut [f32]) -> u64 {
    let Layout { width, weight_words, dtype, .. } = *update.layout;
    let state_words = R::STATES * width + R::SHARED;
    let (widened, scratch) = scratch.split_at_mut(width);
    // The row as it was. Writing in place and rarely undoing is cheaper than checking first.
    let (old_weights, old_state) = scratch.split_at_mut(width);
    let (mut undo, _) = planes::<R>(old_weights, old_state);
    let mut skipped = 0;
    for (at, (slot, gradient)) in update.slots.iter().zip(update.gradients.chunks_exact(width)).enumerate() {
        arena.read_ahead(update.slots, at, update.lines);
        if slot.row == Address::NONE {
            continue;
        }
        let (stored, state) = arena.get_mut(slot.row, weight_words + state_words).split_at_mut(weight_words);
        let weights = if dtype == Dtype::F32 {
            &mut stored[..width]
        } else {
            bf16::widen(stored, widened);
            &mut *widened
        };
        let (mut row, shared) = planes::<R>(weights, state);
        let new_shared = if R::SHARED == 1 { rule.begin_row(row[0], gradient, shared[0]) } else { 0.0 };
        let mut finite = new_shared.is_finite() & sweep::<R, LANES>(&rule, &mut row, gradient, &mut undo, 0);
        if width % LANES != 0 {
            if LANES > 4 {
                finite &= sweep::<R, 4>(&rule, &mut row, gradient, &mut undo, width - width % LANES);
            }
            finite &= sweep::<R, 1>(&rule, &mut row, gradient, &mut undo, width - width % 4);
        }
        if !finite {
            row.iter_mut().zip(&undo).for_each(|(plane, old)| plane.copy_from_slice(old));
            skipped += 1;
            continue;
        }
        if R::SHARED == 1 {
            shared[0] = new_shared;
        }
        if dtype != Dtype::F32 {
            bf16::store_stochastic(widened, slot.key, update.count, stored);
        }
    }
    skipped
}

/// Updates a row from `column` on, for as long as `N` weights are left. Returns whether all results are finite.
#[inline(always)]
fn sweep<R: Rule, const N: usize>(
    rule: &R,
    row: &mut Planes<'_>,
    gradient: &[f32],
    undo: &mut Planes<'_>,
    mut column: usize,
) -> bool {
    let width = gradient.len();
    assert!((0..=R::STATES).all(|plane| row[plane].len() == width && undo[plane].len() == width));
    let mut largest = [0; N];
    while column + N <= width {
        let mut lanes = [[0.0; N]; 3];
        // SAFETY: the gradient and the planes that the rule has are `width` long, which is at least `column + N`.
        let gradient = unsafe {
            for plane in 0..=R::STATES {
                lanes[plane] = row[plane].as_ptr().add(column).cast::<[f32; N]>().read();
                undo[plane].as_mut_ptr().add(column).cast::<[f32; N]>().write(lanes[plane]);
            }
            gradient.as_ptr().add(column).cast::<[f32; N]>().read()
        };
        let [weights, first, second] = &mut lanes;
        for lane in 0..N {
            [weights[lane], first[lane], second[lane]] =
                rule.step([weights[lane], first[lane], second[lane]], gradient[lane]);
            let size = magnitude(weights[lane]).max(magnitude(first[lane])).max(magnitude(second[lane]));
            largest[lane] = largest[lane].max(size);
        }
        for plane in 0..=R::STATES {
            // SAFETY: these are the places that were just read.
            unsafe { row[plane].as_mut_ptr().add(column).cast::<[f32; N]>().write(lanes[plane]) };
        }
        column += N;
    }
    largest.iter().fold(true, |finite, &size| finite & (size < INFINITE))
}
