//! The state that a gateway's tasks share. They all run on one thread.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::{Arc, RwLockReadGuard};

use bulkhead_plan::Network;
use bulkhead_plan::event::Event;
use tokio::sync::{Notify, Semaphore};

use crate::ask::Asker;
use crate::decide::Rules;
use crate::names::Names;
use crate::pace::Pace;
use crate::pipes::Pipes;
use crate::resolve::Resolver;
use crate::secrets::Bindings;
use crate::setup::Setup;
use crate::{Ask, Control, limits};

pub struct Shared {
    pub control: Control,
    pub setup: Setup,
    pub bindings: Bindings,
    pub asker: Option<Asker>,
    pub names: RefCell<Names>,
    pub resolver: Resolver,
    pub pipes: Pipes,
    pub wide_flows: Semaphore,
    pub wide_links: Semaphore,
    /// Inspected requests that are under way.
    pub exchanges: Arc<Semaphore>,
    /// Memory for the bodies that an AWS signature covers.
    pub signed_bytes: Arc<Semaphore>,
    pub query_pace: Pace,
    pub refusal_pace: Pace,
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
    pub fn new(control: Control, setup: Setup, ask: Option<Arc<dyn Ask>>) -> Self {
        Self {
            names: RefCell::new(Names::new(control.planned())),
            control,
            setup,
            bindings: Bindings::default(),
            wide_links: Semaphore::new(limits::WIDE_FLOWS),
            exchanges: Semaphore::new(limits::EXCHANGES).into(),
            signed_bytes: Semaphore::new(2 * limits::SIGNED_BYTES as usize).into(),
            asker: ask.map(Asker::new),
            resolver: Resolver::new(),
            pipes: Pipes::default(),
            query_pace: Pace::default(),
            refusal_pace: Pace::default(),
            wide_flows: Semaphore::new(limits::WIDE_FLOWS),
            accepted: Cell::new(0),
            open: Cell::new(0),
            uploading: Cell::new(0),
            uploads_done: Notify::new(),
            sent: Cell::new(0),
        }
    }

    /// The host rules as they are now. Never hold them across an `await`.
    pub fn rules(&self) -> RwLockReadGuard<'_, Rules> {
        self.control.rules()
    }

    /// The plan, for the parts of it that cannot change.
    pub fn plan(&self) -> &Network {
        self.control.planned()
    }

    /// Records what is about to happen. On an error it must not.
    pub fn record(&self, event: Event) -> io::Result<()> {
        self.control.sink().record(event)
    }

    /// Records a refusal or an end, which stands whether or not it can be recorded.
    pub fn note(&self, event: Event) {
        let _ = self.record(event);
    }
}
