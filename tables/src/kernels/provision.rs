//! Having the system provide pages before they are needed, from another thread.
//!
//! That thread may be one that runs only on idle cores. On a busy machine it then stops for up to a second in the middle
//! of a page, so it must not hold a lock there that shards need for their usual work.

use std::ops::Range;

use memmap2::MmapMut;

/// Provides the pages of `bytes`, and changes none of their contents.
///
/// A page fault locks only its own mapping. `madvise` would keep the whole process from mapping memory.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub fn provide(map: &MmapMut, bytes: Range<usize>) {
    assert!(bytes.end <= map.len());
    for byte in bytes.step_by(rustix::param::page_size()).map(|offset| map.as_ptr().wrapping_add(offset)) {
        // SAFETY: the byte is mapped and writable. The instruction is atomic and leaves the value as it was, so no thread
        // that reads or writes the byte meanwhile can tell that it ran.
        unsafe { std::arch::asm!("lock or byte ptr [{}], 0", in(reg) byte, options(nostack)) };
    }
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
pub fn provide(map: &MmapMut, bytes: Range<usize>) {
    // A page at a time, since each call keeps the process from mapping memory.
    for offset in bytes.step_by(super::HUGE_PAGE_BYTES) {
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::PopulateWrite, offset, super::HUGE_PAGE_BYTES);
        let _ = (map, offset);
    }
}

/// Makes this thread, for good, one that runs only on idle cores, if it can provide pages there without holding up the others.
pub fn provide_when_idle() {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    if faults_lock_one_mapping(&rustix::system::uname().release().to_string_lossy()) {
        // SAFETY: the call only reads its parameters, which are integers and for which zeros are valid.
        unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
    }
}

/// Makes the threads that start from now on share the heap. glibc would otherwise reserve 64 MiB of address space for
/// each, at a time of its own choosing, which matters where that space is limited.
pub fn share_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call takes two integers, and changes a setting of the allocator under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// Before Linux 6.10, some or all page faults lock all the mappings of a process.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn faults_lock_one_mapping(release: &str) -> bool {
    let numbers = release.split(|letter: char| !letter.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok());
    numbers.ge([6, 10])
}

#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_as_numbers() {
        let releases = ["5.15.0-105-generic", "6.8.0", "6.10-rc1", "6.12.55+deb13-amd64", "7.0.1", "10.1", "?"];
        assert_eq!(releases.map(faults_lock_one_mapping), [false, false, true, true, true, true, false]);
    }
}
