//! TensorFlow's cluster spec, from `TF_CONFIG` or from TensorFlowOnYARN's flags.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Assignment, LaunchRole, ListenAt, invalid, listed};
use crate::{Error, Result};

pub fn from_config(config: &str, has_scheduler: bool) -> Result<Assignment> {
    let config: Value =
        serde_json::from_str(config).or_else(|error| invalid(format!("TF_CONFIG is not JSON: {error}")))?;
    let (job, index) = (&config["task"]["type"], &config["task"]["index"]);
    let index = index.as_str().map_or_else(|| index.to_string(), Into::into).parse().ok();
    match job.as_str().zip(index) {
        Some((job, index)) => from_spec("TF_CONFIG", &config["cluster"], job, index, has_scheduler),
        None => invalid("TF_CONFIG needs a task, with a type and an index".into()),
    }
}

/// Returns the addresses of a job's tasks, by index. The spec may give them as a list or as a sparse map.
fn tasks(source: &str, spec: &Value, job: &str) -> Result<BTreeMap<u32, String>> {
    let task = |index: Option<u32>, address: &Value| Some((index?, address.as_str()?.to_owned()));
    let tasks = match &spec[job] {
        Value::Null => Some(BTreeMap::new()),
        Value::Array(list) => list.iter().zip(0..).map(|(address, index)| task(Some(index), address)).collect(),
        Value::Object(map) => map.iter().map(|(index, address)| task(index.parse().ok(), address)).collect(),
        _ => None,
    };
    tasks
        .ok_or_else(|| Error::Invalid(format!("in {source}, {job} must be a list of addresses, or a map from indexes")))
}

/// Returns the assignment of task `index` of `job` in a cluster spec. `source` names the spec in error messages.
pub fn from_spec(source: &str, spec: &Value, job: &str, index: u32, has_scheduler: bool) -> Result<Assignment> {
    let (servers, workers) = (tasks(source, spec, "ps")?, tasks(source, spec, "worker")?);
    let chiefs = (tasks(source, spec, "chief")?.len() + tasks(source, spec, "master")?.len()) as u32;
    if chiefs > 1 {
        return invalid(format!("{source} has {chiefs} of chief and master, and may have one"));
    }
    if servers.is_empty() && !has_scheduler {
        return invalid(format!("{source} has no ps"));
    }
    // With Kubeflow's dynamic workers a ps sees only itself, in a list of one, whatever its index.
    let sees_only_itself = job == "ps" && has_scheduler && servers.len() == 1 && spec["ps"].is_array();
    let own = tasks(source, spec, job)?.remove(&if sees_only_itself { 0 } else { index });
    let (role, rank) = match (job, own) {
        ("evaluator", _) => (LaunchRole::Observer, None),
        ("ps", Some(address)) => (LaunchRole::Server(ListenAt::Listed(listed(source, &address)?)), Some(index)),
        ("chief" | "master", Some(_)) => (LaunchRole::Worker, Some(0)),
        ("worker", Some(_)) => (LaunchRole::Worker, Some(index.saturating_add(chiefs))),
        ("ps" | "chief" | "master" | "worker", None) => return invalid(format!("{source} has no {job} {index}")),
        _ => {
            return invalid(format!(
                "with {source}, the job must be ps, chief, master, worker or evaluator, not {job:?}"
            ));
        }
    };
    let scheduler = match servers.get(&0) {
        Some(address) => listed(source, address),
        None => invalid(format!("{source} has no ps 0, so PARAMESH_SCHEDULER must be set")),
    };
    let count = |count: u32, what: &str, variable: &str| match count {
        0 => invalid(format!("{source} has no {what}, so {variable} must be set")),
        _ => Ok(count),
    };
    let workers = count(chiefs + workers.len() as u32, "worker", "PARAMESH_WORKERS");
    let servers = match workers {
        Err(_) if sees_only_itself => invalid(format!("{source} shows only this ps, so PARAMESH_SERVERS must be set")),
        _ => count(servers.len() as u32, "ps", "PARAMESH_SERVERS"),
    };
    Ok(Assignment { rank, ..Assignment::new(role, scheduler, servers, workers) })
}
