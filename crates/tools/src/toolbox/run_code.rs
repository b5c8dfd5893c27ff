//! The `run_code` tool.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulkhead_plan::code::{Bundle, Language, PLAIN_TEXT, Verdict};
use bulkhead_plan::report::Reason;
use bulkhead_plan::sync::lock;
use bulkhead_plan::{Tool, check_name};
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::Clip;
use super::cancel::GLANCE;
use super::{Answer, Cancel, Content, Definition, Toolbox, parse};
use crate::code::{Cell, Context, Interrupter, Output};
use crate::error::{Result, Step, refused};

const MAX_CONTEXTS: usize = 16;
const MAX_IMAGES: usize = 8;
/// Code that writes more than this in one call is stopped.
const MAX_OUTPUT: u64 = 64 << 20;
/// How long cancelled code gets to end after each interrupt.
const GRACE: Duration = Duration::from_secs(2);

pub const TOOLS: &[Definition] = &[Definition {
    names: &["run_code"],
    grant: Tool::RunCode,
    describe: |_| {
        let description = "Runs Python, JavaScript or Bash in the sandbox, as a notebook does. \
            Variables last between calls. Returns what the code prints, the value of its last \
            expression, and its matplotlib figures as images. Long output is cut in the middle.";
        let schema = json!({"type": "object", "required": ["code"], "properties": {
            "code": {"type": "string", "description": "The source text."},
            "language": {"type": "string", "enum": ["python", "javascript", "bash"], "description": "The default is python."},
            "context": {"type": "string", "description": "A name for a separate interpreter, with variables of its own."},
            "restart": {"type": "boolean", "description": "Drop the interpreter's variables first."},
            "timeout": {"type": "number", "description": "Seconds until the code is interrupted. The default is 120."},
        }});
        (description.into(), schema)
    },
    call,
}];

#[derive(Deserialize)]
struct Input {
    code: String,
    language: Option<String>,
    context: Option<String>,
    restart: Option<bool>,
    timeout: Option<f64>,
}

type Slot = Arc<Mutex<Option<Context>>>;

/// By language and name.
#[derive(Default)]
struct Contexts(Mutex<BTreeMap<(&'static str, String), Slot>>);

impl Contexts {
    fn slot(&self, language: Language, name: String) -> Result<Slot> {
        let (mut all, key) = (lock(&self.0), (language.name(), name));
        all.retain(|_, slot| Arc::strong_count(slot) > 1 || lock(slot).is_some());
        if all.len() >= MAX_CONTEXTS && !all.contains_key(&key) {
            return refused(format!("there are {MAX_CONTEXTS} contexts already; use one of them"));
        }
        Ok(all.entry(key).or_default().clone())
    }
}

fn call(toolbox: &Toolbox, input: Value, cancel: &Cancel) -> Result<Answer> {
    let Input { code, language, context, restart, timeout } = parse(input)?;
    let Some(language) = Language::named(language.as_deref().unwrap_or("python").trim()) else {
        return refused("the languages are python, javascript and bash");
    };
    let name = context.filter(|name| !name.is_empty()).unwrap_or("default".into());
    check_name(&name).or_else(|rule| refused(format!("`context` {rule}")))?;
    let mut cell = Cell::new(code);
    (cell.timeout, cell.max_output) = (Some(toolbox.timeout(timeout)?), Some(MAX_OUTPUT));

    let slot = toolbox.state::<Contexts>().slot(language, name)?;
    let mut slot = cancel.lock(&slot)?;
    let mut shown = Shown::default();
    slot.take_if(|_| restart == Some(true));
    if slot.take_if(|context| !context.is_alive()).is_some() {
        shown.note("the earlier interpreter had ended, so this one is new");
    }
    let context = match &mut *slot {
        Some(context) => context,
        empty => empty.insert(Context::launch(&toolbox.kept, language, None)?),
    };
    let (interrupter, (running, finished)) = (context.interrupter(), mpsc::channel());
    let outcome = thread::scope(|scope| {
        let watch = move || stop_if_cancelled(&interrupter, cancel, &finished);
        thread::Builder::new().spawn_scoped(scope, watch).step("start a thread")?;
        let _running = running;
        context.run(cell, |output| shown.take(output))
    });
    cancel.check()?;
    slot.take_if(|context| !context.is_alive());
    Ok(shown.finish(toolbox, outcome?.verdict))
}

fn stop_if_cancelled(interrupter: &Interrupter, cancel: &Cancel, finished: &mpsc::Receiver<()>) {
    let runs_on = |time| finished.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    while runs_on(GLANCE) {
        if cancel.is_cancelled() {
            // The first may overtake the code, and is then dropped.
            let is_stubborn = (0..2).all(|_| {
                interrupter.interrupt();
                runs_on(GRACE)
            });
            return if is_stubborn {
                interrupter.hang_up()
            };
        }
    }
}

#[derive(Default)]
struct Shown {
    text: Clip,
    images: Vec<Content>,
}

impl Shown {
    fn note(&mut self, note: &str) {
        self.text.push_line(&format!("[{note}]\n"));
    }

    fn take(&mut self, output: Output) {
        match output {
            Output::Stdout(bytes) | Output::Stderr(bytes) => self.text.push(&bytes),
            Output::Display(forms) => self.display(&forms),
        }
    }

    fn display(&mut self, forms: &Bundle) {
        let image = ["image/png", "image/jpeg"].iter().find_map(|kind| forms.get(*kind));
        let image = image.and_then(|data| BASE64_STANDARD.decode(data.trim()).ok());
        match image.and_then(|bytes| Content::image(&bytes)) {
            Some(Ok(image)) if self.images.len() < MAX_IMAGES => self.images.push(image),
            Some(Ok(_)) => self.note(&format!("an image is left out: a call shows {MAX_IMAGES}")),
            Some(Err(why)) => self.note(&why),
            None => {
                forms.get(PLAIN_TEXT).iter().for_each(|it| self.text.push_line(&format!("{it}\n")))
            }
        }
    }

    fn finish(mut self, toolbox: &Toolbox, verdict: Verdict) -> Answer {
        verdict.value.iter().for_each(|value| self.display(value));
        verdict.error.iter().for_each(|error| self.text.push_line(&error.traceback));
        toolbox.tell_denials(&mut self.text);
        match (verdict.exit.reason, verdict.exit.code) {
            (Reason::Timeout, _) => self.note("timed out; give a longer `timeout`"),
            (Reason::OutputLimit, _) => self.note("stopped, since it wrote too much"),
            (_, 0) => {}
            _ if verdict.error.is_some() => {}
            (_, 137) => self.note("exit status 137: it was killed, perhaps at the memory limit"),
            (_, status) => self.note(&format!("exit status {status}")),
        }
        if verdict.fatal {
            self.note("the interpreter has ended, and its variables are gone");
        }
        self.images.insert(0, Content::Text(self.text.into_text()));
        Answer { content: self.images, is_error: verdict.exit.code != 0 }
    }
}
