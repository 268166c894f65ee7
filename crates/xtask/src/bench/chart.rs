// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A bar chart of the client cases.

/// One operation's nanoseconds on the C provider and on this one, and its speed-up.
pub struct Bars {
    pub label: &'static str,
    pub stock: f64,
    pub ours: f64,
    pub speed_up: f64,
}

const WIDTH: f64 = 900.0;
const LEFT: f64 = 325.0;
const PLOT_WIDTH: f64 = 490.0;
const TOP: f64 = 78.0;
const ROW_HEIGHT: f64 = 24.0;
const BAR_HEIGHT: f64 = 9.0;
const STOCK_COLOUR: &str = "#a7b0ba";
const OUR_COLOUR: &str = "#d2560f";
const INK: &str = "#1f2328";

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{words}</text>"#)
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill="{colour}"/>"#)
}

/// Draws a pair of bars in each row, as SVG.
pub fn draw(rows: &[Bars]) -> String {
    let longest = rows.iter().map(|row| row.stock.max(row.ours)).fold(0.0, f64::max);
    let step = 5.0 * (longest / 40.0).ceil();
    let steps = (longest / step).ceil();
    let scale = PLOT_WIDTH / (steps * step);
    let bottom = TOP + ROW_HEIGHT * rows.len() as f64;
    let height = bottom + 30.0;
    let bold_end = r#"text-anchor="end" font-weight="bold""#;

    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="12" fill="{INK}">"#
        ),
        rectangle(0.0, 0.0, WIDTH, height, "white"),
        text(
            16.0,
            26.0,
            r#"font-size="15" font-weight="bold""#,
            "CPU time of the calls that clients make, with rings in ordinary memory",
        ),
        text(16.0, 44.0, "", "Geometric mean of each operation's variants. Shorter is better."),
        text(WIDTH - 16.0, TOP - 10.0, bold_end, "Speed-up"),
    ];
    let legend = [("C", STOCK_COLOUR), ("Rust", OUR_COLOUR)];
    for (place, (name, colour)) in legend.into_iter().enumerate() {
        let x = LEFT + 14.0 + 75.0 * place as f64;
        svg.push(rectangle(x - 14.0, TOP - 19.0, 14.0, BAR_HEIGHT, colour));
        svg.push(text(x + 6.0, TOP - 10.0, "", name));
    }
    for tick in (0..=steps as u32).map(|index| f64::from(index) * step) {
        let x = LEFT + tick * scale;
        svg.push(rectangle(x, TOP, 1.0, bottom - TOP, "#e4e7eb"));
        svg.push(text(x, bottom + 16.0, r#"text-anchor="middle""#, &format!("{tick} ns")));
    }
    for (index, row) in rows.iter().enumerate() {
        let middle = TOP + ROW_HEIGHT * (index as f64 + 0.5);
        svg.extend([
            text(LEFT - 10.0, middle + 4.0, r#"text-anchor="end""#, row.label),
            rectangle(LEFT, middle - BAR_HEIGHT, row.stock * scale, BAR_HEIGHT, STOCK_COLOUR),
            rectangle(LEFT, middle, row.ours * scale, BAR_HEIGHT, OUR_COLOUR),
            text(WIDTH - 16.0, middle + 4.0, bold_end, &format!("{:.1}×", row.speed_up)),
        ]);
    }
    svg.push("</svg>\n".to_owned());
    svg.join("\n")
}
