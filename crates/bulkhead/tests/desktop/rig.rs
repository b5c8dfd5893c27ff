//! A desktop sandbox, through the library.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulkhead_policy::{Caller, Flags, resolve};
use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::{Home, Launcher, Options};
use bulkhead_tools::toolbox::{self, Answer, Cancel, Content, Toolbox};
use serde_json::{Value, json};

use crate::support::{Host, eventually, tier};

pub const TOOLS: &str = "--tool computer --tool bash";

pub struct Desk {
    pub tools: Toolbox,
    pub kept: Kept,
    pub host: Host,
}

impl Desk {
    /// Each flag has a value.
    pub fn new(flags: &str) -> Self {
        let (host, mut given, mut options) = (Host::new(), Flags::default(), Options::default());
        let all = format!("--name desk --cpus none {} {flags}", tier::flags(&tier::CHOSEN));
        for [flag, value] in all.split_whitespace().collect::<Vec<_>>().as_chunks().0 {
            given.push(&flag[2..], value).unwrap();
        }
        let mut plan = resolve(None, &given, &Caller::new(&host.project, &|_| None)).unwrap().plan;
        options.launcher = Launcher::Binary(host.binary.clone());
        options.home = Some(Home::at(host.path("../state")));
        toolbox::prepare(&mut plan, &options.launcher).unwrap();
        let (kept, _) = Kept::create(&plan, None, &options).unwrap();
        Self { tools: Toolbox::new(kept.clone()).unwrap(), kept, host }
    }

    pub fn call(&self, tool: &str, input: Value) -> Answer {
        self.tools.call(tool, input, &Cancel::new()).unwrap()
    }

    #[track_caller]
    pub fn act(&self, input: Value) -> Answer {
        let answer = self.call("computer", input);
        assert!(!answer.is_error, "{}", answer.text());
        answer
    }

    /// A command's output, whether or not it succeeds.
    pub fn bash(&self, command: &str) -> String {
        self.call("bash", json!({"command": command})).text().trim_end().into()
    }

    /// Starts a program, and waits for its window to be shown.
    pub fn open(&self, title: &str, program: &str) {
        self.bash(&format!("{program} &"));
        eventually("the window is there", || {
            self.bash(&format!("xwininfo -name '{title}'")).contains("IsViewable")
        });
    }

    #[track_caller]
    pub fn picture(&self, input: Value) -> Picture {
        let [Content::Image { data, .. }] = &self.act(input).content[..] else {
            panic!("no image")
        };
        Picture::of(&BASE64_STANDARD.decode(data).unwrap())
    }

    pub fn screenshot(&self) -> Picture {
        self.picture(json!({"action": "screenshot"}))
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        _ = self.kept.remove(true);
    }
}

pub struct Picture {
    pub size: [u32; 2],
    pixels: Vec<u8>,
}

impl Picture {
    pub fn of(png: &[u8]) -> Self {
        let mut reader = png::Decoder::new(std::io::Cursor::new(png)).read_info().unwrap();
        let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
        let frame = reader.next_frame(&mut pixels).unwrap();
        Self { size: [frame.width, frame.height], pixels }
    }

    pub fn at(&self, x: u32, y: u32) -> [u8; 3] {
        self.pixels.as_chunks().0[(y * self.size[0] + x) as usize]
    }
}
