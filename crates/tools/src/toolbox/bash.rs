//! The `bash` tool.

use std::sync::Mutex;

use bulkhead_plan::Tool;
use serde::Deserialize;
use serde_json::{Value, json};

use super::shell::{Ending, Shell};
use super::{Answer, Cancel, Definition, Toolbox, parse};
use crate::error::{Result, refused};

const MAX_COMMAND_BYTES: usize = 4 << 20;

pub const TOOLS: &[Definition] = &[Definition {
    names: &["bash"],
    grant: Tool::Bash,
    describe: |_| {
        let description = "Runs a command in a Bash shell in the sandbox, and returns its output \
            and errors together. The working folder, variables and background jobs (`cmd &`) last \
            between calls. There is no terminal, input is empty, and there is no root. Long output \
            is cut in the middle.";
        let schema = json!({"type": "object", "properties": {
            "command": {"type": "string", "description": "The command. It is needed unless `restart` is true."},
            "restart": {"type": "boolean", "description": "End the shell and its jobs, and start afresh."},
            "timeout": {"type": "number", "description": "Seconds until the command is stopped. The default is 120."},
        }});
        (description.into(), schema)
    },
    call,
}];

#[derive(Deserialize)]
struct Input {
    command: Option<String>,
    restart: Option<bool>,
    timeout: Option<f64>,
}

fn call(toolbox: &Toolbox, input: Value, cancel: &Cancel) -> Result<Answer> {
    let Input { command, restart, timeout } = parse(input)?;
    let (restart, timeout) = (restart == Some(true), toolbox.timeout(timeout)?);
    let command = command.filter(|it| !restart || !it.is_empty());
    match &command {
        None if !restart => return refused("give a `command`, or set `restart`"),
        Some(text) if text.contains('\0') => return refused("the command holds a NUL character"),
        Some(text) if text.len() > MAX_COMMAND_BYTES => {
            return refused("the command is longer than 4 MiB");
        }
        _ => {}
    }
    let state = toolbox.state::<Mutex<Option<Shell>>>();
    let mut slot = cancel.lock(&state)?;
    slot.take_if(|_| restart).into_iter().for_each(Shell::end);
    let Some(command) = command else { return Ok(Answer::of("The shell has been restarted.")) };

    let was_lost = slot.take_if(|shell| shell.has_ended()).is_some();
    let mut shell = slot.take().map_or_else(|| Shell::start(toolbox), Ok)?;
    let (mut output, ending, stopped) = shell.run(&toolbox.kept, &command, timeout, cancel);
    match ending {
        Ending::Lost => shell.end(),
        _ => *slot = Some(shell),
    }
    cancel.check()?;

    toolbox.tell_denials(&mut output);
    let mut note = |text: &str| output.push_line(&format!("[{text}]"));
    if was_lost {
        note("the earlier shell had ended with the sandbox's processes, so this one is new");
    }
    if stopped {
        note(&format!(
            "timed out after {timeout:?}; give a longer `timeout`, or run it in the background"
        ));
    }
    match ending {
        Ending::Status(0) => {}
        Ending::Status(_) if stopped => {}
        Ending::Status(137) => note("exit status 137: it was killed, perhaps at the memory limit"),
        Ending::Status(status) => note(&format!("exit status {status}")),
        Ending::Exited(status) => note(&format!(
            "the shell exited with status {status}; the next command gets a new one, in the same \
             folder and without this one's variables"
        )),
        Ending::Lost => note("the shell and its jobs have ended; the next command gets a new one"),
    }
    let is_error = stopped || !matches!(ending, Ending::Status(0) | Ending::Exited(0));
    Ok(Answer { is_error, ..Answer::of(output.into_text()) })
}
