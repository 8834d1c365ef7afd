//! How any thread of a process puts questions to the scheduler, through the node's agent.

use std::time::Duration;

use actix::Addr;
use paramesh_messages::{Answer, Ask, Error, Result, Status};
use tokio::sync::oneshot;

use crate::agent::Question;
use crate::{Envelope, Exit, NodeAgent};

#[derive(Clone)]
pub struct ControlHandle {
    pub agent: Addr<NodeAgent>,
    pub exit: Exit,
    pid: u32,
}

impl ControlHandle {
    pub fn new(agent: Addr<NodeAgent>, exit: Exit) -> ControlHandle {
        ControlHandle { agent, exit, pid: std::process::id() }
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
        self.ask_within(ask, None).await
    }

    /// Gives up once the scheduler has been silent for `timeout`. One that is there may take longer to answer.
    pub async fn ask_within(&self, ask: Ask, timeout: Option<Duration>) -> Result<Answer> {
        self.check()?;
        let (reply, answer) = oneshot::channel();
        self.agent.do_send(Envelope(Question { ask, timeout, reply }));
        self.guard(answer).await?
    }

    pub async fn tell(&self, ask: Ask) -> Result<()> {
        self.ask(ask).await.map(drop)
    }

    pub async fn status(&self, timeout: Option<Duration>) -> Result<Status> {
        match self.ask_within(Ask::Status, timeout).await? {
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
