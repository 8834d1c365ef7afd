//! What server processes take from the system, and give back.
#![cfg(target_os = "linux")]

use paramesh::{Adagrad, Job};

use crate::support::{Cluster, Process, eventually};

fn resident_kb(process: &Process) -> u64 {
    process.memory_kb("RssAnon")
}

#[test]
fn a_server_that_gave_partitions_away_returns_their_memory() {
    let mut cluster = Cluster::start(1, "--heartbeat-timeout 2m");
    let job = Job::builder(&cluster.address).connect().wait().unwrap();
    let table = job.table("t").dim(64).wait().unwrap();
    for keys in Vec::from_iter(0..1_000_000).chunks(10_000) {
        table.assign(keys, &vec![1.0; keys.len() * 64]).wait().unwrap();
    }
    let before = resident_kb(&cluster.servers[0]);
    cluster.add_server("");
    cluster.settled(2);
    eventually("memory to be returned", || (resident_kb(&cluster.servers[0]) < before * 2 / 3).then_some(()));
    assert_eq!(table.sum().wait(), Ok(64e6));
}

#[test]
fn a_min_count_of_3_takes_under_a_third_of_the_memory_on_a_zipf_stream() {
    let [all, admitted] = [1, 3].map(|min_count| {
        let (cluster, mut random) = (Cluster::start(1, "--heartbeat-timeout 2m"), fastrand::Rng::with_seed(1));
        let job = Job::builder(&cluster.address).connect().wait().unwrap();
        let table = job.table("t").dim(16).optimizer(Adagrad::new(0.1)).min_count(min_count).wait().unwrap();
        for _ in 0..400 {
            // An id's chance is inversely as its rank, among a hundred million.
            let keys = Vec::from_iter((0..10_000).map(|_| 1e8f64.powf(random.f64()) as u64));
            table.push(&keys, &vec![1.0; keys.len() * 16]).wait().unwrap();
        }
        let rows = table.len().wait().unwrap();
        println!("min_count {min_count}: {rows} rows in {} kB", resident_kb(&cluster.servers[0]));
        resident_kb(&cluster.servers[0])
    });
    assert!(3 * admitted < all, "{admitted} kB against {all} kB");
}
