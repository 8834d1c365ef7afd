//! Measures how much more memory this process may use under each of the system's limits. Only Linux reports this.
//!
//! Usage is measured instead of being computed from a server's rows, so it includes the server's buffers, other servers
//! in the same container, and anything else on the machine. The files are opened once, so a measurement needs no new
//! file descriptor.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use paramesh_messages::MemoryBound;
use paramesh_protocol::shard::Headroom;
use paramesh_tables::Arena;
use rustix::process::{Resource, getrlimit};

/// The minimum and maximum safety margin, which new rows may not use. The margin is a sixth of each limit, clamped to
/// this range, and never more than half of the limit.
const MARGIN_BYTES: (usize, usize) = (96 << 20, 1 << 30);
/// What each shard after the first adds to the minimum. A shard's buffers for a checkpoint take about this much.
const SHARD_MARGIN_BYTES: usize = 64 << 20;

/// The open files to measure with, and the id of the process that opened them. A forked child must open its own.
static GAUGES: Mutex<Option<(u32, Arc<Gauges>)>> = Mutex::new(None);

struct Gauges {
    statm: Option<File>,
    meminfo: Option<File>,
    /// The address space that `vm.max_map_count` allows for rows. Each region of an arena takes up to three mappings.
    mappable_bytes: Option<usize>,
    is_overcommit_off: bool,
    /// The process's cgroup and its ancestors, but only those that limit memory.
    cgroups: Vec<Cgroup>,
}

struct Cgroup {
    limit: File,
    usage: File,
    stat: File,
}

fn text(file: &File) -> Option<String> {
    let mut bytes = [0; 8192];
    file.read_at(&mut bytes, 0).ok().map(|len| String::from_utf8_lossy(&bytes[..len]).into())
}

fn number(file: &File) -> Option<usize> {
    text(file)?.trim().parse().ok()
}

/// The number on the line that starts with the word `name`.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| words.next().filter(|&word| word == name).and_then(|_| words.next()?.parse().ok()))
}

fn headroom(bound: MemoryBound, limit: usize, used: usize) -> Headroom {
    let least = MARGIN_BYTES.0 + SHARD_MARGIN_BYTES * super::descriptors::ports().saturating_sub(1);
    let margin_bytes = (limit / 6).min(MARGIN_BYTES.1).max(least).min(limit / 2);
    Headroom { bound, left_bytes: limit.saturating_sub(used), margin_bytes }
}

impl Cgroup {
    /// Finds the cgroups that limit this process to less than `machine_bytes`. `membership` is the text of
    /// `/proc/self/cgroup`, and `root` is where cgroups are mounted. In a container the mount may show only the end of
    /// the path, or none of it, so directories that do not exist are skipped.
    fn find(membership: &str, root: &Path, machine_bytes: usize) -> Vec<Cgroup> {
        let mut found = Vec::new();
        for line in membership.lines() {
            let (mount, files, path): (PathBuf, _, _) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", path] => (root.into(), ["memory.max", "memory.current"], path),
                [_, controllers, path] if controllers.split(',').any(|name| name == "memory") => {
                    (root.join("memory"), ["memory.limit_in_bytes", "memory.usage_in_bytes"], path)
                }
                _ => continue,
            };
            let open = |directory: &Path| {
                let file = |name| File::open(mount.join(directory).join(name)).ok();
                Some(Cgroup { limit: file(files[0])?, usage: file(files[1])?, stat: file("memory.stat")? })
            };
            let all = Path::new(path.trim_start_matches('/')).ancestors().filter_map(open);
            found.extend(all.filter(|cgroup| number(&cgroup.limit).is_some_and(|limit| limit < machine_bytes)));
        }
        found
    }

    /// Cached files count as free, because the kernel drops them before it kills anything.
    fn headroom(&self) -> Option<Headroom> {
        let stat = text(&self.stat)?;
        let cached = |name: &str| field(&stat, &format!("total_{name}")).or_else(|| field(&stat, name)).unwrap_or(0);
        let used = number(&self.usage)?.saturating_sub(cached("active_file") + cached("inactive_file"));
        Some(headroom(MemoryBound::Container, number(&self.limit)?, used))
    }
}

impl Gauges {
    fn open() -> Gauges {
        let (meminfo, setting) = (File::open("/proc/meminfo").ok(), |path| number(&File::open(path).ok()?));
        let machine_kib = meminfo.as_ref().and_then(|file| field(&text(file)?, "MemTotal:"));
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Gauges {
            statm: File::open("/proc/self/statm").ok(),
            meminfo,
            mappable_bytes: setting("/proc/sys/vm/max_map_count").map(|count| count / 3 * Arena::REGION_ADDRESS_BYTES),
            is_overcommit_off: setting("/proc/sys/vm/overcommit_memory") == Some(2),
            cgroups: Cgroup::find(
                &membership,
                Path::new("/sys/fs/cgroup"),
                machine_kib.map_or(usize::MAX, |kib| kib << 10),
            ),
        }
    }

    fn read(&self) -> Vec<Headroom> {
        let [statm, meminfo] =
            [&self.statm, &self.meminfo].map(|file| file.as_ref().and_then(text).unwrap_or_default());
        let mapped = |at| Some(statm.split_whitespace().nth(at)?.parse::<usize>().ok()? * rustix::param::page_size());
        let machine = |name| field(&meminfo, name).map(|kib| kib << 10);
        let rlimit = |resource| getrlimit(resource).current.map(|limit| limit as usize);
        let taken = machine("MemTotal:").zip(machine("MemAvailable:")).map(|(total, free)| total.saturating_sub(free));
        let limits = [
            (MemoryBound::Machine, machine("MemTotal:"), taken),
            (MemoryBound::AddressSpace, rlimit(Resource::As), mapped(0)),
            (MemoryBound::DataSegment, rlimit(Resource::Data), mapped(5)),
            (MemoryBound::Mappings, self.mappable_bytes, mapped(0)),
            (MemoryBound::Commit, machine("CommitLimit:").filter(|_| self.is_overcommit_off), machine("Committed_AS:")),
        ];
        let limits = limits.into_iter().filter_map(|(bound, limit, used)| Some(headroom(bound, limit?, used?)));
        limits.chain(self.cgroups.iter().filter_map(Cgroup::headroom)).collect()
    }
}

/// Opens the files that measure memory, and adapts the allocator to any limit on address space. A server calls it
/// before it starts any thread.
pub fn watch_memory() {
    if getrlimit(Resource::As).current.is_some() {
        paramesh_tables::share_one_heap();
    }
    let mut gauges = GAUGES.lock().unwrap_or_else(PoisonError::into_inner);
    gauges.take_if(|(pid, _)| *pid != std::process::id());
    gauges.get_or_insert_with(|| (std::process::id(), Arc::new(Gauges::open())));
}

/// Returns the memory that is left under each limit. The list is empty unless [`watch_memory`] has been called.
pub fn headrooms() -> Vec<Headroom> {
    let gauges = GAUGES.lock().unwrap_or_else(PoisonError::into_inner).clone();
    gauges.map_or_else(Vec::new, |(_, gauges)| gauges.read())
}

/// Checks that a buffer of `bytes` would leave half of every safety margin free. The error is the limit that fails.
pub fn check_headroom(bytes: usize) -> Result<(), MemoryBound> {
    let tight = headrooms().into_iter().find(|headroom| headroom.left_bytes < bytes + headroom.margin_bytes / 2);
    tight.map_or(Ok(()), |headroom| Err(headroom.bound))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_limit_is_found_in_either_version_of_cgroups_and_cached_files_count_as_free() {
        let v1 = ["memory.limit_in_bytes", "memory.usage_in_bytes"];
        let v2 = ["memory.max", "memory.current"];
        // The limit is on a pod's parent cgroup, at the root of a container's mount, and at that root in cgroups v1.
        for (membership, directory, [limit, usage]) in
            [("0::/pods/one", "pods", v2), ("0::/", "", v2), ("5:cpu:/x\n4:memory:/docker/abc", "memory", v1)]
        {
            let root = tempfile::tempdir().unwrap();
            let write = |directory: &str, limit_text: String| {
                let directory = root.path().join(directory);
                std::fs::create_dir_all(&directory).unwrap();
                let stat = format!("anon 1\ninactive_file {}\nactive_file {}\n", 30 * MIB, 20 * MIB);
                for (name, text) in [(limit, limit_text), (usage, format!("{}\n", 250 * MIB)), ("memory.stat", stat)] {
                    std::fs::write(directory.join(name), text).unwrap();
                }
            };
            write("pods/one", "max\n".into());
            write(directory, format!("{}\n", 900 * MIB));
            let found =
                Vec::from_iter(Cgroup::find(membership, root.path(), usize::MAX).iter().filter_map(Cgroup::headroom));
            assert_eq!(
                found,
                [Headroom { bound: MemoryBound::Container, left_bytes: 700 * MIB, margin_bytes: 150 * MIB }]
            );
        }
    }
}
