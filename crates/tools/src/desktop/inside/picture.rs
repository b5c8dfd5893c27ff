//! A picture of the screen, as X gives it: blue, green, red and an unused byte for each pixel.

use super::Outcome;
use crate::desktop::geometry::Point;

type Pixel = [u8; 4];

/// X leaves the pointer out of a picture, and a model wants to see where it is.
const POINTER: &str = "\
.
..
.#.
.##.
.###.
.####.
.#####.
.######.
.#######.
.########.
.#####.....
.##.##.
.#. .##.
..  .##.
     .##.
     .##.
      ..";
/// A weight of one.
const UNIT: u32 = 1 << 14;

pub struct Picture {
    pixels: Vec<Pixel>,
    width: usize,
    height: usize,
}

impl Picture {
    pub fn new(bytes: Vec<u8>, size: Point) -> Outcome<Self> {
        let [width, height] = size.map(usize::from);
        if bytes.len() != 4 * width * height {
            return Err("the screen does not have 24 bits of colour".into());
        }
        Ok(Self { pixels: bytes.as_chunks().0.to_vec(), width, height })
    }

    pub fn draw_pointer(&mut self, place: Point) {
        let [left, top] = place.map(usize::from);
        for (row, marks) in self.pixels.chunks_mut(self.width).skip(top).zip(POINTER.lines()) {
            for (pixel, mark) in row.iter_mut().skip(left).zip(marks.bytes()) {
                match mark {
                    b'#' => *pixel = [0; 4],
                    b'.' => *pixel = [255; 4],
                    _ => {}
                }
            }
        }
    }

    pub fn scaled(self, size: Point) -> Self {
        let [width, height] = size.map(usize::from);
        if (width, height) == (self.width, self.height) {
            return self;
        }
        self.turned(width).turned(height)
    }

    /// Scales each row to `length`, and makes the rows the columns.
    fn turned(&self, length: usize) -> Self {
        let taps: Vec<_> = (0..length).map(|at| taps(at, self.width, length)).collect();
        let mut pixels = vec![[0; 4]; length * self.height];
        for (y, row) in self.pixels.chunks(self.width).enumerate() {
            for (x, (first, weights)) in taps.iter().enumerate() {
                let (mut blue, mut green, mut red) = (UNIT / 2, UNIT / 2, UNIT / 2);
                for (weight, pixel) in weights.iter().zip(&row[*first..]) {
                    blue += weight * u32::from(pixel[0]);
                    green += weight * u32::from(pixel[1]);
                    red += weight * u32::from(pixel[2]);
                }
                pixels[x * self.height + y] =
                    [(blue / UNIT) as u8, (green / UNIT) as u8, (red / UNIT) as u8, 0];
            }
        }
        Self { pixels, width: self.height, height: length }
    }

    pub fn into_rgb(self) -> Vec<u8> {
        let mut pixels = Vec::with_capacity(self.pixels.len());
        pixels.extend(self.pixels.iter().map(|&[blue, green, red, _]| [red, green, blue]));
        pixels.into_flattened()
    }
}

/// The first of the `from` pixels that count toward pixel `at` of `to`, and their weights. They
/// fall off in a triangle, which is as wide as the step when shrinking.
fn taps(at: usize, from: usize, to: usize) -> (usize, Vec<u32>) {
    let step = from as f64 / to as f64;
    let (middle, reach) = ((at as f64 + 0.5) * step, step.max(1.0));
    let span = (middle - reach + 0.5) as usize..from.min((middle + reach + 0.5) as usize);
    let weight = |index: usize| (reach - (index as f64 + 0.5 - middle).abs()).max(0.0);
    let total: f64 = span.clone().map(weight).sum();
    (span.start, span.map(|index| (weight(index) / total * f64::from(UNIT)) as u32).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scaling_keeps_flat_colours_and_their_places() {
        let half =
            |at: usize| if at % 40 < 20 && at < 400 { [255, 9, 0, 0] } else { [0, 9, 255, 0] };
        for size in [[40, 20], [13, 7], [100, 90]] {
            let picture = Picture::new((0..800).flat_map(half).collect(), [40, 20]).unwrap();
            let pixels = picture.scaled(size).into_rgb();
            assert_eq!(pixels.len(), 3 * usize::from(size[0] * size[1]));
            let corner = 3 * usize::from(size[0] - 1);
            assert_eq!(
                (&pixels[..3], &pixels[corner..][..3]),
                (&[0, 9, 255][..], &[255, 9, 0][..])
            );
            assert!(pixels.ends_with(&[255, 9, 0]));
        }
    }
}
