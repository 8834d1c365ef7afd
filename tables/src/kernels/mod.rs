//! The loops that touch every float, and all of the project's unsafe code.
//!
//! Each loop is written once, over a fixed number of lanes, and compiled for each vector width. The arithmetic is
//! IEEE add, multiply, divide and square root in a fixed order, so every width gives the scalar bits (REPEAT).
#![allow(unsafe_code)]

mod rules;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::sync::LazyLock;

use memmap2::{MmapMut, UncheckedAdvice};
use paramesh_messages::Declaration;
use rules::Rule;

use crate::arena::{Address, Arena};

/// How many rows ahead a loop asks for memory.
pub const AHEAD: usize = 16;

/// An instruction set that this processor has. Only [`Vectors::available`] makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Vectors(Width);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Width {
    Scalar,
    /// SSE2 or NEON, which every processor of its architecture has.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Vectors {
    /// From the scalar path to the widest.
    pub fn available() -> Vec<Vectors> {
        let widths = [
            Some(Width::Scalar),
            Some(Width::Baseline),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx2").then_some(Width::Avx2),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx512f").then_some(Width::Avx512),
        ];
        widths.into_iter().flatten().map(Vectors).collect()
    }

    pub fn best() -> Vectors {
        static BEST: LazyLock<Vectors> = LazyLock::new(|| Vectors::available().pop().expect("there is a scalar path"));
        *BEST
    }

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2")]
        fn avx2<K: Kernel>(kernel: K) -> K::Output {
            kernel.run::<8>()
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f")]
        fn avx512<K: Kernel>(kernel: K) -> K::Output {
            kernel.run::<16>()
        }
        match self.0 {
            Width::Scalar => kernel.run::<1>(),
            Width::Baseline => kernel.run::<4>(),
            // SAFETY: `available` makes this value only where the processor has AVX2.
            #[cfg(target_arch = "x86_64")]
            Width::Avx2 => unsafe { avx2(kernel) },
            // SAFETY: `available` makes this value only where the processor has AVX-512.
            #[cfg(target_arch = "x86_64")]
            Width::Avx512 => unsafe { avx512(kernel) },
        }
    }
}

/// A loop over `LANES` floats at a time. It must be inlined, to be compiled with its caller's instruction set.
trait Kernel {
    type Output;
    fn run<const LANES: usize>(self) -> Self::Output;
}

/// Orders floats by size, with infinity and NaN on top.
#[inline(always)]
fn magnitude(value: f32) -> i32 {
    value.to_bits() as i32 & i32::MAX
}

const INFINITE: i32 = f32::INFINITY.to_bits() as i32;

/// The position of the first NaN or infinity.
pub fn first_non_finite(values: &[f32]) -> Option<usize> {
    struct Largest<'a>(&'a [f32]);
    impl Kernel for Largest<'_> {
        type Output = i32;
        #[inline(always)]
        fn run<const LANES: usize>(self) -> i32 {
            self.0.iter().fold(0, |largest, &value| largest.max(magnitude(value)))
        }
    }
    if Vectors::best().run(Largest(values)) < INFINITE {
        return None;
    }
    values.iter().position(|value| !value.is_finite())
}

#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub addresses: &'a [Address],
    pub gradients: &'a [f32],
    pub lr: f32,
    /// Which of the table's updates this is, from 1.
    pub count: u64,
}

pub fn update(vectors: Vectors, table: &Declaration, width: usize, arena: &mut Arena, update: Update<'_>) -> u64 {
    thread_local! {
        static UNDO: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
    }
    UNDO.with_borrow_mut(|undo| {
        if undo.len() < 3 * width {
            undo.resize(3 * width, 0.0);
        }
        rules::dispatch(table, update.lr, update.count, Pass { vectors, width, arena, update, undo })
    })
}

/// One pass over rows, waiting to be told its rule.
struct Pass<'a> {
    vectors: Vectors,
    width: usize,
    arena: &'a mut Arena,
    update: Update<'a>,
    /// The row as it was. Writing in place and rarely undoing is cheaper than checking first.
    undo: &'a mut [f32],
}

impl Pass<'_> {
    fn apply<R: Rule>(self, rule: R) -> u64 {
        self.vectors.run((self, rule))
    }
}

impl<R: Rule> Kernel for (Pass<'_>, R) {
    type Output = u64;

    #[inline(always)]
    fn run<const LANES: usize>(self) -> u64 {
        let (Pass { width, arena, update, undo, .. }, mut rule) = self;
        let spread = width * (1 + R::STATES);
        let row_len = spread + R::SHARED;
        let undo = &mut undo[..row_len];
        let mut skipped = 0;
        for (at, (&address, gradient)) in update.addresses.iter().zip(update.gradients.chunks_exact(width)).enumerate()
        {
            if let Some(&later) = update.addresses.get(at + AHEAD) {
                arena.prefetch(later, row_len * 4);
            }
            let row: &mut [f32] = arena.get_mut(address, row_len);
            let mut finite = true;
            if R::SHARED == 1 {
                undo[spread] = row[spread];
                row[spread] = rule.begin_row(&row[..width], gradient, row[spread]);
                finite = row[spread].is_finite();
            }
            let mut column = 0;
            finite &= sweep::<R, LANES>(&rule, row, gradient, undo, &mut column);
            if column < width {
                if LANES > 4 {
                    finite &= sweep::<R, 4>(&rule, row, gradient, undo, &mut column);
                }
                finite &= sweep::<R, 1>(&rule, row, gradient, undo, &mut column);
            }
            if !finite {
                row.copy_from_slice(undo);
                skipped += 1;
            }
        }
        skipped
    }
}

/// Updates a row from `column` on, for as long as `N` weights are left. Returns whether all results are finite.
#[inline(always)]
fn sweep<R: Rule, const N: usize>(
    rule: &R,
    row: &mut [f32],
    gradient: &[f32],
    undo: &mut [f32],
    column: &mut usize,
) -> bool {
    let width = gradient.len();
    let mut largest = [0; N];
    while let Some(gradient) = gradient[*column..].first_chunk::<N>() {
        let gradient = *gradient;
        let mut planes = [[0.0; N]; 3];
        for (plane, lanes) in planes.iter_mut().enumerate().take(1 + R::STATES) {
            let at = plane * width + *column;
            lanes.copy_from_slice(&row[at..at + N]);
            undo[at..at + N].copy_from_slice(lanes);
        }
        let [weights, first, second] = &mut planes;
        for lane in 0..N {
            [weights[lane], first[lane], second[lane]] =
                rule.step([weights[lane], first[lane], second[lane]], gradient[lane]);
            let size = magnitude(weights[lane]).max(magnitude(first[lane])).max(magnitude(second[lane]));
            largest[lane] = largest[lane].max(size);
        }
        for (plane, lanes) in planes.iter().enumerate().take(1 + R::STATES) {
            let at = plane * width + *column;
            row[at..at + N].copy_from_slice(lanes);
        }
        *column += N;
    }
    largest.iter().fold(true, |finite, &size| finite & (size < INFINITE))
}

#[inline(always)]
pub fn prefetch(pointer: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that reads nothing and cannot fault, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch(pointer.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint that reads nothing and cannot fault.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) pointer, options(nostack, readonly, preserves_flags));
    }
    let _ = pointer;
}

/// Starts loading the first and the last item of a row, which seldom lies within one cache line.
#[inline(always)]
pub fn prefetch_row<T>(items: &[T], row: usize, width: usize) {
    let first = items.as_ptr().wrapping_add(row * width);
    prefetch(first.cast());
    prefetch(first.wrapping_add(width).wrapping_sub(1).cast());
}

/// Like `copy_from_slice`, but with no call for the short rows that most tables have.
#[inline(always)]
pub fn copy_row<T: Copy>(to: &mut [T], from: &[T]) {
    #[inline(always)]
    fn both_ends<T: Copy, const N: usize>(to: &mut [T], from: &[T]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..last + N].copy_from_slice(&from[last..]);
    }
    match from.len() {
        1..=2 => both_ends::<T, 1>(to, from),
        4..=8 => both_ends::<T, 4>(to, from),
        9..=16 => both_ends::<T, 8>(to, from),
        17..=32 => both_ends::<T, 16>(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// Returns whole pages of `map` to the system. Failing to is harmless.
pub fn discard(map: &mut MmapMut, offset: usize, bytes: usize) {
    // Where the system's pages are larger than the arena's, a partly used one must stay.
    let page = rustix::param::page_size();
    let (start, end) = (offset.next_multiple_of(page), (offset + bytes) / page * page);
    if start >= end {
        return;
    }
    // Or the kernel would fill the holes again, to make huge pages.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::NoHugePage);
    // SAFETY: this only zeroes the range, and the exclusive borrow of `map` shows that nothing refers to it.
    let _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
}
