//! `paramesh stacks`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::*;

fn stacks(cluster: &Cluster, node: &str) -> Value {
    let output = cluster.run(&format!("stacks {node} --json"));
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[test]
fn a_server_answers_while_its_shard_is_stuck() {
    let cluster = Cluster::start(1, "--workers 0", "");
    // Its log goes to a pipe that nobody reads, and its shard logs each stranger.
    let script = format!("exec \"$0\" server --node-id stuck {} 2>&1", cluster.common);
    let server = Process::node(Command::new("sh").args(["-c", &script, PARAMESH]).env("PARAMESH_LOG", "warn"));
    eventually("it to join", || (cluster.status()["nodes"].as_array()?.len() == 2).then_some(()));
    let shard = |stacks: &Value| stacks["actors"].as_array()?.iter().find(|actor| actor["actor"] == "shard").cloned();
    let report = eventually("the shard to be stuck", || {
        for _ in 0..2000 {
            let mut stranger = TcpStream::connect(server.address()).unwrap();
            stranger.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            if stranger.write_all(b"GET /").and_then(|()| stranger.read_to_end(&mut Vec::new())).is_err() {
                break;
            }
        }
        Some(stacks(&cluster, "stuck")).filter(|report| shard(report).unwrap()["age_seconds"].as_f64() > Some(1.0))
    });
    assert_eq!(shard(&report).unwrap()["thread"], "paramesh-shard0");
    if has("eu-stack") {
        let threads = report["threads"].as_str().unwrap();
        let stuck = threads.split("\n\n").find(|thread| thread.contains("(paramesh-shard0)"));
        assert!(
            stuck.is_some_and(|frames| frames.contains("write")
                && frames.contains("paramesh_runtime::transport::tcp::run::{{closure}}")),
            "{threads}"
        );
    }
}

#[test]
fn every_kind_of_node_shows_its_actors_to_whoever_has_the_token() {
    let cluster = Cluster::start(1, "", "--token secret");
    let security = paramesh::Security::default().token("secret");
    let _job = Job::builder(cluster.scheduler.address()).security(security).node_id("w").connect().wait().unwrap();
    for (node, actor) in [("scheduler", "node manager"), ("s0", "shard"), ("w", "worker's client")] {
        let shown = text(&cluster.run(&format!("stacks {node}")).stdout);
        assert!(shown.lines().any(|line| line.starts_with(actor)), "{shown}");
    }
    let unknown = cluster.run("stacks nobody");
    assert!(unknown.status.code() == Some(1) && text(&unknown.stderr).contains(r#""s0""#), "{unknown:?}");

    let (url, bearer) = (cluster.url("/api/stacks?node=s0"), ["-H", "Authorization: Bearer secret"]);
    assert_eq!(curl(&url, &[]).0, 401);
    assert_eq!(curl(&url, &[bearer, ["-H", "Sec-Fetch-Site: cross-site"]].concat()).0, 403);
    assert_eq!(curl_json(&url, &bearer).1["actors"][1]["actor"], "shard");
}

#[test]
fn a_paused_node_is_named_as_not_answering() {
    let mut cluster = Cluster::start(1, "--workers 0", "");
    cluster.settle();
    cluster.servers[0].signal(Signal::SIGSTOP);
    let output = cluster.run("stacks s0");
    assert!(text(&output.stderr).contains(r#""s0" did not send its stacks"#), "{output:?}");
}
