//! The `browser_*` tools.

use std::thread;

use bulkhead_plan::Plan;
use bulkhead_policy::{Caller, Flags};
use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::{Home, Launcher, Options};
use bulkhead_tools::Error;
use bulkhead_tools::toolbox::{self, Cancel, Content, Toolbox};
use serde_json::{Value, json};

use crate::support::lab::Lab;
use crate::support::{Host, eventually};
use crate::web::{Web, events};

fn plan(host: &Host, words: &str) -> Plan {
    let (mut flags, words): (_, Vec<_>) = (Flags::default(), words.split_whitespace().collect());
    words.chunks(2).for_each(|pair| flags.push(&pair[0][2..], pair[1]).unwrap());
    let mut plan = bulkhead_policy::resolve(None, &flags, &Caller::new(&host.project, &|_| None))
        .unwrap()
        .plan;
    plan.toolchains = false;
    toolbox::prepare(&mut plan, &Launcher::Binary(host.binary.clone())).unwrap();
    plan
}

struct Agent(Toolbox);

impl Agent {
    fn new(host: &Host, flags: &str) -> Self {
        let mut options = Options::default();
        options.launcher = Launcher::Binary(host.binary.clone());
        options.home = Some(Home::at(host.path("../state")));
        Self(Toolbox::new(Kept::create(&plan(host, flags), None, &options).unwrap().0).unwrap())
    }

    #[track_caller]
    fn call(&self, tool: &str, input: Value, fails: bool) -> String {
        let answer = self.0.call(&format!("browser_{tool}"), input, &Cancel::new()).unwrap();
        assert_eq!(answer.is_error, fails, "{}", answer.text());
        answer.text()
    }

    /// Acts on the element whose line in the snapshot holds `label`.
    #[track_caller]
    fn on(&self, tool: &str, label: &str, mut input: Value, fails: bool) -> String {
        let snapshot = self.call("snapshot", json!({}), false);
        let line = snapshot.lines().find(|line| line.contains(label) && line.contains("[ref="));
        let reference = line.and_then(|line| line.rsplit_once("[ref=")).expect(&snapshot).1;
        input["ref"] = reference.trim_end_matches(']').into();
        self.call(tool, input, fails)
    }

    #[track_caller]
    fn click(&self, label: &str) -> String {
        self.on("click", label, json!({}), false)
    }

    /// Waits until the page shows `text`.
    #[track_caller]
    fn sees(&self, text: &str) -> String {
        let mut snapshot = String::new();
        eventually(text, || {
            snapshot = self.call("snapshot", json!({}), false);
            snapshot.contains(text)
        });
        snapshot
    }
}

#[track_caller]
fn has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text}");
}

fn an_agent_browses(engine: &str) {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    let frame = web.pin("frame") + " --allow frame.b.test";
    let agent = Agent::new(
        &host,
        &format!("--name agent --profile browser --engine {engine} {} {frame}", web.flags()),
    );
    let app = agent.call("navigate", json!({"url": "a.test/app"}), false);
    for part in [
        "URL: https://a.test/app\nTitle: App\n- heading \"Things\" [level=2]\n",
        "button \"Shadow\" [ref=",
        "  - button \"far\" [ref=",
    ] {
        has(&app, part);
    }
    assert!(!app.contains("unseen"), "{app}");
    has(&agent.click("\"Ask\""), "[a dialog said: Sure?]");
    agent.sees("dismissed");
    agent.on("click", "\"dismissed\"", json!({"accept_dialog": true}), false);
    agent.sees("accepted");
    has(&agent.on("click", "\"Under\"", json!({}), true), "covered by <span> \"veil\"");
    has(&agent.on("type", "\"Shadow\"", json!({"text": "x"}), true), "takes no text");
    agent.click("\"far\"");
    agent.sees("pressed afar");
    has(&agent.on("type", "\"Near\"", json!({"text": "close by"}), false), "value=\"close by\"");

    agent.click("link \"Form\"");
    agent.sees("Title: Form");
    has(&agent.call("click", json!({"ref": "e1"}), true), "not in the last snapshot");
    has(&agent.on("type", "\"Secret\"", json!({"text": "pass"}), false), "value=\"••••\"");
    agent.on("type", "\"Day\"", json!({"text": "2031-02-03"}), false);
    has(&agent.click("checkbox \"Agree\""), "[checked]");
    agent.click("option \"Large\"");
    agent.click("link \"small\"");
    eventually("it is downloaded", || {
        lab.sh("agent", "wc -c </downloads/small.txt").stdout == "1000\n"
    });
    assert!(!agent.on("type", "\"Name\"", json!({"text": ""}), false).contains("old"));
    agent.on("type", "\"Name\"", json!({"text": "Ada Ł 🦀!", "submit": true}), false);
    let sent = agent.sees("/echo");
    ["Ada Ł 🦀!", " pass ", "2031-02-03", "agree", "Large"]
        .iter()
        .for_each(|part| has(&sent, part));
    assert!(events(&lab, "agent", "request", true).iter().any(|it| it["path"] == "/echo"));

    let picture = agent.0.call("browser_screenshot", json!({}), &Cancel::new()).unwrap();
    assert!(
        matches!(&picture.content[..], [Content::Image { media_type, .. }] if media_type == "image/png")
    );
    has(
        &agent.call("navigate", json!({"url": "other.b.test"}), false),
        "Bulkhead blocked other.b.test",
    );
    has(&agent.call("navigate", json!({"url": "file:///etc/passwd"}), true), "not a web address");
    has(&agent.call("navigate", json!({}), true), "missing field `url`");

    let (cancel, never) = (Cancel::new(), json!({"url": "a.test/hold?id=never"}));
    thread::scope(|scope| {
        let call = scope.spawn(|| agent.0.call("browser_navigate", never, &cancel));
        eventually("it waits", || web.reached("first").contains("/hold"));
        cancel.cancel();
        assert!(matches!(call.join().unwrap(), Err(Error::Cancelled)));
    });
    has(&agent.call("snapshot", json!({}), false), "URL: about:blank");
    drop(agent);
    eventually("the profile is gone", || lab.sh("agent", "ls /run/browser").stdout.is_empty());
}

#[test]
fn an_agent_browses_with_chromium() {
    an_agent_browses("chromium");
}

#[test]
fn an_agent_browses_with_firefox() {
    an_agent_browses("firefox");
}

#[test]
fn only_a_sandbox_that_is_granted_a_browser_has_the_tools_and_inspection() {
    let host = Host::new();
    let _lab = Lab(&host);
    for (flags, count) in [
        ("", 0),
        ("--profile browser --tool bash", 0),
        ("--profile browser", 5),
        ("--tool browser", 5),
    ] {
        let plan = plan(&host, flags);
        let tools = toolbox::list(&plan).into_iter().filter(|it| it.name.starts_with("browser_"));
        assert_eq!((tools.count(), plan.network.inspect_all), (count, count > 0), "{flags}");
    }
    let denied = Agent::new(&host, "--name denied --profile browser --tool bash");
    assert!(matches!(
        denied.0.call("browser_snapshot", json!({}), &Cancel::new()),
        Err(Error::NotGranted(..))
    ));
    has(&Agent::new(&host, "--name plain").call("snapshot", json!({}), true), "--profile browser");
}
