//! Real processes that run out of descriptors, memory and threads (ROOM), or are sent the same call for ever (BOUND).
#![cfg(target_os = "linux")]

use std::os::unix::process::CommandExt;
use std::time::Duration;

use nix::sys::signal::Signal;
use paramesh::{Consistency, Error, Job, Result, Status, Table};

use crate::support::{Cluster, PARAMESH, Process, assert_error, eventually, paramesh_after, skip};

const DIM: usize = 64;
const BATCH: u64 = 20_000;

/// A cluster that loses no node for being slow. A shell runs `setup` before it starts each server.
fn cluster(servers: usize, flags: &str, setup: &str, server_flags: &str) -> Cluster {
    let mut cluster = Cluster::start(0, &format!("--heartbeat-timeout 30s {flags}"));
    (0..servers).for_each(|_| cluster.add_server_after(setup, server_flags));
    cluster
}

fn join(cluster: &Cluster) -> Result<Job> {
    Job::builder(&cluster.address).wait_for_workers(false).connect().wait()
}

fn table(job: &Job) -> Table {
    job.table("t").dim(DIM).wait().unwrap()
}

/// Stores rows of ones from key 0 on, until there are `rows`. Returns how many it has stored, and why it stopped short.
fn fill(table: &Table, rows: u64) -> (u64, Result<()>) {
    let ones = vec![1.0; BATCH as usize * DIM];
    let store = |start| {
        table.assign(&Vec::from_iter(start..start + BATCH), &ones).wait().err().map(|error| (start, Err(error)))
    };
    (0..rows).step_by(BATCH as usize).find_map(store).unwrap_or((rows, Ok(())))
}

#[track_caller]
fn assert_kept(table: &Table, rows: u64) {
    for start in (0..rows).step_by(BATCH as usize) {
        assert!(table.pull(&Vec::from_iter(start..start + BATCH)).wait().unwrap().iter().all(|&value| value == 1.0));
    }
}

#[track_caller]
fn assert_no_restart(status: &Status) {
    assert!(status.lost == 0 && status.nodes.iter().all(|node| node.attempt == 1), "{status:?}");
}

#[track_caller]
fn assert_refused(result: Result<()>, words: &str) {
    assert!(
        matches!(&result, Err(Error::Refused(reason) | Error::PartialPush(reason)) if reason.contains(words)),
        "{result:?}"
    );
}

/// Joins workers until one is refused, and returns those that were not.
fn join_until_refused(cluster: &Cluster, words: &[&str]) -> Vec<Job> {
    let mut jobs = Vec::new();
    while jobs.len() < 300 {
        match join(cluster) {
            Ok(job) => jobs.push(job),
            refused => {
                assert_error(refused, Error::Refused, words);
                return jobs;
            }
        }
    }
    panic!("no worker was refused");
}

#[test]
fn servers_that_are_out_of_descriptors_refuse_workers_by_name_and_still_save_and_repair() {
    let mut cluster = cluster(0, "--servers 3 --replicas 2 --on-worker-loss fail", "", "");
    (0..3).for_each(|_| cluster.add_server_after("ulimit -n 64", ""));
    let jobs = join_until_refused(&cluster, &["server", "file descriptors"]);
    let (table, directory) = (table(&jobs[0]), tempfile::tempdir().unwrap());
    assert_eq!(fill(&table, BATCH), (BATCH, Ok(())));
    cluster.until_it_says("file descriptors");
    let url = directory.path().to_str().unwrap();
    cluster.admin.save(url).wait().unwrap();
    cluster.servers[0].signal(Signal::SIGKILL);
    assert_no_restart(
        &cluster.until("a repair", |status| status.staying_servers() == 2 && status.under_replicated == 0),
    );
    assert_kept(&table, BATCH);
}

#[test]
fn a_scheduler_that_is_out_of_descriptors_refuses_workers_by_name_and_still_saves_its_state() {
    let mut cluster = Cluster::start_after("ulimit -n 80", 1, "--on-worker-loss fail");
    let jobs = join_until_refused(&cluster, &["scheduler", "file descriptors"]);
    assert_eq!(fill(&table(&jobs[0]), BATCH), (BATCH, Ok(())));
    cluster.until_it_says("the scheduler has run out of file descriptors");
    cluster.add_server("");
    cluster.settled(2);
    jobs.iter().for_each(|job| job.finish().wait().unwrap());
    eventually("a worker to be let in again", || join(&cluster).ok());
}

#[test]
fn a_node_raises_its_soft_limit_of_open_files() {
    let cluster = cluster(1, "", "ulimit -Sn 64; ulimit -Hn 500", "");
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", cluster.servers[0].pid())).unwrap();
    assert_eq!(
        Vec::from_iter(limits.split_once("Max open files").unwrap().1.split_whitespace().take(2)),
        ["500", "500"]
    );
}

#[test]
fn a_repair_that_does_not_fit_in_the_address_space_leaves_too_few_copies_and_loses_no_row() {
    let mut cluster = cluster(3, "--servers 3 --replicas 2", "ulimit -v 921600", "");
    let table = table(&join(&cluster).unwrap());
    assert_eq!(fill(&table, 2_500_000), (2_500_000, Ok(())));
    cluster.servers[0].signal(Signal::SIGKILL);
    cluster.until_it_says("address space");
    let status = cluster.until("the repair to stop", |status| status.staying_servers() == 2 && status.moving == 0);
    assert!(status.under_replicated > 0 && cluster.scheduler.log().contains("too few copies"), "{status:?}");
    assert_no_restart(&status);
    assert_kept(&table, 2_500_000);
}

/// Fills two copies until they refuse, and checks that the full servers go on with all else.
fn check_filling(setups: [&str; 2], limit: &str) {
    let mut cluster = cluster(0, "--servers 2 --replicas 2", "", "");
    setups.iter().for_each(|setup| cluster.add_server_after(setup, ""));
    let (table, directory) = (table(&join(&cluster).unwrap()), tempfile::tempdir().unwrap());
    let fill_up = || {
        match fill(&table, 2_000_000) {
            // A full backup may decline its copies before its primary knows. The other server then takes the rows alone.
            (rows, Ok(())) if cluster.admin.status().wait().unwrap().under_replicated > 0 => rows,
            (rows, refusal) => {
                assert_refused(refusal, limit);
                rows
            }
        }
    };
    let rows = fill_up();
    assert!(rows > 300_000, "only {rows} rows");
    cluster.admin.save(directory.path().to_str().unwrap()).wait().unwrap();
    // A backup may have declined its copy, and then have room again, so filling goes on until the status agrees.
    assert_no_restart(&eventually(limit, || {
        fill_up();
        let status = cluster.admin.status().wait().unwrap();
        status.waiting.iter().any(|line| line.contains(limit)).then_some(status)
    }));
    assert_eq!(fill(&table, rows), (rows, Ok(())));
    assert_kept(&table, rows);
}

#[test]
fn filling_is_refused_at_the_limits_on_address_space_and_on_data() {
    check_filling(["ulimit -v 409600"; 2], "ulimit -v");
    check_filling(["ulimit -d 409600", ""], "ulimit -d");
}

/// A cgroup inside this process's own, which is removed when this is dropped.
struct Container(std::path::PathBuf);

impl Container {
    fn with_limit(bytes: u64) -> Option<Container> {
        let own = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        let v1 = own
            .lines()
            .find_map(|line| Some((format!("memory{}", line.split_once(":memory:")?.1), "memory.limit_in_bytes")));
        let (parent, file) = v1.or_else(|| Some((own.trim().strip_prefix("0::")?.into(), "memory.max")))?;
        let container = Container(format!("/sys/fs/cgroup/{parent}/paramesh-test-{}", fastrand::u32(..)).into());
        std::fs::create_dir(&container.0)
            .and_then(|()| std::fs::write(container.0.join(file), bytes.to_string()))
            .ok()?;
        Some(container)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}

#[test]
fn two_servers_in_one_container_are_refused_at_its_limit() {
    let Some(container) = Container::with_limit(500 << 20) else { return skip("this user cannot make a cgroup") };
    let enter = format!("echo $$ > {}/cgroup.procs", container.0.display());
    check_filling([&enter; 2], "container");
}

#[test]
fn a_call_too_large_for_what_a_server_has_left_is_refused_by_name() {
    let cluster = cluster(1, "--partitions 1", "ulimit -v 409600", "");
    let job = join(&cluster).unwrap();
    let (table, keys) = (job.table("wide").dim(4096).wait().unwrap(), Vec::from_iter(0..25_000));
    assert_refused(table.assign(&keys, &vec![1.0; keys.len() * 4096]).wait(), "ulimit -v");
    assert_refused(table.pull(&keys).wait().map(drop), "no memory left");
    table.assign(&[1], &[1.0; 4096]).wait().unwrap();
    assert_no_restart(&cluster.admin.status().wait().unwrap());
}

#[test]
fn a_handover_passes_the_flag_only_for_last_copies_and_says_so() {
    const LIMIT: u64 = 100 << 20;
    for (servers, replicas, rows) in [(2, 1, 600_000), (3, 2, 460_000)] {
        let mut cluster =
            cluster(servers, &format!("--servers {servers} --replicas {replicas}"), "", "--memory-limit 100MiB");
        let table = table(&join(&cluster).unwrap());
        assert_eq!(fill(&table, rows), (rows, Ok(())));
        cluster.servers[0].signal(Signal::SIGTERM);
        cluster.servers[0].succeed();
        let status = cluster.until_it_says(if replicas == 1 { "past its memory limit" } else { "wait for memory" });
        assert_eq!(status.nodes.iter().any(|node| node.bytes > LIMIT), replicas == 1, "{status:?}");
        assert_eq!(cluster.servers[1].log().contains("going past the memory limit"), replicas == 1);
        assert_kept(&table, rows);
    }
}

#[test]
fn a_server_that_cannot_start_another_thread_still_saves_and_restores() {
    // Root has no limit on threads, and that of any other user counts all of the user's processes.
    let (uid, directory) = (fastrand::u32(100_000..1_000_000), tempfile::tempdir().unwrap());
    if std::os::unix::fs::chown(&directory, Some(uid), None).is_err() {
        return skip("only root can start a process as another user");
    }
    let program = directory.path().join("paramesh");
    std::fs::copy(PARAMESH, &program).unwrap();
    // The scheduler makes each checkpoint's directory, in which the server has to write too.
    let cluster = Cluster::start_after("umask 0", 0, "--heartbeat-timeout 30s");
    let server = |threads: u32| {
        let setup = format!("ulimit -u {threads}; shift; set -- {} \"$@\"", program.display());
        let mut command = paramesh_after(&setup, &format!("server --scheduler {}", cluster.address));
        command.uid(uid).gid(uid);
        command
    };
    Process::spawn(&mut server(4)).fail(1, &["run out of threads"]);
    let _server = Process::node(&mut server(7));
    let job = join(&cluster).unwrap();
    assert_eq!(fill(&table(&job), 200_000), (200_000, Ok(())));
    let url = directory.path().join("checkpoints").display().to_string();
    job.save(&url, "").wait().unwrap();
    job.restore(&url).force(true).wait().unwrap();
    assert_kept(&table(&job), 200_000);
    assert_no_restart(&cluster.admin.status().wait().unwrap());
}

#[test]
fn retried_pulls_and_pushes_do_not_grow_a_server() {
    let mut cluster = cluster(2, "--servers 2 --replicas 2 --workers 2", "", "");
    let (job, _late, keys) = (join(&cluster).unwrap(), join(&cluster).unwrap(), Vec::from_iter(0..400_000));
    let impatient = job.with_timeout(Duration::from_millis(20));
    let waits =
        job.table("sync").dim(1).consistency(Consistency::Sync).wait().unwrap().with_timeout(Duration::from_millis(20));
    let pushed = job.table("async").dim(16).wait().unwrap().with_timeout(Duration::from_millis(20));
    job.step().wait().unwrap();
    for _ in 0..60 {
        assert_error(waits.pull(&keys).wait(), Error::Timeout, &[]);
    }
    cluster.scheduler.signal(Signal::SIGKILL);
    cluster.servers[1].signal(Signal::SIGSTOP);
    for _ in 0..40 {
        assert_error(pushed.push(&keys[..100_000], &vec![1.0; 1_600_000]).wait(), Error::OutcomeUnknown, &[]);
    }
    assert_error(impatient.barrier().wait(), Error::Timeout, &["scheduler"]);
    // Unbounded, the pulls would take 96 MB of it and the pushes 144 MB.
    assert!(cluster.servers[0].memory_kb("VmHWM") < 70_000, "{} kB", cluster.servers[0].memory_kb("VmHWM"));
}

#[test]
fn a_server_with_four_threads_saves_at_the_usual_limit_of_descriptors() {
    let mut cluster = cluster(0, "--on-worker-loss fail", "", "");
    cluster.add_server_after("ulimit -n 1024", "--threads 4");
    let jobs = join_until_refused(&cluster, &["server", "file descriptors"]);
    let (table, directory) = (table(&jobs[0]), tempfile::tempdir().unwrap());
    assert!(jobs.len() > 200, "only {} workers", jobs.len());
    assert_eq!(fill(&table, BATCH), (BATCH, Ok(())));
    cluster.admin.save(directory.path().to_str().unwrap()).wait().unwrap();
    assert_no_restart(&cluster.until_it_says("file descriptors"));
    assert_kept(&table, BATCH);
}
