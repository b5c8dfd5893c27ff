//! Dockerfiles, which settle an image's user and variables and nothing else.

use std::collections::HashMap;
use std::path::Path;

use parse_dockerfile::{Command, Instruction, UnescapedString};

use crate::error::{Error, Result};
use crate::files::Files;
use crate::source::Source;
use crate::text::{Text, among, quote};
use crate::variables::Variables;
use crate::waiver::Waiver;
use crate::workload::{Fact, Format, Scope, User, Variable, Workload};

pub(super) fn read(source: &Source) -> Result<Workload> {
    build(source, None, &[])
}

/// The user of the image that a service builds. The Dockerfile's faults are not the service's.
pub(super) fn user_in(
    path: &Path,
    target: Option<&str>,
    arguments: &[Variable],
    files: &Files,
) -> Fact<User> {
    files
        .optional(path)
        .ok()
        .flatten()
        // It is worked through anew at each use, which costs far more than reading it.
        .filter(|source| files.count(7 * source.text.len(), "").is_ok())
        .map_or(Fact::Unset, |source| user(&source, target, arguments))
}

pub(super) fn user(source: &Source, target: Option<&str>, arguments: &[Variable]) -> Fact<User> {
    build(source, target, arguments).map(|image| image.user).unwrap_or_default()
}

/// What a stage hands on to those that start from it.
struct Stage {
    user: Fact<User>,
    variables: Variables,
    /// The accounts that it makes, as the values of their names.
    accounts: Variables,
}

fn build(source: &Source, target: Option<&str>, arguments: &[Variable]) -> Result<Workload> {
    let file = parse_dockerfile::parse(&source.text).map_err(|error| {
        let message = error.to_string();
        let cause = message.split(" at line ").next().unwrap_or_default();
        Error {
            line: Some(error.line().max(1) as u32),
            ..Error::in_file(&source.name, format!("this is not a valid Dockerfile: {cause}"))
        }
    })?;
    let mut image = Workload::new(Format::Dockerfile, "image".into(), &source.place(0..0));
    image.scope = Scope::Image;
    let mut builder = Builder { source, arguments, global: Variables::new(), image };
    for argument in file.global_args() {
        for (name, value) in
            builder.declare(&argument.arguments, &builder.global.inner(&builder.image.place)?)?
        {
            builder.global.set(&name, &value);
        }
    }
    let mut stages = HashMap::<String, Stage>::new();
    for own in file.stages() {
        let base = builder.global.expand_or_open(&builder.text(&own.from.image))?;
        let (place, empty) = (&base.place, Variables::new());
        let parent = stages.get(&base.to_lowercase());
        let fresh =
            if &*base == "scratch" { Fact::Is(User::Id(0), place.clone()) } else { Fact::Unset };
        let mut stage = Stage {
            user: parent.map_or(fresh, |parent| parent.user.clone()),
            variables: parent.map_or(&empty, |parent| &parent.variables).inner(place)?,
            accounts: parent.map_or(&empty, |parent| &parent.accounts).inner(place)?,
        };
        own.instructions
            .iter()
            .try_for_each(|instruction| builder.apply(instruction, &mut stage))?;
        (builder.image.user, builder.image.place) = (stage.user.clone(), place.clone());
        let name =
            own.from.as_.as_ref().map(|(_, name)| name.value.to_lowercase()).unwrap_or_default();
        if target.is_some_and(|target| target.eq_ignore_ascii_case(&name)) {
            return Ok(builder.image);
        }
        stages.insert(name, stage);
    }
    match target.filter(|target| !target.is_empty()) {
        Some(target) => {
            Err(builder.image.place.error(format!("there is no stage {}", quote(target))))
        }
        None => Ok(builder.image),
    }
}

struct Builder<'a> {
    source: &'a Source,
    /// The values of `--build-arg`.
    arguments: &'a [Variable],
    global: Variables,
    image: Workload,
}

impl Builder<'_> {
    fn text(&self, text: &UnescapedString<'_>) -> Text {
        Text::new(&text.value, &self.source.place(text.span.clone()))
    }

    fn apply(&mut self, instruction: &Instruction<'_>, stage: &mut Stage) -> Result<()> {
        match instruction {
            Instruction::Arg(own) => {
                for (name, value) in self.declare(&own.arguments, &stage.variables)? {
                    stage.variables.set(&name, &value);
                }
            }
            Instruction::Env(own) => {
                for variable in pairs(&self.text(&own.arguments)) {
                    let value = stage.variables.expand_or_open(&variable.value)?;
                    stage.variables.set(&variable.name, &value);
                    self.image.variables.push(Variable { value, ..variable });
                }
            }
            Instruction::Label(own) => {
                for label in pairs(&self.text(&own.arguments)) {
                    self.image.waivers.extend(Waiver::of_label(&label.name, &label.value)?);
                }
            }
            Instruction::User(own) => {
                let text = self.text(&own.arguments);
                let user = User::read(
                    &stage.variables.expand_or_open(&text.with(&words(&text).concat()))?,
                );
                stage.user = user.map(|user| account(user, &stage.accounts));
            }
            Instruction::Run(own) => {
                let documents = own.here_docs.iter().map(|document| &*document.value);
                let script = [self.script(&own.arguments).to_string()]
                    .into_iter()
                    .chain(documents.map(Into::into));
                let script = script.collect::<Vec<_>>().join("\n");
                if script.contains("user") {
                    let script =
                        stage.variables.expand_or_open(&Text::new(&script, &self.image.place))?;
                    note_accounts(&script, &mut stage.accounts);
                }
                self.image.command.push(self.script(&own.arguments));
            }
            Instruction::Cmd(own) => self.image.command.push(self.script(&own.arguments)),
            Instruction::Entrypoint(own) => self.image.command.push(self.script(&own.arguments)),
            _ => {}
        }
        Ok(())
    }

    fn script(&self, command: &Command<'_>) -> Text {
        match command {
            Command::Shell(line) => Text::new(line.value, &self.source.place(line.span.clone())),
            Command::Exec(list) => {
                let words: Vec<_> = list.value.iter().map(|word| &*word.value).collect();
                Text::new(&words.join(" "), &self.source.place(list.span.clone()))
            }
            _ => Text::default(),
        }
    }

    /// The values that an `ARG` line gives.
    fn declare(
        &mut self,
        line: &UnescapedString<'_>,
        known: &Variables,
    ) -> Result<Vec<(String, String)>> {
        let (line, mut values) = (self.text(line), Vec::new());
        for word in words(&line) {
            let (name, default) = line.with(&word).divide('=');
            let default = default.map(|default| known.expand_or_open(&default)).transpose()?;
            let given =
                self.arguments.iter().find(|own| *own.name == *name && !own.value.is_empty());
            let value =
                given.map(|own| &*own.value).or(default.as_deref()).or(self.global.get(&name));
            values.extend(value.map(|value| (name.to_string(), value.to_owned())));
            self.image.variables.extend(default.map(|default| Variable::new(&name.value, default)));
        }
        Ok(values)
    }
}

/// `A=1 B=2`, or the older `A one two`.
fn pairs(line: &Text) -> Vec<Variable> {
    match &words(line)[..] {
        [name, value @ ..] if !name.contains('=') => {
            vec![Variable::new(&name.as_str().into(), line.with(&value.join(" ")))]
        }
        words => words.iter().filter_map(|word| Variable::assigned(&line.with(word))).collect(),
    }
}

/// Splits at blanks outside quotes, and takes the quotes off. A literal `$` becomes `$$`.
fn words(line: &str) -> Vec<String> {
    let (mut words, mut word, mut quote, mut chars) =
        (Vec::new(), String::new(), None, line.chars());
    while let Some(c) = chars.next() {
        match (c, quote) {
            (c, Some(open)) if c == open => quote = None,
            ('$', Some('\'')) => word += "$$",
            ('"' | '\'', None) => quote = Some(c),
            ('\\', None | Some('"')) => match chars.next() {
                Some('$') => word += "$$",
                escaped => word.extend(escaped.filter(|c| !c.is_control())),
            },
            (c, None) if c.is_whitespace() => words.push(std::mem::take(&mut word)),
            (c, _) => word.push(c),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

/// Records each account that a script makes or renumbers: its uid, `system` or `ordinary`.
fn note_accounts(script: &str, accounts: &mut Variables) {
    let joined = script.replace("\\\r\n", " ").replace("\\\n", " ");
    for command in joined.split(['&', ';', '|', '\n']) {
        let words = words(command);
        let is_tool = |word: &String| {
            among("useradd adduser usermod", word.rsplit('/').next().unwrap_or_default())
        };
        let Some(tool) = words.iter().position(is_tool) else { continue };
        let (mut name, mut uid, mut kind) =
            (None, None, (!words[tool].ends_with("usermod")).then_some("ordinary"));
        let mut rest = words[tool + 1..].iter().map(String::as_str);
        while let Some(word) = rest.next() {
            let (flag, attached) =
                word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            let short = flag
                .strip_prefix('-')
                .filter(|letters| !letters.starts_with('-'))
                .unwrap_or_default();
            let letters = short.trim_end_matches(|c: char| c.is_ascii_digit());
            if flag == "--system" || letters.contains(['r', 'S']) {
                kind = kind.and(Some("system"));
            }
            if flag == "--uid" || letters.ends_with('u') {
                uid = attached
                    .or(short.get(letters.len()..).filter(|digits| !digits.is_empty()))
                    .or_else(|| rest.next());
            } else if letters.ends_with(['g', 'G', 's', 'd', 'h', 'c', 'p'])
                || attached.is_none()
                    && among("--gid --ingroup --groups --shell --home --home-dir --comment", flag)
            {
                rest.next();
            } else if !flag.starts_with('-') {
                name = Some(word);
            }
        }
        if let Some((name, value)) = name.zip(uid.or(kind)) {
            accounts.set(name, value);
        }
    }
}

fn account(user: User, accounts: &Variables) -> User {
    let User::Named(name) = &user else { return user };
    match accounts.get(name) {
        Some(kind @ ("system" | "ordinary")) => {
            User::Created { name: name.clone(), system: kind == "system" }
        }
        uid => uid.and_then(|uid| uid.parse().ok()).map_or(user, User::of_id),
    }
}
