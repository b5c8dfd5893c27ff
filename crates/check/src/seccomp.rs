//! Works out what a seccomp profile in the OCI or Docker form lets through.

use crate::error::Result;
use crate::source::Source;
use crate::tree::{Node, json};
use crate::workload::Capabilities;

/// The calls that must be refused whatever their arguments.
pub(crate) const CALLS: [&str; 7] =
    ["ptrace", "keyctl", "add_key", "unshare", "mount", "pivot_root", "chroot"];
pub(crate) const USER_NAMESPACES: &str = "new user namespaces";
const CLONE_NEWUSER: u64 = 0x1000_0000;

#[derive(Debug)]
pub(crate) struct Profile {
    default: Action,
    /// Only those that name a call of interest.
    rules: Vec<Rule>,
}

/// From the safest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Action {
    Refuse,
    /// A tracer or a listener decides.
    Ask,
    Allow,
}

#[derive(Debug)]
struct Rule {
    names: Vec<String>,
    action: Action,
    conditions: Vec<Condition>,
    includes: Selector,
    excludes: Selector,
}

#[derive(Debug)]
struct Condition {
    index: u64,
    operator: String,
    value: u64,
    value_two: u64,
}

#[derive(Debug)]
struct Selector {
    capabilities: Vec<String>,
    arches: Vec<String>,
    has_kernel: bool,
}

impl Profile {
    pub fn parse(source: &Source) -> Result<Self> {
        let mut root = json::parse(source)?.documents.pop().unwrap_or_default();
        root.fold_keys(&[])?;
        root.place.file = source.name.clone();
        Self::read(&root)
    }

    /// `node` has its keys in lower case.
    pub fn read(node: &Node) -> Result<Self> {
        let default = action(node, "defaultaction")?;
        let rules = node.list("syscalls")?.iter().map(Rule::read).collect::<Result<Vec<_>>>()?;
        let rules = rules.into_iter().filter(|rule| !rule.names.is_empty()).collect();
        Ok(Self { default, rules })
    }

    /// What judging it costs, as bytes of a file.
    pub fn weight(&self) -> usize {
        self.rules.iter().map(|rule| 32 * (rule.names.len() + rule.conditions.len())).sum()
    }

    /// What is not plainly refused. With `engine`, rules apply by those capabilities, as in Docker.
    /// Without, `includes` and `excludes` mean nothing, as in runc and containerd.
    pub fn gaps(&self, engine: Option<&Capabilities>) -> Vec<(&'static str, Action)> {
        let worst = |call: &str, bits: Option<u64>| {
            let on = |arch| self.outcome(call, bits, |rule| rule.applies(engine, arch));
            on("amd64").max(on("arm64"))
        };
        // The flags of `clone3` are in memory, where no filter can look.
        let namespaces = worst("clone", Some(CLONE_NEWUSER)).max(worst("clone3", None));
        let calls = CALLS.iter().map(|call| (*call, worst(call, None)));
        let all = calls.chain([(USER_NAMESPACES, namespaces)]);
        all.filter(|(_, action)| *action != Action::Refuse).collect()
    }

    /// The worst that can happen to `call`, when its first argument has `bit`.
    fn outcome(&self, call: &str, bit: Option<u64>, applies: impl Fn(&Rule) -> bool) -> Action {
        // libseccomp drops a rule that repeats the default.
        let rules = self.rules.iter().filter(|rule| {
            rule.action != self.default
                && rule.names.iter().any(|name| name == call)
                && applies(rule)
        });
        let covered = rules.clone().any(|rule| rule.always_matches(bit));
        let possible = rules.filter(|rule| rule.may_match(bit)).map(|rule| rule.action);
        possible.chain((!covered).then_some(self.default)).max().unwrap_or(self.default)
    }
}

impl Rule {
    fn read(node: &Node) -> Result<Self> {
        let names = node.texts("names")?.into_iter().chain(node.text("name")?);
        let names = names.filter(|name| CALLS.contains(&&**name) || name.starts_with("clone"));
        Ok(Self {
            names: names.map(|name| name.to_string()).collect(),
            action: action(node, "action")?,
            conditions: node.list("args")?.iter().map(Condition::read).collect::<Result<_>>()?,
            includes: Selector::read(node, "includes")?,
            excludes: Selector::read(node, "excludes")?,
        })
    }

    fn applies(&self, engine: Option<&Capabilities>, arch: &str) -> bool {
        let Some(held) = engine else { return true };
        let has = |name: &String| held.may_hold(name);
        let (includes, excludes) = (&self.includes, &self.excludes);
        // The kernel is not known, so it is taken to be whichever allows more.
        let kernel_decides = includes.has_kernel || excludes.has_kernel;
        !(kernel_decides && self.action == Action::Refuse)
            && includes.capabilities.iter().all(has)
            && (includes.arches.is_empty() || includes.arches.iter().any(|own| own == arch))
            && !excludes.capabilities.iter().any(has)
            && !excludes.arches.iter().any(|own| own == arch)
    }

    /// runc makes a rule of each condition when two of them are on one argument.
    fn is_any_of(&self) -> bool {
        let mut indexes: Vec<_> = self.conditions.iter().map(|own| own.index).collect();
        indexes.sort_unstable();
        indexes.windows(2).any(|pair| pair[0] == pair[1])
    }

    fn always_matches(&self, bit: Option<u64>) -> bool {
        let holds = |own: &Condition| bit.is_some_and(|bit| own.holds_with(bit));
        self.conditions.iter().all(holds) || self.is_any_of() && self.conditions.iter().any(holds)
    }

    fn may_match(&self, bit: Option<u64>) -> bool {
        let open = |own: &Condition| !bit.is_some_and(|bit| own.fails_with(bit));
        self.conditions.iter().all(open) || self.is_any_of() && self.conditions.iter().any(open)
    }
}

impl Condition {
    fn read(node: &Node) -> Result<Self> {
        let number = |key| {
            let parse = |text: &str| text.parse().map_err(|_| "expected a whole number".to_owned());
            node.fact::<u64>(key, parse).map(|fact| fact.value().copied().unwrap_or(0))
        };
        Ok(Self {
            index: number("index")?,
            operator: node.str("op").unwrap_or_default().to_owned(),
            value: number("value")?,
            value_two: number("valuetwo")?,
        })
    }

    /// Whether it is true of every first argument that has `bit`.
    fn holds_with(&self, bit: u64) -> bool {
        self.index == 0
            && match self.operator.as_str() {
                "SCMP_CMP_MASKED_EQ" => self.value == bit && self.value_two & bit != 0,
                "SCMP_CMP_NE" => self.value & bit == 0,
                "SCMP_CMP_GE" => self.value <= bit,
                "SCMP_CMP_GT" => self.value < bit,
                _ => false,
            }
    }

    /// Whether it is false of every first argument that has `bit`.
    fn fails_with(&self, bit: u64) -> bool {
        self.index == 0
            && match self.operator.as_str() {
                "SCMP_CMP_MASKED_EQ" => self.value & bit != 0 && self.value_two & bit == 0,
                "SCMP_CMP_EQ" => self.value & bit == 0,
                "SCMP_CMP_LT" => self.value <= bit,
                "SCMP_CMP_LE" => self.value < bit,
                _ => false,
            }
    }
}

impl Selector {
    fn read(rule: &Node, key: &str) -> Result<Self> {
        let capabilities = rule.texts(&format!("{key}.caps"))?;
        Ok(Self {
            capabilities: capabilities.iter().map(|c| Capabilities::name(c).to_string()).collect(),
            arches: rule.texts(&format!("{key}.arches"))?.iter().map(|a| a.to_string()).collect(),
            has_kernel: rule.get(&format!("{key}.minkernel")).is_some(),
        })
    }
}

fn action(node: &Node, key: &str) -> Result<Action> {
    match node.str(key).and_then(|name| name.strip_prefix("SCMP_ACT_")) {
        Some("ALLOW" | "LOG") => Ok(Action::Allow),
        Some("TRACE" | "NOTIFY") => Ok(Action::Ask),
        Some("ERRNO" | "TRAP" | "KILL" | "KILL_THREAD" | "KILL_PROCESS") => Ok(Action::Refuse),
        _ => Err(node.place.error("a seccomp action such as `SCMP_ACT_ERRNO` is missing here")),
    }
}
