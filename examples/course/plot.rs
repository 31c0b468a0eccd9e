//! Draws the lessons' pictures as SVG. A picture is made of panels, and a panel is a chart, a table or some images.

const WIDTH: f32 = 380.0;
const HEIGHT: f32 = 320.0;
/// The edges of the area in which a chart draws its data.
const LEFT: f32 = 56.0;
const RIGHT: f32 = WIDTH - 18.0;
const TOP: f32 = 66.0;
const BOTTOM: f32 = HEIGHT - 44.0;
/// Those who confuse red and green can tell these apart.
const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#333333"];

/// A part of a picture, as SVG elements.
pub struct Panel(String);

/// Arranges the panels in rows of two.
pub fn picture(panels: impl IntoIterator<Item = Panel>) -> String {
    let placed = Vec::from_iter(panels.into_iter().enumerate().map(|(index, Panel(elements))| {
        let (x, y) = ((index % 2) as f32 * WIDTH, (index / 2) as f32 * HEIGHT);
        format!("<g transform='translate({x} {y})'>\n{elements}</g>\n")
    }));
    let (width, height) = (placed.len().min(2) as f32 * WIDTH, placed.len().div_ceil(2) as f32 * HEIGHT);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='11'>\n<rect width='100%' height='100%' fill='white'/>\n{}</svg>\n",
        placed.concat()
    )
}

fn text(x: f32, y: f32, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}'>{words}</text>\n")
}

fn heading(title: &str) -> String {
    format!("<g font-size='13' font-weight='bold'>{}</g>\n", text(WIDTH / 2.0, 20.0, "middle", title))
}

/// Pairs the values with 1, 2, 3 and so on, to make the points of a curve.
pub fn numbered(values: &[f32]) -> Vec<[f32; 2]> {
    values.iter().enumerate().map(|(index, &value)| [index as f32 + 1.0, value]).collect()
}

/// Pairs each `x` with its `y`.
pub fn paired(xs: &[f32], ys: &[f32]) -> Vec<[f32; 2]> {
    xs.iter().zip(ys).map(|(&x, &y)| [x, y]).collect()
}

struct Series {
    name: String,
    points: Vec<[f32; 2]>,
    is_joined: bool,
}

/// Up to four series of points, between two axes that fit themselves to the data.
pub struct Chart {
    title: String,
    labels: [&'static str; 2],
    is_logarithmic: bool,
    series: Vec<Series>,
}

impl Chart {
    pub fn new(title: &str, x_label: &'static str, y_label: &'static str) -> Self {
        Self { title: title.to_owned(), labels: [x_label, y_label], is_logarithmic: false, series: Vec::new() }
    }

    /// Gives each factor of ten the same height.
    pub fn logarithmic(self) -> Self {
        Self { is_logarithmic: true, ..self }
    }

    pub fn line(&mut self, name: &str, points: Vec<[f32; 2]>) {
        self.series.push(Series { name: name.to_owned(), points, is_joined: true });
    }

    pub fn dots(&mut self, name: &str, points: Vec<[f32; 2]>) {
        self.series.push(Series { name: name.to_owned(), points, is_joined: false });
    }

    pub fn draw(mut self) -> Panel {
        for series in &mut self.series {
            if self.is_logarithmic {
                series.points.iter_mut().for_each(|point| point[1] = point[1].log10());
            }
            series.points.retain(|point| point.iter().all(|value| value.is_finite()));
        }
        let values = |axis: usize| self.series.iter().flat_map(|series| &series.points).map(move |point| point[axis]);
        let (x, y) = (Scale::new(values(0), LEFT, RIGHT), Scale::new(values(1), BOTTOM, TOP));

        let mut svg = heading(&self.title) + &self.axes(&x, &y);
        for (index, (series, colour)) in self.series.iter().zip(COLOURS).enumerate() {
            let places = series.points.iter().map(|point| format!("{:.1} {:.1}", x.place(point[0]), y.place(point[1])));
            // A stroke with no length and round ends is a dot.
            let (path, width) = match series.is_joined {
                true => (format!("M{}", Vec::from_iter(places).join(" ")), 1.8),
                false => (places.map(|place| format!("M{place}h0")).collect(), 5.0),
            };
            let (left, top) = (LEFT + 156.0 * (index % 2) as f32, 36.0 + 15.0 * (index / 2) as f32);
            let legend = format!("M{left} {top}h{}", if series.is_joined { 12 } else { 0 });
            svg += &format!(
                "<path d='{legend}{path}' fill='none' stroke='{colour}' stroke-width='{width}' stroke-linecap='round' \
                 stroke-linejoin='round'/>\n"
            );
            svg += &text(left + 17.0, top + 4.0, "start", &series.name);
        }
        Panel(svg)
    }

    fn axes(&self, x: &Scale, y: &Scale) -> String {
        let (mut grid, mut svg) = (String::new(), String::new());
        for tick in x.ticks(0.0) {
            grid += &format!("M{:.0} {TOP}V{BOTTOM}", x.place(tick));
            svg += &text(x.place(tick), BOTTOM + 15.0, "middle", &tick.to_string());
        }
        for tick in y.ticks(if self.is_logarithmic { 1.0 } else { 0.0 }) {
            grid += &format!("M{LEFT} {:.0}H{RIGHT}", y.place(tick));
            let label = if self.is_logarithmic { format!("1e{tick}") } else { tick.to_string() };
            svg += &text(LEFT - 5.0, y.place(tick) + 4.0, "end", &label);
        }
        svg += &text((LEFT + RIGHT) / 2.0, BOTTOM + 32.0, "middle", self.labels[0]);
        svg += &format!(
            "<g transform='rotate(-90)'>{}</g>\n",
            text(-(TOP + BOTTOM) / 2.0, 15.0, "middle", self.labels[1])
        );
        svg + &format!(
            "<path d='{grid}' stroke='#ddd'/><path d='M{LEFT} {TOP}V{BOTTOM}H{RIGHT}' fill='none' stroke='#777'/>\n"
        )
    }
}

/// Maps the values from `low` to `high` onto the places from `start` to `end`.
struct Scale {
    low: f32,
    high: f32,
    start: f32,
    end: f32,
}

impl Scale {
    fn new(values: impl Iterator<Item = f32>, start: f32, end: f32) -> Self {
        let (low, high) = values.fold((f32::MAX, f32::MIN), |(low, high), value| (low.min(value), high.max(value)));
        let margin = (0.03 * (high - low)).max(1e-6);
        Self { low: low - margin, high: high + margin, start, end }
    }

    fn place(&self, value: f32) -> f32 {
        self.start + (self.end - self.start) * (value - self.low) / (self.high - self.low)
    }

    /// A few round values, which are 1, 2 or 5 times a power of ten apart, and at least `least`.
    fn ticks(&self, least: f32) -> impl Iterator<Item = f32> {
        let wanted = f64::from(((self.high - self.low) / 7.0).max(least));
        let power = 10f64.powf(wanted.log10().floor());
        let gap = power * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= wanted).unwrap_or(10.0);
        let (first, last) = ((f64::from(self.low) / gap).ceil() as i32, (f64::from(self.high) / gap).floor() as i32);
        (first..=last).map(move |index| (f64::from(index) * gap) as f32)
    }
}

/// A table whose cell in each row and column has a shade from 0 to 1, and a text.
pub fn table(title: &str, rows: &[String], columns: &[String], cell: impl Fn(usize, usize) -> (f32, String)) -> Panel {
    let (left, top) = (90.0, 54.0);
    let (width, height) = ((RIGHT - left) / columns.len() as f32, (HEIGHT - 16.0 - top) / rows.len() as f32);
    let mut svg = heading(title);
    for (column, name) in columns.iter().enumerate() {
        svg += &text(left + width * (column as f32 + 0.5), top - 7.0, "middle", name);
    }
    for (row, name) in rows.iter().enumerate() {
        let y = top + height * row as f32;
        svg += &text(left - 7.0, y + height / 2.0 + 4.0, "end", name);
        for column in 0..columns.len() {
            let (x, (shade, words)) = (left + width * column as f32, cell(row, column));
            svg += &format!(
                "<path d='M{x:.1} {y:.1}h{width:.1}v{height:.1}h-{width:.1}z' fill='#56b4e9' fill-opacity='{shade:.2}' \
                 stroke='#ccc'/>\n"
            );
            svg += &text(x + width / 2.0, y + height / 2.0 + 4.0, "middle", &words);
        }
    }
    Panel(svg)
}

/// Up to six square images, each with a caption. An image's least value is white, and its greatest is black.
pub fn images<'a>(title: &str, images: impl IntoIterator<Item = (&'a str, &'a [f32])>) -> Panel {
    const SHADES: f32 = 7.0;
    let mut svg = heading(title);
    for (index, (caption, pixels)) in images.into_iter().enumerate() {
        let (x, y) = (14.0 + 120.0 * (index % 3) as f32, 34.0 + 140.0 * (index / 3) as f32);
        let (side, scale) = (pixels.len().isqrt(), Scale::new(pixels.iter().copied(), 0.0, SHADES));
        let shades = Vec::from_iter(pixels.iter().map(|&pixel| scale.place(pixel).round() as usize));

        // To keep the file small, each shade is one path, with a stroke for each run of its pixels in a row.
        let mut paths = vec![String::new(); SHADES as usize + 1];
        for (row, shades) in shades.chunks(side).enumerate() {
            let mut column = 0;
            for run in shades.chunk_by(|a, b| a == b) {
                paths[run[0]] += &format!("M{column} {row}.5h{}", run.len());
                column += run.len();
            }
        }
        let zoom = 112.0 / side as f32;
        svg +=
            &format!("<g transform='translate({x} {y}) scale({zoom})' stroke='black' shape-rendering='crispEdges'>\n");
        for (shade, path) in paths.iter().enumerate().skip(1) {
            svg += &format!("<path d='{path}' opacity='{:.2}'/>\n", shade as f32 / SHADES);
        }
        svg += &format!("</g><path d='M{x} {y}h112v112h-112z' fill='none' stroke='#ccc'/>\n");
        svg += &text(x + 56.0, y + 126.0, "middle", caption);
    }
    Panel(svg)
}
