//! Snapshots, restores and forks.

use std::time::SystemTime;

use bulkhead_plan::network::Publish;
use bulkhead_store::{Pins, Snapshot, Stacks};

use super::Kept;
use super::hold::Held;
use super::place::Place;
use crate::error::{Result, Step};

impl Kept {
    /// Records its home, its temporary folders and its changes under review as the snapshot `name`.
    /// Its processes are frozen meanwhile and then go on, and only in a microVM are they part of it.
    pub fn snapshot(&self, name: &str, replace: bool) -> Result<()> {
        let (turn, store) = (self.place.turn()?, &self.place.store);
        store.check_snapshot_name(name, replace)?;
        let (held, mut pins) = (self.hold(&turn)?, Pins::default());
        let taken = self.finish_layers(&held, &mut pins).and_then(|stacks| {
            let snapshot = Snapshot::new(self.name(), stacks, self.place.is_private());
            Ok(store.add_snapshot(name, &snapshot, replace)?)
        });
        drop(pins);
        let taken = taken.and_then(|()| held.release(format!("snapshot {name}")));
        if replace || taken.is_err() {
            _ = store.collect();
        }
        taken
    }

    /// Kills its processes, and replaces its files by those of the snapshot `name`. Returns notes
    /// for the user.
    pub fn restore(&self, name: &str) -> Result<Vec<String>> {
        let (turn, store) = (self.place.turn()?, &self.place.store);
        let mut pins = Pins::default();
        let Snapshot { mut stacks, private, .. } = store.snapshot(name, &mut pins)?;
        self.place.put_tops(&self.place.record()?, &mut stacks, &mut pins)?;
        let held = self.hold(&turn)?;
        held.unmount(true)?;
        if private {
            self.place.mark_private().step_on("write to", &self.place.folder)?;
        }
        store.set_stacks(self.name(), &stacks)?;
        held.release_for_notes(format!("restore {name}"))
    }

    /// Makes and starts a sandbox with the same plan and files, but its own handles, log, limits
    /// and lifetime. Two cannot share a host port, so it has only those in `publish`. Returns
    /// notes for the user too.
    pub fn fork(&self, name: &str, publish: &[Publish]) -> Result<(Self, Vec<String>)> {
        let fork = Self { place: Place::new(self.place.home.clone(), name)?, ..self.clone() };
        fork.place.refuse_taken()?;
        let turn = self.place.turn()?;
        let (held, mut pins) = (self.hold(&turn)?, Pins::default());
        let mut record = self.place.record()?;
        let finished = self.finish_layers(&held, &mut pins)?;
        self.place.store.pin(&finished, &mut pins)?;
        // The source may be removed before the fork has a hold of its own on the image.
        let _image = crate::image::resolve(&record.plan, &self.place.home, &|_| {})?;
        let (variables, private) = (held.variables(), self.place.is_private());
        held.release(format!("fork {name}"))?;
        drop(turn);

        let had_ports = !record.plan.network.publish.is_empty();
        record.plan.network.publish = publish.into();
        (record.plan.name, record.created, record.from_run) =
            (Some(name.into()), SystemTime::now(), false);
        let mut notes = fork.begin(&record, finished, private, variables)?;
        if had_ports && publish.is_empty() {
            notes.push(format!(
                "{name} publishes no port, since {} has them; --publish gives it its own",
                self.name()
            ));
        }
        Ok((fork, notes))
    }

    /// Finished layers with the files that it has now. Where nothing runs, its top layers are
    /// simply closed. Otherwise they stay mounted, and what has changed in them is copied.
    fn finish_layers(&self, held: &Held<'_>, pins: &mut Pins) -> Result<Stacks> {
        held.refuse_foreground()?;
        let store = &self.place.store;
        let (mut stacks, mut finished) = (store.stacks(self.name())?, Stacks::default());
        finished.memory = held.save_memory(pins)?.or(stacks.memory.clone());
        if let Some(mut review) = self.open_review(&stacks)? {
            review.settle()?;
        }
        let tops = stacks.each().into_iter().filter_map(|stack| stack.first());
        let untouched = tops.map(|top| store.is_empty(top)).collect::<Result<Vec<_>, _>>()?;
        // A machine whose memory is saved goes on, so that it and its copies need no boot.
        let seal = held.idle && !held.memory && untouched.contains(&false);
        if seal {
            held.unmount(false)?;
        }
        for (stack, finished) in stacks.each().into_iter().zip(finished.each()) {
            *finished = if seal { store.seal(stack, pins)? } else { store.capture(stack, pins)? };
        }
        if seal {
            store.set_stacks(self.name(), &stacks)?;
        }
        Ok(finished)
    }
}
