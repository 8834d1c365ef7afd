//! The simulated network. Like TCP, a link delivers in order, stalls while it is cut, and loses only a tail.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use paramesh_actors::{Closure, Envelope, Event, Inbox, Link, Outbox};
use paramesh_messages::{Blob, Message, wire};
use tokio::sync::Notify;

use crate::Sim;
use crate::process::Process;

/// Stands for every process, in a cut.
pub const ANYONE: &str = "*";

#[derive(Default)]
pub struct Network {
    pub listeners: RefCell<BTreeMap<String, (Rc<Process>, Inbox)>>,
    /// The directions in which nothing passes.
    pub cuts: RefCell<BTreeSet<(String, String)>>,
    pub healed: Notify,
    /// The most that is added to each delivery.
    pub jitter_ms: Cell<u64>,
    /// Bytes a second into each process that has a slow link.
    pub rates: RefCell<BTreeMap<String, u64>>,
    pub garble: RefCell<Option<Garble>>,
}

/// Changes the header and the payload of a frame.
type Garble = Box<dyn FnMut(&mut [u8], &mut [u8])>;

pub struct Connection {
    pub ends: [End; 2],
}

pub struct End {
    pub process: Rc<Process>,
    link: Link,
    inbox: Inbox,
    closed: Cell<bool>,
    /// Whether what it has sent, and is still on its way, is lost.
    muted: Cell<bool>,
}

impl End {
    fn new(process: &Rc<Process>, link: Link, inbox: Inbox) -> End {
        End { process: process.clone(), link, inbox, closed: Cell::new(false), muted: Cell::new(false) }
    }

    fn close(&self, closure: Closure) {
        if !self.closed.replace(true) {
            self.link.close();
            self.inbox.do_send(Envelope(Event::Closed(self.link.clone(), closure)));
        }
    }

    pub fn reset(&self, lose_tail: bool) {
        self.muted.set(self.muted.get() || lose_tail);
        self.close(Closure::Broken("the connection was reset".into()));
    }
}

/// What has reached a process or left it. See [`Sim::traffic`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    pub messages: u64,
    /// Of their frames.
    pub bytes: u64,
}

/// Returns the frame's size too.
fn through_a_frame(message: Message) -> (Message, u64) {
    let mut slices = Vec::new();
    wire::write_frame(message, &mut slices);
    let (header, payload) = (&slices[0][wire::PREFIX_BYTES..], slices[1..].concat());
    let message = wire::read_frame(header, &Blob::copy_of(&payload));
    (message.expect("a frame that was just written is well formed"), (slices[0].len() + payload.len()) as u64)
}

impl Sim {
    /// For fuzzing: `garble` is given the header and the payload of each frame that a server is about to get from a worker or
    /// another server. What no longer decodes arrives as it was sent. No promise holds from then on, but nothing may panic.
    #[doc(hidden)]
    pub fn garble_frames(&self, garble: impl FnMut(&mut [u8], &mut [u8]) + 'static) {
        self.0.network.garble.replace(Some(Box::new(garble)));
    }

    fn garbled(&self, message: &Message) -> Option<Message> {
        let (mut garble, mut slices) = (self.0.network.garble.borrow_mut(), Vec::new());
        let garble = garble.as_mut()?;
        wire::write_frame(message.clone(), &mut slices);
        let (mut header, mut payload) = (slices[0][wire::PREFIX_BYTES..].to_vec(), slices[1..].concat());
        garble(&mut header, &mut payload);
        wire::read_frame(&header, &Blob::copy_of(&payload)).ok()
    }

    /// All that has been delivered to and from the last process of this name.
    pub fn traffic(&self, name: &str) -> Traffic {
        self.0.processes.borrow().get(name).map(|process| process.traffic.get()).unwrap_or_default()
    }

    pub(crate) fn listen(&self, address: &str, process: &Rc<Process>, inbox: Inbox) {
        self.0.network.listeners.borrow_mut().insert(address.into(), (process.clone(), inbox));
    }

    fn is_cut(&self, from: &str, to: &str) -> bool {
        let cuts = self.0.network.cuts.borrow();
        cuts.iter().any(|(source, target)| [from, ANYONE].contains(&&**source) && [to, ANYONE].contains(&&**target))
    }

    pub(crate) fn is_isolated(&self, name: &str) -> bool {
        self.is_cut(name, crate::nodes::SCHEDULER)
    }

    async fn passage(&self, from: &str, to: &str) {
        while self.is_cut(from, to) {
            self.0.network.healed.notified().await;
        }
    }

    async fn travel(&self) {
        self.sleep_ms(1..3 + self.0.network.jitter_ms.get()).await;
    }

    pub(crate) fn dial(&self, process: &Rc<Process>, address: &str, inbox: Inbox) -> Link {
        let (link, outbox) = Link::new(address.into());
        let (sim, address, near) = (self.clone(), address.to_owned(), End::new(process, link.clone(), inbox));
        tokio::task::spawn_local(async move {
            let (from, to) = (&near.process.name, address.split(':').next().unwrap_or_default());
            sim.travel().await;
            sim.passage(from, to).await;
            sim.passage(to, from).await;
            let listener = sim.0.network.listeners.borrow().get(&address).cloned();
            let Some((process, inbox)) =
                listener.filter(|(process, _)| !process.down.get() && !near.process.down.get())
            else {
                return near.close(Closure::Refused);
            };
            let (link, far_outbox) = Link::new(from.clone());
            let connection = Rc::new(Connection { ends: [near, End::new(&process, link, inbox)] });
            for end in &connection.ends {
                let mut connections = end.process.connections.borrow_mut();
                connections.retain(|connection| connection.strong_count() > 0);
                connections.push(Rc::downgrade(&connection));
            }
            tokio::task::spawn_local(sim.clone().carry(connection.clone(), 1, far_outbox));
            sim.carry(connection, 0, outbox).await;
        });
        link
    }

    /// Carries what one end sends to the other.
    async fn carry(self, connection: Rc<Connection>, side: usize, mut outbox: Outbox) {
        let (from, to) = (&connection.ends[side], &connection.ends[1 - side]);
        let (source, target) = (&from.process.name, &to.process.name);
        let mut batch = Vec::new();
        loop {
            outbox.recv_many(&mut batch, 64).await;
            self.travel().await;
            for message in batch.drain(..) {
                let Some(mut message) = message else {
                    from.close(Closure::Broken("the connection was closed".into()));
                    self.passage(source, target).await;
                    return to.close(Closure::Broken("the connection was closed".into()));
                };
                let rate = self.0.network.rates.borrow().get(target).copied();
                if let Some(rate) = rate {
                    self.sleep(Duration::from_secs_f64(message.payload_bytes() as f64 / rate as f64)).await;
                }
                let passes = || !from.muted.get() && !to.closed.get();
                let whole = passes().then(|| self.whole_view(&message)).flatten();
                self.reach(|moment| moment.is_in(whole.as_ref().unwrap_or(&message)) && passes(), source, target).await;
                self.passage(source, target).await;
                if passes() {
                    self.observe(source, target, whole.as_ref().unwrap_or(&message));
                    if target.starts_with("server-") && source != crate::nodes::SCHEDULER {
                        message = self.garbled(&message).unwrap_or(message);
                    }
                    let (message, bytes) = if self.0.settings.frames { through_a_frame(message) } else { (message, 0) };
                    for End { process, .. } in [from, to] {
                        process.traffic.update(|sum| Traffic { messages: sum.messages + 1, bytes: sum.bytes + bytes });
                    }
                    to.inbox.do_send(Envelope(Event::Message(to.link.clone(), message)));
                }
            }
        }
    }

    /// Closes the ports and links of a process that has ended. A crash may lose what it had sent.
    pub(crate) fn disconnect(&self, process: &Rc<Process>) {
        process.down.set(true);
        for connection in process.connections.take().iter().filter_map(|connection| connection.upgrade()) {
            for end in connection.ends.iter().filter(|end| Rc::ptr_eq(&end.process, process)) {
                end.reset(process.crashed.get() && !self.one_in(3));
            }
        }
    }
}
