//! How much input is read. `docs/containers.md` states each of these.

use std::cell::Cell;
use std::rc::Rc;

use crate::error::Result;
use crate::text::Place;

pub(crate) const FILE_BYTES: usize = 8 << 20;
/// Levels of lists and mappings, also through aliases.
pub(crate) const DEPTH: usize = 100;
/// Values in one file, with aliases expanded. A long string counts once for each 64 bytes.
pub(crate) const VALUES: usize = 1_000_000;
/// Links in a chain of `extends`, `include` or `volumes_from`, and levels of `${A:-${B}}`.
pub(crate) const CHAIN: usize = 32;
/// Bytes that variables may add to one file or project.
pub(crate) const SUBSTITUTED_BYTES: usize = 16 << 20;

/// Bytes of the files that one file or project refers to, counted at each use.
pub(crate) const REFERRED_BYTES: usize = 32 << 20;

/// What is left of a limit on expansion. Its clones draw on the same amount.
#[derive(Clone)]
pub(crate) struct Budget {
    left: Rc<Cell<usize>>,
    refusal: &'static str,
}

impl Budget {
    pub fn of_values() -> Self {
        let refusal = "this expands to more than 1,000,000 values; split it or reuse less of it";
        Self { left: Rc::new(Cell::new(VALUES)), refusal }
    }

    pub fn of_substitution() -> Self {
        let refusal = "variables expand to more than 16 MiB; shorten them";
        Self { left: Rc::new(Cell::new(SUBSTITUTED_BYTES)), refusal }
    }

    pub fn spend(&self, amount: usize, place: &Place) -> Result<()> {
        let left = self.left.get().checked_sub(amount).ok_or_else(|| place.error(self.refusal))?;
        self.left.set(left);
        Ok(())
    }
}
