//! `docker run` lines, alone or in a script or a page of text.

use std::collections::HashMap;

use super::{run_flags, shell};
use crate::error::Result;
use crate::files::Files;
use crate::source::Source;
use crate::text::{Text, among};
use crate::workload::{Format, Workload};

const ENGINES: [&str; 3] = ["docker", "podman", "nerdctl"];
/// The engine's own flags that take a value.
const GLOBAL_FLAGS: &str = "-H --host -c --context --config -l --log-level --tlscacert --tlscert \
    --tlskey --connection --url --root --runroot --runtime --cgroup-manager -n --namespace";

pub(super) fn read(source: &Source, files: &Files) -> Result<Vec<Workload>> {
    let text = &source.text;
    let mut starts: Vec<_> = ENGINES.iter().flat_map(|name| text.match_indices(name)).collect();
    starts.sort_unstable();
    let (mut workloads, mut internal, mut done) = (Vec::new(), HashMap::new(), 0);
    for (start, engine) in starts {
        if start < done || !is_command(source, start, &text[start + engine.len()..]) {
            continue;
        }
        let quote = text[..start].chars().next_back().filter(|c| "\"'`".contains(*c));
        let (words, end) = shell::command(source, start, quote)?;
        done = end;
        let words = without_global_flags(words.get(1..).unwrap_or_default());
        match words.iter().take(2).map(|word| &**word).collect::<Vec<_>>()[..] {
            ["network", "create"] => {
                let is_internal =
                    words.iter().any(|word| matches!(&**word, "--internal" | "--internal=true"));
                internal.extend(
                    words
                        .last()
                        .filter(|name| !name.starts_with('-'))
                        .map(|name| (name.to_string(), is_internal)),
                );
            }
            ["run" | "create", _] | ["container", "run" | "create"] => {
                let arguments = &words[if &*words[0] == "container" { 2 } else { 1 }..];
                let mut workload = Workload::new(
                    Format::DockerRun,
                    format!("{engine} run"),
                    &source.place(start..end),
                );
                workload.home.folder = source.folder();
                let rest = run_flags::apply(&mut workload, arguments, &internal, files)?;
                workload.home.flags_end =
                    rest.first().unwrap_or(&words[words.len() - 1]).place.span.start;
                workload.command = rest.iter().skip(1).cloned().collect();
                workloads.push(workload);
            }
            _ => {}
        }
    }
    Ok(workloads)
}

/// Whether the engine's name at `start` begins a command of interest that is not a remark.
fn is_command(source: &Source, start: usize, after: &str) -> bool {
    let before = &source.text[source.line_at(start).start..start];
    let first = before.split_whitespace().next().unwrap_or_default();
    let is_remark = first.starts_with('#')
        || among("echo printf", first)
            && !before.ends_with('(')
            && !before.trim_end().ends_with(['|', ';', '&']);
    let verb = after.split_whitespace().find(|word| *word != "\\").unwrap_or_default();
    !is_remark
        && !before.ends_with(|c: char| c.is_alphanumeric() || "-_.".contains(c))
        && after.starts_with([' ', '\t'])
        && (among("run create container network", verb) || verb.starts_with('-'))
}

fn without_global_flags(mut words: &[Text]) -> &[Text] {
    while let Some(flag) = words.first().filter(|word| word.starts_with('-')) {
        words = words.get(if among(GLOBAL_FLAGS, flag) { 2 } else { 1 }..).unwrap_or_default();
    }
    words
}
