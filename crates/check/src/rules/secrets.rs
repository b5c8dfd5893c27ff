//! `secrets`. A message names the variable and never its value.

use super::{Fix, Rule, Verdict, or_pass};
use crate::report::Status::{Fail, Warn};
use crate::secret;
use crate::text::{Text, quote};
use crate::workload::Workload;

pub(super) const RULE: Rule = Rule {
    id: "secrets",
    passes_when: "no secret is written out in plain text",
    judge,
    fix: Fix {
        compose: "change the secret, and pass the new one through `secrets` or `${VARIABLE}`",
        kubernetes: "change the secret, keep the new one out of the manifests, and use `secretKeyRef`",
        oci: "change the secret, and mount the new one as a file",
        run: "change the secret, and pass the new one at run time as a file or with `--env NAME`",
        policy: "change the secret, and name its variable in `env.pass`",
    },
};

/// Each secret, with the verdict on it.
pub(crate) fn found(workload: &Workload) -> Vec<(&Text, Verdict)> {
    let variables = workload.variables.iter().filter_map(|variable| {
        let value = &variable.value.written;
        let declared = (variable.declared && secret::is_literal(value)).then_some("a secret");
        let kind = secret::kind(&variable.name, value).or(declared)?;
        let name = match secret::by_shape(&variable.name) {
            Some(_) => "a variable".into(),
            None => quote(&variable.name),
        };
        let status = if variable.set_apart { Warn } else { Fail };
        let message = format!("{name} holds {kind} in plain text");
        Some((&variable.value, Verdict::new(status, message, Some(&variable.value.place))))
    });
    let words = workload.command.iter().enumerate().filter_map(|(index, word)| {
        let before = index.checked_sub(1).map(|before| &*workload.command[before].written);
        let kind = in_command(before, &word.written)?;
        let message = format!("its command holds {kind} in plain text");
        Some((word, Verdict::new(Fail, message, Some(&word.place))))
    });
    variables.chain(words).collect()
}

/// Looks for a key, `NAME=VALUE` or `--name VALUE`. `text` may be one word or a whole line.
fn in_command(before: Option<&str>, text: &str) -> Option<&'static str> {
    let mut flag = before.filter(|before| !before.contains(char::is_whitespace));
    secret::by_shape(text).or_else(|| {
        text.split_whitespace().find_map(|word| {
            let named = flag.replace(word).filter(|flag| flag.starts_with("--"));
            let named = named.filter(|flag| !flag.contains('=') && !word.starts_with('-'));
            let (name, value) = named.map(|name| (name, word)).or_else(|| word.split_once('='))?;
            secret::kind(name, value.trim_matches(['"', '\'']))
        })
    })
}

fn judge(workload: &Workload) -> Vec<Verdict> {
    let faults = found(workload).into_iter().map(|(_, verdict)| verdict);
    or_pass(faults, "no variable or argument looks like a secret")
}
