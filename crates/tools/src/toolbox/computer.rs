//! The `computer` tool, with the actions of Anthropic's tool of that name in all its versions.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use bulkhead_plan::sync::lock;
use bulkhead_plan::{Plan, Tool};
use serde::Deserialize;
use serde_json::{Value, json};

use super::cancel::GLANCE;
use super::{Answer, Cancel, Content, Definition, Toolbox, parse};
use crate::desktop::geometry::{Point, Region, View};
use crate::desktop::protocol::{Request, Step};
use crate::desktop::{self, Watch, keys};
use crate::error::{Error, Result, refused, shown};

const MAX_SECONDS: f64 = 300.0;
/// Presses of a key, and clicks of the wheel.
const MAX_REPEAT: u32 = 100;
const MAX_TYPED_CHARACTERS: usize = 20_000;
const MAX_KEY_BYTES: usize = 256;
/// Characters in one request. A call can be cancelled between two.
const PIECE: usize = 32;
/// The moves that a drag is made of. Toolkits ignore one that is a single jump.
const DRAG_MOVES: i32 = 8;
const LEFT: u8 = 1;

const ACTIONS: &str = "screenshot zoom cursor_position mouse_move left_click right_click \
    middle_click double_click triple_click left_click_drag left_mouse_down left_mouse_up scroll \
    type key hold_key wait";

pub const TOOLS: &[Definition] =
    &[Definition { names: &["computer"], grant: Tool::Computer, describe, call }];

fn describe(plan: &Plan) -> (String, Value) {
    let [width, height] = View::of(plan.screen).shown;
    let description = format!(
        "Uses the mouse and keyboard of the sandbox's own desktop, and takes screenshots of it. \
         The screen is {width}x{height} pixels, counted from the top left. The taskbar starts a \
         terminal and any browser, and programs from `bash` open their windows here. Only \
         `screenshot` and `zoom` return a picture, so take one to see what an action did."
    );
    let numbers = |count: usize, description: &str| json!({"type": "array", "items": {"type": "integer"}, "minItems": count, "maxItems": count, "description": description});
    let schema = json!({"type": "object", "required": ["action"], "properties": {
        "action": {"type": "string", "enum": ACTIONS.split(' ').collect::<Vec<_>>()},
        "coordinate": numbers(2, "[x, y] to move to, click or scroll at, or drag to. Clicks and scrolls default to where the pointer is."),
        "start_coordinate": numbers(2, "[x, y] where a drag begins."),
        "text": {"type": "string", "description": "For `type`, the text. For `key` and `hold_key`, keys such as \"Return\" or \"ctrl+s\". For a click, drag or scroll, keys to hold, such as \"shift\"."},
        "repeat": {"type": "integer", "description": "For `key`: how often to press it, up to 100."},
        "scroll_direction": {"type": "string", "enum": ["up", "down", "left", "right"]},
        "scroll_amount": {"type": "integer", "description": "Clicks of the wheel, up to 100."},
        "duration": {"type": "number", "description": "Seconds for `wait` and `hold_key`, up to 300."},
        "region": numbers(4, "For `zoom`: [left, top, right, bottom] of the part to enlarge. Other coordinates stay those of the whole screen."),
    }, "x-display": {"width": width, "height": height, "number": desktop::NUMBER}});
    (description, schema)
}

#[derive(Deserialize)]
struct Input {
    action: String,
    coordinate: Option<[f64; 2]>,
    start_coordinate: Option<[f64; 2]>,
    text: Option<String>,
    /// The reference implementation takes a click's keys from here.
    key: Option<String>,
    repeat: Option<u32>,
    scroll_direction: Option<String>,
    scroll_amount: Option<u32>,
    duration: Option<f64>,
    region: Option<[f64; 4]>,
}

/// A call that has been checked, in the screen's own pixels.
#[derive(Debug, PartialEq)]
enum Action {
    Capture {
        region: Region,
        size: Point,
        pointer: bool,
    },
    Locate,
    /// Requests, each of which ends in a state that can be left as it is.
    Input(Vec<Vec<Step>>),
    /// The oldest version drags from where the pointer is.
    Drag {
        from: Option<Point>,
        to: Point,
        held: Vec<u32>,
    },
    Hold(Vec<u32>, Duration),
}

fn call(toolbox: &Toolbox, input: Value, cancel: &Cancel) -> Result<Answer> {
    let view = View::of(toolbox.plan.screen);
    let action = parse::<Input>(input)?.action(view)?;
    // Two calls at once would mix their keys.
    let turn = toolbox.state::<Turn>();
    let _turn = cancel.lock(&turn.0)?;
    let mut driver = desktop::open(&toolbox.kept, &toolbox.plan, cancel)?;
    let mut send = |steps| driver.ask(&Request::Input(steps), cancel);
    match action {
        Action::Capture { region, size, pointer } => {
            send(vec![Step::Settle])?;
            let png = driver.capture(region, size, pointer, cancel)?;
            let image = Content::image(&png).unwrap_or_else(|| Err("there is no picture".into()));
            return Ok(Answer::new(vec![image.map_err(Error::Refused)?]));
        }
        Action::Locate => {
            let [x, y] = view.to_shown(send(Vec::new())?);
            return Ok(Answer::of(format!("X={x},Y={y}")));
        }
        Action::Input(requests) => requests.into_iter().try_for_each(|it| send(it).map(drop))?,
        Action::Drag { from, to, held } => {
            let from = from.map_or_else(|| send(Vec::new()), Ok)?;
            send(holding(&held, drag(from, to)))?;
        }
        // If the call is cancelled, the driver lets go of the keys as it ends.
        Action::Hold(keys, duration) => {
            send(keys.iter().copied().map(Step::KeyDown).collect())?;
            let start = Instant::now();
            while let Some(left) = duration.checked_sub(start.elapsed()) {
                cancel.check()?;
                sleep(left.min(GLANCE));
            }
            send(keys.into_iter().rev().map(Step::KeyUp).collect())?;
        }
    }
    // The next action may be meant for a window that this one opens, or gives the keys to.
    send(vec![Step::Settle]).map(|_| Answer::of("OK"))
}

#[derive(Default)]
struct Turn(Mutex<()>);

impl Input {
    fn action(&self, view: View) -> Result<Action> {
        let [width, height] = view.shown;
        let place = |given: Option<[f64; 2]>| {
            let outside = |[x, y]: [f64; 2]| {
                Error::Refused(format!("[{x}, {y}] is outside the {width}x{height} screen"))
            };
            given.map(|it| view.to_screen(it).ok_or_else(|| outside(it))).transpose()
        };
        let at = place(self.coordinate)?;
        let there = |steps: Vec<Step>| at.map(Step::Move).into_iter().chain(steps).collect();
        let clicks = |mut steps: Vec<Step>| {
            // The window manager has a click before the window does, so the keys must stay down.
            let held = self.held()?;
            steps.extend((!held.is_empty()).then_some(Step::Settle));
            Ok(Action::Input(vec![there(holding(&held, steps))]))
        };
        // A program that asks for the release only once it has the press would miss an instant one.
        let click = |button| clicks(vec![Step::Press(button), Step::Dwell, Step::Release(button)]);
        let quickly = |button, count: u32| {
            clicks((0..count).flat_map(|_| [Step::Press(button), Step::Release(button)]).collect())
        };
        match &*self.action {
            "screenshot" => {
                Ok(Action::Capture { region: view.whole(), size: view.shown, pointer: true })
            }
            "zoom" => match view.zoom(self.need("region", self.region)?) {
                Some((region, size)) => Ok(Action::Capture { region, size, pointer: false }),
                None => refused(format!(
                    "`region` is [left, top, right, bottom], within the {width}x{height} screen"
                )),
            },
            "cursor_position" => Ok(Action::Locate),
            "mouse_move" => Ok(Action::Input(vec![vec![Step::Move(self.need("coordinate", at)?)]])),
            "left_click" => click(LEFT),
            "middle_click" => click(2),
            "right_click" => click(3),
            "double_click" => quickly(LEFT, 2),
            "triple_click" => quickly(LEFT, 3),
            "left_mouse_down" => Ok(Action::Input(vec![there(vec![Step::Press(LEFT)])])),
            "left_mouse_up" => Ok(Action::Input(vec![there(vec![Step::Release(LEFT)])])),
            "left_click_drag" => {
                let (from, to) = (place(self.start_coordinate)?, self.need("coordinate", at)?);
                Ok(Action::Drag { from, to, held: self.held()? })
            }
            "scroll" => {
                let direction = self.need("scroll_direction", self.scroll_direction.as_deref())?;
                let mut buttons = ["up", "down", "left", "right"].into_iter().zip(4..);
                let Some((_, button)) = buttons.find(|(name, _)| *name == direction) else {
                    return refused("`scroll_direction` is up, down, left or right");
                };
                quickly(
                    button,
                    count("scroll_amount", 0, self.need("scroll_amount", self.scroll_amount)?)?,
                )
            }
            "type" => typing(self.need("text", self.text.as_deref())?).map(Action::Input),
            "key" => {
                let sequence = sequence(self.need("text", self.text.as_deref())?)?;
                let once =
                    Vec::from_iter(sequence.iter().flat_map(|keys| holding(keys, Vec::new())));
                let repeat = count("repeat", 1, self.repeat.unwrap_or(1))?;
                Ok(Action::Input(vec![once; repeat as usize]))
            }
            "hold_key" => {
                let keys = sequence(self.need("text", self.text.as_deref())?)?;
                Ok(Action::Hold(keys.concat(), self.duration()?))
            }
            "wait" => Ok(Action::Hold(Vec::new(), self.duration()?)),
            _ => refused(format!("`action` is one of {}", ACTIONS.replace(' ', ", "))),
        }
    }

    fn need<T>(&self, field: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| Error::Refused(format!("{} needs `{field}`", self.action)))
    }

    /// The keys to hold during an action of the mouse.
    fn held(&self) -> Result<Vec<u32>> {
        let text = [&self.text, &self.key].into_iter().flatten().find(|text| !text.is_empty());
        text.map_or(Ok(Vec::new()), |text| Ok(sequence(text)?.concat()))
    }

    fn duration(&self) -> Result<Duration> {
        match self.need("duration", self.duration)? {
            seconds @ 0.0..=MAX_SECONDS => Ok(Duration::from_secs_f64(seconds)),
            _ => refused(format!("`duration` is from 0 to {MAX_SECONDS} seconds")),
        }
    }
}

fn count(field: &str, least: u32, count: u32) -> Result<u32> {
    match (least..=MAX_REPEAT).contains(&count) {
        true => Ok(count),
        false => refused(format!("`{field}` is from {least} to {MAX_REPEAT}")),
    }
}

fn sequence(text: &str) -> Result<Vec<Vec<u32>>> {
    let parsed =
        if text.len() > MAX_KEY_BYTES { Err("that text".into()) } else { keys::sequence(text) };
    parsed.or_else(|part| {
        refused(format!(
            "`{}` is not a key; write keys as in Return, Page_Down, F5 or ctrl+shift+t, and use \
             the action `type` for text",
            shown(&part)
        ))
    })
}

fn typing(text: &str) -> Result<Vec<Vec<Step>>> {
    let characters: Vec<_> =
        text.replace("\r\n", "\n").chars().take(MAX_TYPED_CHARACTERS + 1).collect();
    if characters.len() > MAX_TYPED_CHARACTERS {
        return refused(format!(
            "`text` is over {MAX_TYPED_CHARACTERS} characters; type it in parts"
        ));
    }
    if let Some(odd) = characters.iter().find(|it| keys::of_character(**it).is_none()) {
        return refused(format!("{odd:?} cannot be typed; use the action `key` for it"));
    }
    Ok(characters.chunks(PIECE).map(|piece| vec![Step::Type(piece.iter().collect())]).collect())
}

fn holding(keys: &[u32], steps: Vec<Step>) -> Vec<Step> {
    let (down, up) = (keys.iter().copied(), keys.iter().rev().copied());
    down.map(Step::KeyDown).chain(steps).chain(up.map(Step::KeyUp)).collect()
}

fn drag(from: Point, to: Point) -> Vec<Step> {
    let between = |part: i32, axis: usize| {
        let (from, to) = (i32::from(from[axis]), i32::from(to[axis]));
        (from + (to - from) * part / DRAG_MOVES) as u16
    };
    let mut steps = vec![Step::Move(from), Step::Press(LEFT)];
    for part in 1..=DRAG_MOVES {
        // A program must have seen the drag begin before it goes on, and arrive before it ends.
        steps.extend(matches!(part, 1 | 3).then_some(Step::Settle));
        steps.push(Step::Move([between(part, 0), between(part, 1)]));
    }
    steps.extend([Step::Settle, Step::Release(LEFT), Step::Settle]);
    steps
}

impl Toolbox {
    /// The desktop as a PNG, for a person who watches. There is none unless a desktop is running:
    /// this starts nothing and wakes nothing, and looks are not recorded one by one.
    pub fn screen(&self) -> Result<Option<Arc<[u8]>>> {
        if !self.plan.offers(Tool::Computer) {
            return Err(Error::NotGranted("computer", Tool::Computer));
        }
        let watch = self.state::<Mutex<Watch>>();
        lock(&watch).look(&self.kept, &self.plan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn action(input: Value) -> Result<Action, String> {
        let view = View::of(Some("2560x1600".parse().unwrap()));
        parse::<Input>(input).and_then(|it| it.action(view)).map_err(|error| error.to_string())
    }

    #[test]
    fn a_click_is_scaled_and_holds_its_keys_in_either_field() {
        use Step::{KeyDown, KeyUp, Move, Press, Release};
        let steps = [
            Move([21, 41]),
            KeyDown(keys::SHIFT),
            Press(3),
            Step::Dwell,
            Release(3),
            Step::Settle,
            KeyUp(keys::SHIFT),
        ];
        for field in ["text", "key"] {
            let input = json!({"action": "right_click", "coordinate": [10, 20], field: "Shift"});
            assert_eq!(action(input), Ok(Action::Input(vec![steps.to_vec()])));
        }
    }

    #[test]
    fn bad_input_is_told_what_is_wanted() {
        for (input, problem) in [
            (json!({}), "missing field `action`"),
            (json!({"action": "fly"}), "hold_key, wait"),
            (json!({"action": "mouse_move"}), "mouse_move needs `coordinate`"),
            (json!({"action": "left_click", "coordinate": [1280, 0]}), "outside the 1280x800"),
            (json!({"action": "left_click", "coordinate": [1]}), "schema"),
            (json!({"action": "zoom", "region": [9, 9, 1, 1]}), "[left, top, right, bottom]"),
            (json!({"action": "key", "text": "ctrl+\x1b[2J"}), "[2J` is not a key"),
            (json!({"action": "key", "text": "a", "repeat": 101}), "from 1 to 100"),
            (json!({"action": "scroll", "scroll_direction": "in", "scroll_amount": 1}), "up, down"),
            (json!({"action": "wait", "duration": -1}), "from 0 to 300"),
            (json!({"action": "hold_key", "text": "a", "duration": 1e9}), "from 0 to 300"),
            (json!({"action": "type", "text": "a\x1b"}), "cannot be typed"),
            (json!({"action": "type", "text": "é".repeat(20_001)}), "in parts"),
        ] {
            let message = action(input).unwrap_err();
            assert!(message.contains(problem) && !message.contains('\x1b'), "{message}");
        }
    }
}
