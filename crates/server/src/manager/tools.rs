//! The tools that a model calls.

use std::sync::{Arc, OnceLock};

use bulkhead_plan::Tool;
use bulkhead_tools::toolbox::{self, Answer, Cancel, Spec, Toolbox};
use serde_json::Value;

use super::Access;
use crate::error::{Error, Kind, Result, quoted};

/// Calls to one sandbox's tools that run or wait. Each has a thread.
const MAX_CALLS: usize = 32;

#[derive(Default)]
pub struct Tools {
    toolbox: OnceLock<Toolbox>,
    /// Each call holds a copy.
    calls: Arc<()>,
    /// Those who watch the screen wait here, where they hold no thread.
    watching: Arc<tokio::sync::Mutex<()>>,
}

impl Tools {
    pub fn are_called(&self) -> bool {
        Arc::strong_count(&self.calls) > 1
    }
}

impl std::fmt::Debug for Tools {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Tools")
    }
}

impl super::Sandbox {
    /// Its one toolbox, for a caller who has been let in. It may block.
    pub fn toolbox(&self) -> Result<&Toolbox> {
        match self.tools.toolbox.get() {
            Some(toolbox) => Ok(toolbox),
            None => Ok(Toolbox::new(self.kept.clone())
                .map(|new| self.tools.toolbox.get_or_init(|| new))?),
        }
    }
}

impl Access {
    /// The tools that are granted.
    pub fn tools(&self) -> Vec<Spec> {
        let granted =
            |spec: &Spec| toolbox::named(spec.name).is_some_and(|(_, it)| self.offers(it));
        toolbox::list(&self.plan).into_iter().filter(granted).collect()
    }

    /// The desktop as a PNG. A dashboard asks all the time, so a refusal is not logged.
    pub async fn screen(&self) -> Result<Arc<[u8]>> {
        if !self.offers(Tool::Computer) {
            return Kind::Forbidden.fail("the tool `computer` is not granted");
        }
        let turn = self.tools.watching.clone().lock_owned().await;
        let png = self.run(move |sandbox| {
            let _turn = turn;
            Ok(sandbox.toolbox()?.screen()?)
        });
        png.await?.ok_or_else(|| Kind::NotFound.because("no desktop is running"))
    }

    /// Calls a tool. Dropping the future cancels the call.
    pub async fn call_tool(&self, name: &str, input: Value) -> Result<Answer> {
        let unknown = || Kind::NotFound.because(format!("there is no tool {}", quoted(name)));
        let (name, grant) = toolbox::named(name).ok_or_else(unknown)?;
        self.permit(grant).await?;
        self.check_cpu_quota()?;
        let place = self.tools.calls.clone();
        if Arc::strong_count(&place) > MAX_CALLS + 1 {
            return Kind::RateLimited
                .fail(format!("a sandbox may have {MAX_CALLS} tool calls at once"));
        }
        let (cancel, this) = (Cancel::new(), self.sandbox.clone());
        let (_guard, (sender, answer)) = (cancel.on_drop(), tokio::sync::oneshot::channel());
        let call = move || {
            let (answer, _) = this.metered(&format!("tool:{name}"), || {
                let received = input.to_string().len() as u64;
                let answer = this.toolbox().and_then(|it| Ok(it.call(name, input, &cancel)?));
                let sent = answer.as_ref().ok().and_then(|it| serde_json::to_vec(it).ok());
                (answer, [received, sent.map_or(0, |it| it.len() as u64)])
            });
            drop((place, sender.send(answer)));
        };
        let thread = std::thread::Builder::new().name("tool".into()).spawn(call);
        thread.map_err(|cause| Error::of_host("start a thread", cause))?;
        let answer = self.gone.run_until_cancelled(answer).await.ok_or_else(|| self.why_gone())?;
        answer.map_err(|cause| Error::of_host("call the tool", cause))?
    }
}
