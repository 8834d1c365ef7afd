//! Management routes that are compatible with MindSpore's scheduler, and use its field and state names.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Admin, ClusterState, Error, Result, Role, Status};

#[derive(Deserialize)]
struct ScaleOut {
    worker_num: u32,
    server_num: u32,
}

#[derive(Deserialize)]
struct ScaleIn {
    node_ids: Vec<String>,
}

fn state_name(state: ClusterState) -> &'static str {
    match state {
        ClusterState::Starting => "CLUSTER_STARTING",
        ClusterState::Ready => "CLUSTER_READY",
        ClusterState::ScaleOut => "CLUSTER_SCALE_OUT",
        ClusterState::ScaleIn => "CLUSTER_SCALE_IN",
        ClusterState::ScaleOutRollback => "CLUSTER_SCALE_OUT_ROLLBACK",
        ClusterState::NodeTimeout => "NODE_TIMEOUT",
        ClusterState::SchedulerRecovery => "CLUSTER_SCHEDULER_RECOVERY",
        _ => "CLUSTER_EXIT",
    }
}

pub fn state(status: &Status) -> Value {
    json!({ "code": "0", "message": "this is the cluster's state", "cluster_state": state_name(status.state) })
}

/// Lists the nodes in two formats: `nodeIds` for MindSpore 1.6, which includes the scheduler, and `node_ids` for 1.5.
pub fn nodes(status: &Status) -> Value {
    let (mut new, mut old) = (Vec::new(), Vec::new());
    for node in status.nodes.iter().filter(|node| node.standing != "finished") {
        let (rank, role) = (node.rank.to_string(), node.role.to_string().to_uppercase());
        new.push(json!({ "nodeId": node.id, "rankId": rank, "role": role, "alive": node.alive.to_string() }));
        old.push(json!({ "node_id": node.id, "rank_id": rank, "role": role }));
    }
    new.push(json!({ "nodeId": "scheduler", "rankId": "0", "role": "SCHEDULER", "alive": "true" }));
    json!({ "code": "0", "message": "these are the cluster's nodes", "nodeIds": new, "node_ids": old })
}

fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| Error::Invalid(format!("the body is wrong: {error}")))
}

/// Handles `/scaleout`, `/scalein` or `/scaleoutRollback`, and returns a message that says what was started.
pub async fn manage(admin: &Admin, status: &Status, path: &str, body: &[u8]) -> Result<String> {
    let refuse = |reason: String| Err(Error::Refused(reason));
    let needed = if path == "/scaleoutRollback" { ClusterState::ScaleOut } else { ClusterState::Ready };
    if status.state != needed {
        return refuse(format!("the cluster's state is {}, not {}", state_name(status.state), state_name(needed)));
    }
    match path {
        "/scaleout" => {
            let ScaleOut { worker_num, server_num } = parse(body)?;
            if worker_num > 0 {
                return refuse("worker_num must be 0: a worker joins without being announced".into());
            }
            let to = server_num.saturating_add(status.staying_servers() as u32);
            admin.scale_out(to).await.map(|()| format!("scaling out to {to} servers"))
        }
        "/scalein" => {
            let ScaleIn { node_ids } = parse(body)?;
            if node_ids.is_empty() {
                return refuse("node_ids is empty".into());
            }
            let is_server =
                |id: &String| status.nodes.iter().any(|node| node.id == *id && node.role == Role::Server && node.alive);
            if let Some(id) = node_ids.iter().find(|id| !is_server(id)) {
                return refuse(format!("{id:?} is not a live server of this cluster"));
            }
            admin.scale_in(&node_ids).await.map(|()| format!("{} servers are handing over", node_ids.len()))
        }
        _ => admin.roll_back_scale_out().await.map(|()| "rolling the scale-out back".into()),
    }
}
