//! What the gateway's events mean for a long-lived sandbox.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bulkhead_plan::event::{Event, Kind};
use rustix::event::{EventfdFlags, eventfd};

use super::place::Place;

/// Readable when a connection comes to a published port while `wake` is set.
#[derive(Debug)]
pub struct Traffic {
    place: Place,
    bell: OwnedFd,
    pub wake: AtomicBool,
    pub events: AtomicU64,
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

impl Traffic {
    pub(super) fn new(place: Place) -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (wake, events, sent, received) = Default::default();
        Ok(Self { place, bell, wake, events, sent, received })
    }

    /// Runs on the gateway's thread, before the event is acted on.
    pub fn hear(&self, event: &Event) {
        if event.kind == Kind::Change && event.change.as_deref() == Some("tighten") {
            // Its files may hold private data from now on, also in its forks and after a reboot.
            _ = self.place.mark_private();
        }
        self.events.fetch_add(1, SeqCst);
        self.sent.fetch_add(event.sent.unwrap_or(0), SeqCst);
        self.received.fetch_add(event.received.unwrap_or(0), SeqCst);
        if event.kind == Kind::Publish && self.wake.load(SeqCst) {
            _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        }
    }

    pub(super) fn silence(&self) {
        _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }
}

impl AsFd for Traffic {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
