//! A virtual machine's memory in snapshots and forks. It is a layer of two files: the machine,
//! and what the sandbox must be like to go on from it.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};

use bulkhead_jail::Notice;
use bulkhead_plan::Plan;
use bulkhead_plan::text::Printable;
use bulkhead_store::Pins;

use super::Keeper;
use crate::Options;
use crate::attach::readable;
use crate::error::{Error, Result, Step};
use crate::kept::protocol::unexpected;
use crate::tier::{Purpose, Wall};

const MACHINE: &str = "machine";
const FITS: &str = "fits";
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(600);
pub const DOES_NOT_FIT: &str = "the snapshot's processes were left out, and only its files are \
    here: its memory was saved with other limits, hosts or mounts, or by another Bulkhead or QEMU";

impl Keeper {
    /// How the next jail's guest starts. Saved memory is used once, since the files then move on.
    pub(super) fn purpose(
        &mut self,
        plan: &Plan,
        options: &Options,
        pins: &mut Pins,
    ) -> Result<Purpose> {
        self.fits =
            Wall::choose(plan, options, Purpose::Saving)?.guest().and_then(|it| it.likeness(plan));
        let store = &self.place.store;
        if self.carried.stacks.memory.is_some() {
            store.pin(&self.carried.stacks, pins)?;
        }
        let Some(layer) = self.carried.stacks.memory.take().map(|id| store.layer(&id)) else {
            return Ok(Purpose::Saving);
        };
        store.set_stacks(&self.place.name, &self.carried.stacks)?;
        Ok(match fs::read(layer.join(FITS)).is_ok_and(|fits| Some(fits) == self.fits) {
            true => Purpose::Resuming(layer.join(MACHINE)),
            false => Purpose::Saving,
        })
    }

    /// While held. The machine then stands still until [`Keeper::go_on`].
    pub(super) fn save_memory(&mut self, layer: &str) -> Result<()> {
        let (layer, fits) =
            (self.place.store.layer(layer), self.fits.clone().ok_or_else(unexpected)?);
        let create = |name| File::create_new(layer.join(name)).step_on("write in", &layer);
        let (machine, mut likeness) = (create(MACHINE)?, create(FITS)?);
        self.stand_still(Some(machine.as_fd()))?;
        let written = std::io::Write::write_all(&mut likeness, &fits);
        written.and(machine.sync_all()).and(likeness.sync_all()).step_on("write in", &layer)
    }

    /// Stops the machine, where there is one that can be saved, and leaves the jail frozen. The
    /// freezer alone would not do for a pause: saving has to thaw the jail.
    pub(super) fn stand_still(&mut self, file: Option<BorrowedFd<'_>>) -> Result<()> {
        if self.fits.is_none() {
            return Ok(());
        }
        self.freeze(false)?;
        self.sandbox.as_ref().ok_or_else(unexpected)?.init.jail.save_memory(file)?;
        self.stands_still = true;
        let saved = loop {
            let init = &mut self.sandbox.as_mut().ok_or_else(unexpected)?.init;
            if !readable(&[&*init], PATIENCE)? {
                break Err("it takes too long".into());
            }
            match init.hear()? {
                (Notice::MemorySaved(saved), _) => break saved,
                (notice, fds) => self.heed(notice, fds)?,
            }
        };
        self.freeze(true)?;
        saved.map_err(|why| {
            Error::Refused(format!("cannot save the machine's memory: {}", Printable(&why)))
        })
    }

    pub(super) fn go_on(&mut self) -> Result<()> {
        let stood_still = std::mem::take(&mut self.stands_still);
        match self.sandbox.as_mut().filter(|_| stood_still) {
            Some(sandbox) => Ok(sandbox.init.jail.go_on()?),
            None => Ok(()),
        }
    }
}
