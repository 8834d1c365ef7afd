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
    assert!(renamed.scheduler.log().contains("which belongs to job \"b\""));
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

#[test]
fn pruning_spares_the_target_of_a_link_and_the_base_of_a_renamed_delta() {
    let (directory, archive) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (url, run) = (directory.path(), Run::start(builder("a", directory.path())));
    let archived = PathBuf::from(run.save(archive.path(), 10_000, 1.0).url);
    std::os::unix::fs::symlink(&archived, url.join(archived.file_name().unwrap())).unwrap();
    run.save(url, 10_000, 2.0);
    fs::rename(run.save(url, 1, 3.0).url, url.join("best")).unwrap();
    [4.0, 5.0, 6.0].into_iter().for_each(|value| drop(run.save(url, 10_000, value)));
    assert_eq!([resumed("a", &archived), resumed("a", &url.join("best"))], [[1.0, 1.0], [3.0, 2.0]]);
}

#[test]
fn a_named_checkpoint_that_is_replaced_is_not_resumed_from_the_successors_of_the_old_one() {
    let directory = TempDir::new().unwrap();
    let (elsewhere, best) = (directory.path().join("elsewhere"), directory.path().join("best"));
    let put_best =
        |value| fs::rename(Run::start(builder("a", &elsewhere)).save(&elsewhere, 10_000, value).url, &best).unwrap();
    put_best(1.0);
    Run::start(builder("a", &best).resume(true)).save(&best, 10_000, 2.0);
    assert_eq!(resumed("a", &best), [2.0; 2]);
    fs::remove_dir_all(&best).unwrap();
    put_best(3.0);
    assert_eq!(resumed("a", &best), [3.0; 2]);
}

#[test]
fn a_link_to_nothing_and_a_half_copied_checkpoint_fail_rather_than_start_from_scratch() {
    let directory = TempDir::new().unwrap();
    let (url, run) = (directory.path(), Run::start(builder("a", directory.path())));
    fs::rename(run.save(url, 1, 1.0).url, url.join("copy")).unwrap();
    fs::remove_file(url.join("copy/manifest.json")).unwrap();
    std::os::unix::fs::symlink(url.join("gone"), url.join("latest")).unwrap();
    for (name, cause) in [("copy", "manifest"), ("latest", "link to nothing")] {
        let error = run.job.resume(text(&url.join(name))).wait().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_remains_of_an_interrupted_save_are_removed_before_the_next_begins() {
    let directory = TempDir::new().unwrap();
    let (url, run) = (directory.path(), Run::start(builder("a", directory.path())));
    let remains = PathBuf::from(run.save(url, 1, 1.0).url);
    fs::remove_file(remains.join("manifest.json")).unwrap();
    // Its one server is gone, so the next save fails.
    let mut cluster = Cluster::start(0, "--job a --workers 0");
    cluster.add_server("--job a");
    cluster.settled(1);
    cluster.servers[0].signal(nix::sys::signal::Signal::SIGKILL);
    cluster.until("the loss", |status| status.lost > 0);
    cluster.admin.save(text(url)).wait().unwrap_err();
    assert_eq!(children(url), [] as [PathBuf; 0]);
}

#[test]
fn the_trainers_checkpoints_carry_its_job_name() {
    let directory = TempDir::new().unwrap();
    let (data, url) = (directory.path().join("data.csv"), directory.path().join("checkpoints"));
    fs::write(&data, format!("colour,clicked\n{}", "red,1\nblue,0\n".repeat(50))).unwrap();
    crate::support::json(&format!("train {} --label clicked --job a --checkpoint {}", text(&data), text(&url)));
    let owner = fs::read_to_string(children(&url)[0].join("owner.json")).unwrap();
    assert_eq!(owner, r#"{"version":1,"job":"a","follows":null}"#);
}
