//! An embedded cluster inside your own tokio runtime: tasks share one worker, and a server dies meanwhile.
//!
//!     cargo run --release --example in_tokio

use paramesh::{LocalCluster, Pull, Result, Sgd, Table};

async fn count_views(views: Table, item: u64) -> Result<()> {
    for _ in 0..1000 {
        views.push(&[item, 0], &[-1.0, -1.0]).await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let cluster = LocalCluster::builder().servers(3).replicas(2).start()?;
    let job = cluster.connect(0).await?;
    let views = job.table("views").dim(1).optimizer(Sgd::new(1.0)).await?;

    let tasks: Vec<_> = (1..=4).map(|item| tokio::spawn(count_views(views.clone(), item))).collect();
    cluster.kill_server("server-0")?;
    for task in tasks {
        task.await.expect("the task does not panic")?;
    }

    let pulled = job.pull(&[Pull::rows(&views, &[1, 2, 3, 4]), Pull::rows(&views, &[0])]).await?;
    println!("views of each item: {:?}, and in all: {:?}", pulled[0], pulled[1]);
    job.finish().await
}
