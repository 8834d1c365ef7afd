//! A node's line to the scheduler, as any thread of its process may use it.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use actix::Addr;
use futures_util::future::LocalBoxFuture;
use paramesh_actors::agent::{AgentSetup, Question};
use paramesh_actors::{Envelope, Exit, Limits, Mailbox, NodeAgent, Part, World, supervise};
use paramesh_messages::{Answer, Ask, Identity, Role};
use tokio::sync::oneshot;

use crate::{Error, Result, Status};

/// How long a node waits for a scheduler that does not answer: at its start, and later for any one question.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// What one thread of a node does.
pub type Task = Box<dyn FnOnce(Rc<dyn World>) -> LocalBoxFuture<'static, ()> + Send>;

/// Where a node's actors run: on real threads, or in the simulator.
pub trait Host {
    fn limits(&self) -> Limits;
    /// With an id made up for it.
    fn identity(&mut self, role: Role) -> Identity;
    fn exit(&self) -> Exit;
    /// Runs `task` on a thread of its own, until the node exits.
    fn spawn(&mut self, name: &str, task: Task) -> Result<()>;
}

/// Runs an actor on a thread of its own.
pub fn spawn_actor<A: Part<Setup: Send>>(
    host: &mut dyn Host,
    name: &str,
    mailbox: Mailbox<A>,
    setup: A::Setup,
) -> Result<()> {
    let exit = host.exit();
    host.spawn(name, Box::new(move |world| Box::pin(supervise(mailbox, setup, world, exit))))
}

/// The setup of an agent that has neither shards nor a client.
pub fn agent_setup(scheduler: &str, identity: Identity) -> AgentSetup {
    AgentSetup {
        scheduler: scheduler.into(),
        identity,
        job: None,
        claimed_rank: None,
        patience: PATIENCE,
        shards: Vec::new(),
        drain_timeout: Duration::ZERO,
        client: None,
        clock: Arc::new(AtomicU64::new(0)),
    }
}

#[derive(Clone)]
pub struct Line {
    pub agent: Addr<NodeAgent>,
    pub exit: Exit,
    pid: u32,
}

impl Line {
    pub fn new(agent: Addr<NodeAgent>, exit: Exit) -> Line {
        Line { agent, exit, pid: std::process::id() }
    }

    /// A forked child has none of the threads, so nothing that it sent would be answered.
    pub fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }

    /// Fails if the node can take no more calls.
    pub fn check(&self) -> Result<()> {
        if self.is_forked() {
            return Err(Error::Invalid(
                "this handle was made before a fork; connect again in the child process".into(),
            ));
        }
        self.exit.result().map_or(Ok(()), |result| Err(ended(result)))
    }

    /// Waits for something that one of the node's actors will do, unless the node exits first.
    pub async fn guard<T, E>(&self, future: impl Future<Output = Result<T, E>>) -> Result<T> {
        match self.exit.race(future).await.map_err(ended)? {
            Ok(value) => Ok(value),
            Err(_) => {
                self.check().and(Err(Error::Failed("an actor of this node was restarted during the call".into())))
            }
        }
    }

    pub async fn ask(&self, ask: Ask) -> Result<Answer> {
        self.check()?;
        let (reply, answer) = oneshot::channel();
        self.agent.do_send(Envelope(Question { ask, reply }));
        self.guard(answer).await?
    }

    pub async fn tell(&self, ask: Ask) -> Result<()> {
        self.ask(ask).await.map(drop)
    }

    pub async fn status(&self) -> Result<Status> {
        match self.ask(Ask::Status).await? {
            Answer::Status(status) => Ok(*status),
            other => Err(unexpected(&other)),
        }
    }
}

fn ended(result: Result<()>) -> Error {
    result.err().unwrap_or_else(|| Error::Failed("the job has ended, or this handle has left it".into()))
}

pub fn unexpected(answer: &Answer) -> Error {
    Error::Failed(format!("the scheduler gave an answer that does not fit the question: {answer:?}"))
}
