//! `bulkhead browser`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_browser::{Door, Files, Identity, Link, Page, Url};
use bulkhead_plan::report::{Exit, Report};
use bulkhead_plan::text::write_safely;
use bulkhead_plan::{Plan, Tier, Tool};
use bulkhead_runtime::{Launcher, Options};
use clap::{Args, Subcommand};

use super::{Action, image, learn, run};
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load;
use crate::out_file::OutFile;
use crate::output::{print, print_json, say};
use crate::summary::summarise;

/// The status for a page that could not be loaded, or was blocked.
const NOT_LOADED: u8 = 1;

/// Run a browser behind the gateway, with a fresh profile
#[derive(Args)]
pub struct Browser {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Start one, and print the address for Playwright or Puppeteer; `bulkhead rm NAME` ends it
    Start {
        #[command(flatten)]
        flags: PlanFlags,
        /// Copy each whole download to this folder
        #[arg(long, value_name = "DIR")]
        downloads: Option<PathBuf>,
    },
    /// Print the text of one page
    Text(Visit),
    /// Save a picture of one page
    Screenshot {
        #[command(flatten)]
        visit: Visit,
        /// The PNG file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Take the whole page, and not only the window
        #[arg(long)]
        full_page: bool,
    },
    /// Browse with all public hosts open and no secrets, and write the policy that it needed
    Learn {
        #[command(flatten)]
        flags: PlanFlags,
        /// Where to write it (default: bulkhead.toml, or if there is a policy bulkhead.learned.toml)
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        /// How long to stay on each page once it has loaded
        #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time)]
        wait: Duration,
        /// The pages. Without any, it prints an address as `start` does, and learns until Ctrl-C
        #[arg(value_name = "URL", value_parser = bulkhead_browser::address)]
        urls: Vec<Url>,
    },
    /// Print an agent's identity, as JSON
    Identity {
        /// The agent
        #[arg(value_parser = name)]
        name: String,
        /// Print it as Camoufox's configuration
        #[arg(long)]
        camoufox: bool,
        /// It always is
        #[arg(long, hide = true)]
        json: bool,
    },
}

#[derive(Args)]
struct Visit {
    #[command(flatten)]
    flags: PlanFlags,
    /// How long to let the page's scripts go on once it has loaded
    #[arg(long, value_name = "TIME", value_parser = time)]
    wait: Option<Duration>,
    /// Write what happened to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The page
    #[arg(value_parser = bulkhead_browser::address)]
    url: Url,
}

impl Action for Browser {
    fn run(self) -> Result<ExitCode, Error> {
        match self.verb {
            Verb::Start { flags, downloads } => {
                let mut plan = load::plan(&with_defaults(&flags)?)?;
                let _image = furnish(&mut plan)?;
                let (url, notes) =
                    bulkhead_browser::start(&plan, downloads.as_deref(), &Options::default())?;
                notes.iter().for_each(say);
                print(url).map(|()| ExitCode::SUCCESS)
            }
            Verb::Text(visit) => visit.take(Page::text, |text| {
                let mut safe = String::new();
                write_safely(text.trim_end().as_bytes(), &mut safe);
                print(safe)
            }),
            Verb::Screenshot { visit, out, full_page } => {
                let file = OutFile::prepare("write the screenshot", &out)?;
                visit.take(
                    |page| page.screenshot(full_page.then_some(Page::TALLEST)),
                    |png| file.write(png),
                )
            }
            Verb::Learn { flags, out, wait, urls } => {
                learn::learn(&with_defaults(&flags)?, out, |plan| {
                    let files = Files::of(plan);
                    let task = |link| browse(link, files, &urls, wait);
                    supervise(plan, task).map(|(_, report, log)| (report, log))
                })
            }
            Verb::Identity { name, camoufox, .. } => {
                let identity = Identity::of(&name, None)?;
                let value =
                    if camoufox { identity.for_camoufox() } else { serde_json::json!(identity) };
                print_json(&value).map(|()| ExitCode::SUCCESS)
            }
        }
    }
}

impl Visit {
    /// Loads the page, and hands what `read` takes from it to `deliver`.
    fn take<T: Send>(
        self,
        read: impl FnOnce(&mut Page) -> Result<T, bulkhead_browser::Error> + Send,
        deliver: impl FnOnce(T) -> Result<(), Error>,
    ) -> Result<ExitCode, Error> {
        let file = self.report.as_deref().map(|path| OutFile::prepare("write the report", path));
        let file = file.transpose()?;
        let task = |link| {
            let mut page = Page::new(link)?;
            if !page.navigate(&self.url, self.wait.unwrap_or_default())? {
                let advice =
                    "is a download, not a page; `browser start --downloads DIR` keeps those";
                return Err(bulkhead_browser::Error::Page(format!("{} {advice}", self.url)));
            }
            page.take_notes().iter().for_each(say);
            Ok((read(&mut page)?, page.forbidding_host()?))
        };
        let visited = with_defaults(&self.flags).and_then(|flags| {
            let (taken, mut report, _) = supervise(&mut load::plan(&flags)?, task)?;
            let Some((taken, forbidding)) = taken else { return Ok(report) };
            let denied = |host: String| {
                let mut rests = report.denied.iter().filter_map(|it| it.target.strip_prefix(&host));
                rests.any(|rest| rest.is_empty() || rest.starts_with(':'))
            };
            if forbidding.is_some_and(denied) {
                report.exit = Exit::exited(NOT_LOADED);
            }
            deliver(taken).map(|()| report)
        });
        run::finish(
            file,
            &visited.unwrap_or_else(|error| run::failure(None, Tier::default(), &error)),
        )
    }
}

fn browse(
    link: Link,
    files: Files,
    urls: &[Url],
    wait: Duration,
) -> Result<(), bulkhead_browser::Error> {
    if urls.is_empty() {
        let door = Door::open(link, files)?;
        _ = print(door.url());
        return door.serve();
    }
    let mut page = Page::new(link)?;
    urls.iter().try_for_each(|url| page.navigate(url, wait).map(drop))
}

/// Runs `task` on a browser of its own, and tells the user what went wrong. Also returns the
/// report, and the path of the audit log.
fn supervise<T: Send>(
    plan: &mut Plan,
    task: impl FnOnce(Link) -> Result<T, bulkhead_browser::Error> + Send,
) -> Result<(Option<T>, Report, Option<PathBuf>), Error> {
    let _image = furnish(plan)?;
    run::raise_descriptor_limit();
    let (outcome, mut report, log) = bulkhead_browser::with_browser(plan, task)?;
    if let Err(error) = &outcome {
        report.notes.insert(0, error.to_string());
        if report.exit.code == 0 {
            let is_page = matches!(error, bulkhead_browser::Error::Page(_));
            report.exit = if is_page { Exit::exited(NOT_LOADED) } else { Exit::SETUP_FAILED };
        }
    }
    report.notes.iter().cloned().chain(summarise(&report)).for_each(say);
    Ok((outcome.ok(), report, log))
}

/// The `browser` profile and no workspace, unless a flag or the policy says otherwise.
fn with_defaults(flags: &PlanFlags) -> Result<PlanFlags, Error> {
    let flags = flags.without_default_workspace();
    let has_profile = load::trusted(&flags)?.given.contains("profile");
    Ok(if has_profile { flags } else { flags.and("profile", "browser") })
}

/// Makes it a plan for a browser alone. The result keeps its image from being collected.
fn furnish(plan: &mut Plan) -> Result<impl Sized + use<>, Error> {
    (plan.offered, plan.tools) = (Some([Tool::Browser].into()), Default::default());
    bulkhead_browser::prepare(plan, &Launcher::default())?;
    image::settle(plan)
}

fn time(text: &str) -> Result<Duration, String> {
    match text.trim() {
        "0" | "0s" => Ok(Duration::ZERO),
        text => bulkhead_policy::duration(text).map(Option::unwrap_or_default),
    }
}

fn name(text: &str) -> Result<String, String> {
    bulkhead_plan::check_name(text).map(|()| text.into()).map_err(|rule| format!("it {rule}"))
}
