//! Shows a desktop to people. One driver serves them all for as long as they look, so that the audit
//! log has one command for it and not one for each picture.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_plan::Plan;
use bulkhead_runtime::kept::{Kept, State};

use super::geometry::View;
use super::protocol::Request;
use super::{Driver, is_running};
use crate::error::Result;
use crate::toolbox::Cancel;

/// A picture is given out again for this long, however many ask.
const FRESH: Duration = Duration::from_millis(250);
/// How long the driver waits for the next look. Until it ends, the sandbox is not idle.
const LINGER_SECONDS: u8 = 30;
/// Between two starts of a driver, since the sandbox can end each one.
const RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Watch {
    driver: Option<Driver>,
    started: Option<Instant>,
    last: Option<(Instant, Arc<[u8]>)>,
}

impl Watch {
    /// The screen as a PNG, if a desktop is running.
    pub fn look(&mut self, kept: &Kept, plan: &Plan) -> Result<Option<Arc<[u8]>>> {
        if self.last.as_ref().is_none_or(|(taken, _)| taken.elapsed() > FRESH) {
            self.last = self.capture(kept, plan)?.map(|png| (Instant::now(), png.into()));
        }
        Ok(self.last.as_ref().map(|(_, png)| png.clone()))
    }

    fn capture(&mut self, kept: &Kept, plan: &Plan) -> Result<Option<Vec<u8>>> {
        if kept.info()?.state != State::Running {
            return Ok(None);
        }
        // A look that was given up half way would cost the driver.
        let (view, cancel) = (View::of(plan.screen), &Cancel::new());
        let capture = |driver: &mut Driver| driver.capture(view.whole(), view.shown, true, cancel);
        if let Some(Ok(png)) = self.driver.as_mut().map(capture) {
            return Ok(Some(png));
        }
        self.driver = None;
        if self.started.is_some_and(|it| it.elapsed() < RETRY) || !is_running(kept)? {
            return Ok(None);
        }
        self.started = Some(Instant::now());
        let mut driver = Driver::start(kept)?;
        driver.ask(&Request::EndAfter(LINGER_SECONDS), cancel)?;
        driver.await_desktop(cancel, &|| is_running(kept))?;
        let png = capture(&mut driver)?;
        self.driver = Some(driver);
        Ok(Some(png))
    }
}
