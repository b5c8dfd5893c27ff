//! Maps between the screen and the smaller picture of it that a model is shown.

use bulkhead_plan::Screen;
use serde::{Deserialize, Serialize};

/// Across and down: a place, or a size.
pub type Point = [u16; 2];

/// The longer and the shorter side of a screenshot. A model's API would shrink a larger one, and
/// the model's coordinates would then be off.
const SHOWN: Point = [1366, 800];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub corner: Point,
    pub size: Point,
}

#[derive(Clone, Copy, Debug)]
pub struct View {
    pub screen: Point,
    pub shown: Point,
}

impl View {
    pub fn of(screen: Option<Screen>) -> Self {
        let Screen { width, height, .. } = screen.unwrap_or_default();
        let [long, short] = if width >= height { SHOWN } else { [SHOWN[1], SHOWN[0]] };
        let screen = [width, height];
        Self { screen, shown: fit(screen, [long.min(width), short.min(height)]) }
    }

    pub fn whole(&self) -> Region {
        Region { corner: [0, 0], size: self.screen }
    }

    /// The screen's pixel under the middle of a shown one, if that is in the picture.
    pub fn to_screen(self, shown: [f64; 2]) -> Option<Point> {
        let inside = |axis: usize| (0.0..f64::from(self.shown[axis])).contains(&shown[axis]);
        (inside(0) && inside(1)).then(|| middle(shown.map(|it| it as u16), self.shown, self.screen))
    }

    /// A driver may name any place.
    pub fn to_shown(self, place: Point) -> Point {
        middle([0, 1].map(|axis| place[axis].min(self.screen[axis] - 1)), self.screen, self.shown)
    }

    /// The part of the screen between two shown corners, and the size at which it fills a picture.
    pub fn zoom(&self, [left, top, right, bottom]: [f64; 4]) -> Option<(Region, Point)> {
        let span = |axis: usize, from: f64, to: f64| {
            let (shown, screen) = (f64::from(self.shown[axis]), f64::from(self.screen[axis]));
            let (first, end) = ((from * screen / shown).floor(), (to * screen / shown).ceil());
            (0.0 <= from && from < to && to <= shown)
                .then_some((first as u16, (end - first) as u16))
        };
        let ((x, width), (y, height)) = (span(0, left, right)?, span(1, top, bottom)?);
        Some((Region { corner: [x, y], size: [width, height] }, fit([width, height], self.shown)))
    }
}

fn middle(place: Point, from: Point, to: Point) -> Point {
    let scaled = |axis: usize| (f64::from(place[axis]) + 0.5) * f64::from(to[axis]);
    [0, 1].map(|axis| (scaled(axis) / f64::from(from[axis])) as u16)
}

/// The largest size of the same shape within `room`.
fn fit(size: Point, room: Point) -> Point {
    let [across, down] = [0, 1].map(|axis| f64::from(room[axis]) / f64::from(size[axis]));
    size.map(|side| (f64::from(side) * across.min(down)).round().max(1.0) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(screen: &str) -> View {
        View::of(Some(screen.parse().unwrap()))
    }

    #[test]
    fn a_large_screen_is_shown_smaller_and_every_shown_pixel_maps_back_to_itself() {
        for (screen, shown) in [
            ("1280x800", [1280, 800]),
            ("640x480", [640, 480]),
            ("1920x1080", [1366, 768]),
            ("2560x1600", [1280, 800]),
            ("1080x1920", [768, 1366]),
            ("4096x4096", [800, 800]),
            ("4096x240", [1366, 80]),
        ] {
            let view = view(screen);
            assert_eq!(view.shown, shown, "{screen}");
            for step in 0..SHOWN[0] {
                let place = [step % shown[0], step % shown[1]];
                assert_eq!(view.to_shown(view.to_screen(place.map(f64::from)).unwrap()), place);
            }
            assert_eq!(view.to_screen([f64::from(shown[0]), 0.0]), None);
            assert_eq!(view.to_screen([0.0, -1.0]), None);
            assert!(view.to_shown([u16::MAX; 2])[0] < shown[0]);
        }
    }

    #[test]
    fn a_zoom_takes_the_screens_own_pixels_and_fills_the_picture() {
        let view = view("2560x1600");
        let region = Region { corner: [200, 100], size: [400, 100] };
        assert_eq!(view.zoom([100.0, 50.0, 300.0, 100.0]), Some((region, [1280, 320])));
        assert_eq!(view.zoom([0.0, 0.0, 1280.0, 800.0]), Some((view.whole(), view.shown)));
        for bad in [[5.0, 5.0, 5.0, 9.0], [0.0, 0.0, 1281.0, 9.0], [-1.0, 0.0, 9.0, 9.0]] {
            assert_eq!(view.zoom(bad), None);
        }
    }
}
