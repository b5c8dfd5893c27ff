//! The part of a running sandbox that is in the store: its layers, its volumes, or a build's root.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_jail::layout::{Layout, Storage};
use bulkhead_plan::{Access, Plan};
use bulkhead_store::review::Review;
use bulkhead_store::{Root, Stacks, VolumeInUse};
use bulkhead_vault::Lease;

use crate::audit::Audit;
use crate::error::{Error, Result, Step, shown};
use crate::files::View;
use crate::init::Init;
use crate::kept::{Foreground, Traffic};
use crate::steward::{Charge, Steward};
use crate::{Home, Options, paths};

/// What a long-lived sandbox brings to each start of its jail.
#[derive(Clone, Debug)]
pub struct Carried {
    pub stacks: Stacks,
    pub traffic: Arc<Traffic>,
    /// Whether it has ever reached a private host.
    pub private: bool,
    /// Whether it was last found over its disk limit.
    pub full: bool,
    /// These two last for as long as its keeper does.
    pub audit: Option<Arc<Audit>>,
    pub leases: Vec<Arc<Lease>>,
}

#[derive(Debug)]
pub struct Stored {
    steward: Steward,
    /// The sandbox's home, inside.
    home: PathBuf,
    storage: Option<Storage>,
    traffic: Option<Arc<Traffic>>,
    /// For a review that `run` made: the record that it is kept under.
    foreground: Option<Foreground>,
    _volumes: Vec<VolumeInUse>,
}

impl Stored {
    /// `None` for a sandbox that has nothing in the store. `reviewed` is the real path of a
    /// workspace under review, and `folder` is where commands start.
    pub fn open(
        plan: &Plan,
        options: &Options,
        name: &str,
        view: &mut View,
        reviewed: Option<PathBuf>,
        folder: &Path,
    ) -> Result<Option<Self>> {
        let carried = options.carried.as_ref();
        let draft = options.draft.as_ref().map(|draft| draft.on_host("/".as_ref()));
        if carried.is_none() && reviewed.is_none() && plan.volumes.is_empty() && draft.is_none() {
            return Ok(None);
        }
        let home = options.home.clone().or_else(Home::find).ok_or_else(crate::kept::no_home)?;
        let home = Home::at(paths::real_or_future(home.path()));
        if let Some(workspace) = reviewed.as_ref().filter(|it| home.path().starts_with(it)) {
            return Err(Error::Refused(format!(
                "cannot review {}: Bulkhead's own state is in it; set BULKHEAD_HOME to a folder outside",
                shown(workspace)
            )));
        }
        let (store, mut volumes, mut counted) = (home.store(), Vec::new(), Vec::from_iter(draft));
        for volume in &plan.volumes {
            let source = &volumes.push_mut(store.volume(&volume.name)?).path;
            view.volume(source, view.home().join(&volume.target), volume.access);
            counted.extend((volume.access == Access::ReadWrite).then(|| source.clone()));
        }
        let begin = |workspace| Foreground::begin(&home, name, plan, workspace, folder);
        let foreground =
            reviewed.as_deref().filter(|_| carried.is_none()).map(begin).transpose()?;
        let (stacks, traffic) = match (carried, &foreground) {
            (Some(carried), _) => Some((carried.stacks.clone(), carried.traffic.clone())),
            (_, Some(foreground)) => Some((foreground.stacks()?, foreground.traffic()?)),
            _ => None,
        }
        .unzip();

        let review = stacks.as_ref().zip(reviewed).map(|(stacks, workspace)| {
            let mut review = Review::open(&store, &stacks.project, &workspace)?;
            review.begin().map(|()| review)
        });
        let tops =
            stacks.iter().flat_map(|it| it.own.first().into_iter().chain(it.project.first()));
        counted.extend(tops.flat_map(|top| store.written_to(top)));
        let charge = Charge { counted, limit: plan.limits.disk, review: review.transpose()? };
        let steward = Steward::new(home.path(), charge, carried.is_some_and(|it| it.full));
        let steward = steward.step_on("watch the disk of", home.path())?;
        let storage = stacks.map(|it| Storage::new(store.layers(), it.own, it.project));
        Ok(Some(Self {
            steward,
            home: view.home().into(),
            storage,
            traffic,
            foreground,
            _volumes: volumes,
        }))
    }

    pub fn furnish(&self, layout: &mut Layout) {
        (layout.storage, layout.metered) = (self.storage.clone(), self.steward.has_limit());
    }

    /// Waits until the jail stands, and starts to watch it.
    pub fn attend(&mut self, init: &mut Init, folder: &Path) -> Result<()> {
        if let Some(traffic) = &self.traffic {
            init.audit.traffic.get_or_init(|| traffic.clone());
        }
        let root =
            Root::new(init.open_root()?, init.jail.stranger(), folder.into(), self.home.clone());
        self.steward.attend(root, init.jail.pidfd()?).step("watch the sandbox's disk")
    }

    pub fn steward(&self) -> &Steward {
        &self.steward
    }

    /// Call once the processes are gone. Returns what the user should be told.
    pub fn close(self) -> Option<String> {
        self.steward.finish();
        self.foreground?.end()
    }
}
