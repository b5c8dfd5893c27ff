//! The state that a gateway's tasks share. They all run on one thread.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use bulkhead_plan::Network;
use tokio::sync::{Notify, Semaphore};

use crate::decide::Rules;
use crate::names::Names;
use crate::pace::Pace;
use crate::pipes::Pipes;
use crate::resolve::Resolver;
use crate::{Sink, limits};

pub struct Shared {
    pub rules: Rules,
    pub names: RefCell<Names>,
    pub resolver: Resolver,
    pub pipes: Pipes,
    pub wide_flows: Semaphore,
    pub query_pace: Pace,
    pub refusal_pace: Pace,
    pub sink: Arc<dyn Sink>,
    /// Connections ever accepted.
    pub accepted: Cell<u64>,
    /// Connections open now.
    pub open: Cell<usize>,
    /// Open connections on which more may still come from the sandbox.
    pub uploading: Cell<usize>,
    /// Told when `uploading` falls to zero.
    pub uploads_done: Notify,
    /// Bytes relayed out of the sandbox, by which stopping tells a slow upload from a stalled one.
    pub sent: Cell<u64>,
}

impl Shared {
    pub fn new(network: Network, sink: Arc<dyn Sink>) -> Self {
        Self {
            names: RefCell::new(Names::new(&network)),
            rules: Rules::new(network),
            resolver: Resolver::new(),
            pipes: Pipes::default(),
            query_pace: Pace::default(),
            refusal_pace: Pace::default(),
            wide_flows: Semaphore::new(limits::WIDE_FLOWS),
            sink,
            accepted: Cell::new(0),
            open: Cell::new(0),
            uploading: Cell::new(0),
            uploads_done: Notify::new(),
            sent: Cell::new(0),
        }
    }
}
