//! Ordinary slips with checkpoints: a shared directory, a URL of the wrong kind, a renamed checkpoint, a damaged base.

use std::fs;
use std::path::{Path, PathBuf};

use paramesh::{Checkpoint, Job, LocalCluster, LocalClusterBuilder, Table};
use tempfile::TempDir;

use crate::support::{Cluster, PATIENCE};

/// A job with enough rows that a change to one makes a small delta.
struct Run {
    table: Table,
    job: Job,
    _cluster: LocalCluster,
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn builder(job: &str, url: &Path) -> LocalClusterBuilder {
    LocalCluster::builder()
        .job_name(job)
        .partitions(2)
        .heartbeat_timeout(PATIENCE)
        .checkpoint(text(url))
        .checkpoint_keep(1)
}

impl Run {
    fn start(builder: LocalClusterBuilder) -> Run {
        let cluster = builder.start().unwrap();
        let job = cluster.connect(0).wait().unwrap();
        Run { table: job.table("t").dim(1).wait().unwrap(), job, _cluster: cluster }
    }

    /// Sets the rows of the first `keys` keys, and saves.
    fn save(&self, url: &Path, keys: u64, value: f32) -> Checkpoint {
        self.table.assign(&Vec::from_iter(0..keys), &vec![value; keys as usize]).wait().unwrap();
        self.job.save(text(url), "").wait().unwrap()
    }

    fn first_and_last(&self) -> Vec<f32> {
        self.table.pull(&[0, 9999]).wait().unwrap()
    }
}

/// The first and the last row after a start with `--resume`.
fn resumed(job: &str, url: &Path) -> Vec<f32> {
    Run::start(builder(job, url).resume(true)).first_and_last()
}

fn children(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn jobs_that_share_a_directory_resume_their_own_checkpoints_and_remove_no_others() {
    let directory = TempDir::new().unwrap();
    let (url, [a, b]) = (directory.path(), ["a", "b"].map(|job| Run::start(builder(job, directory.path()))));
    let finished = PathBuf::from(a.save(url, 10_000, 1.0).url);
    let unfinished = PathBuf::from(a.save(url, 1, 2.0).url);
    fs::remove_file(unfinished.join("manifest.json")).unwrap();
    let first_of_b = PathBuf::from(b.save(url, 10_000, 5.0).url);
    [6.0, 7.0].into_iter().for_each(|value| drop(b.save(url, 10_000, value)));
    assert_eq!([&finished, &unfinished, &first_of_b].map(|path| path.exists()), [true, true, false]);
    assert_eq!([resumed("a", url), resumed("b", url)], [[1.0; 2], [7.0; 2]]);

    // A job with none of its own goes on from the newest, as a job that was given a new name wants to, and says so.
    let mut renamed = Cluster::start(0, &format!("--job c --checkpoint {} --resume --workers 0", text(url)));
    renamed.add_server("--job c");
    renamed.settled(1);
    assert!(renamed.scheduler.log().contains("which is of job \"b\""));
}

#[test]
fn a_checkpoint_that_names_no_job_counts_as_any_jobs_own() {
    let directory = TempDir::new().unwrap();
    let url = directory.path();
    let unnamed = PathBuf::from(Run::start(builder("a", url)).save(url, 10_000, 1.0).url);
    fs::remove_file(unnamed.join("owner.json")).unwrap();
    let b = Run::start(builder("b", url).resume(true));
    assert_eq!(b.first_and_last(), [1.0; 2]);
    assert_eq!(children(url).len(), 1);
    assert_eq!(vec![PathBuf::from(b.save(url, 1, 2.0).url)], children(url));
}

#[test]
fn a_job_that_is_given_one_checkpoint_saves_beside_it_and_resumes_from_what_it_has_saved() {
    let directory = TempDir::new().unwrap();
    let first = Run::start(builder("job", directory.path()).checkpoint_keep(9));
    let chosen = PathBuf::from(first.save(directory.path(), 10_000, 1.0).url);
    let later = PathBuf::from(first.save(directory.path(), 1, 2.0).url);
    let second = Run::start(builder("job", &chosen).resume(true));
    assert_eq!(second.first_and_last(), [1.0; 2]);
    for value in [3.0, 4.0, 5.0] {
        assert_eq!(Path::new(&second.save(&chosen, 10_000, value).url).parent(), Some(directory.path()));
    }
    assert_eq!(
        [resumed("job", &chosen), resumed("job", directory.path()), resumed("job", &later)],
        [[5.0; 2], [5.0; 2], [2.0, 1.0]]
    );
    second.job.restore(text(&chosen)).force(true).wait().unwrap();
    assert_eq!(second.first_and_last(), [1.0; 2]);
}

#[test]
fn a_checkpoint_that_was_renamed_or_is_reached_by_a_link_loads_with_its_bases() {
    let (directory, elsewhere) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (url, link) = (directory.path(), elsewhere.path().join("latest"));
    let run = Run::start(builder("job", url));
    let (base, delta) = (run.save(url, 10_000, 1.0), run.save(url, 1, 2.0));
    std::os::unix::fs::symlink(&delta.url, &link).unwrap();
    let load = |path: &Path| {
        let run = Run::start(builder("job", url));
        run.job.resume(text(path)).wait().map(|loaded| loaded.map(|_| run.first_and_last()))
    };
    assert_eq!(load(&link), Ok(Some(vec![2.0, 1.0])));
    let (renamed, moved) = (url.join("best #1 (naïve)"), elsewhere.path().join("first"));
    fs::rename(&delta.url, &renamed).unwrap();
    assert_eq!(load(&renamed), Ok(Some(vec![2.0, 1.0])));
    fs::rename(&base.url, &moved).unwrap();
    assert_eq!(load(&moved), Ok(Some(vec![1.0; 2])));
    assert!(load(&renamed).unwrap_err().to_string().contains(&base.url));
    // Another program's manifest makes no checkpoint of a directory.
    fs::write(elsewhere.path().join("manifest.json"), "{}").unwrap();
    assert_eq!(load(elsewhere.path()), Ok(None));
}

#[test]
fn keeping_one_checkpoint_of_a_model_that_all_changes_keeps_at_most_a_base_and_a_delta() {
    let directory = TempDir::new().unwrap();
    let run = Run::start(builder("job", directory.path()));
    for value in 0..10 {
        run.save(directory.path(), 10_000, value as f32);
        assert!(children(directory.path()).len() <= 2);
    }
}

#[test]
fn a_save_on_a_base_that_was_damaged_can_be_loaded() {
    let directory = TempDir::new().unwrap();
    let (url, run) = (directory.path(), Run::start(builder("job", directory.path())));
    let files = children(Path::new(&run.save(url, 10_000, 1.0).url));
    let blocks = files.iter().find(|file| file.extension().unwrap() == "blocks").unwrap();
    let mut bytes = fs::read(blocks).unwrap();
    bytes[5000] ^= 1;
    fs::write(blocks, bytes).unwrap();
    run.save(url, 1, 2.0);
    assert_eq!(resumed("job", url), [2.0, 1.0]);
}
