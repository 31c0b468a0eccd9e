//! Progress on standard error: a bar on a terminal, and plain lines elsewhere.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

/// The longest time without a line of progress, where the output is not a terminal.
const SILENCE: Duration = Duration::from_secs(10);
const REDRAW: Duration = Duration::from_millis(100);

pub(super) struct Progress {
    bar: ProgressBar,
    is_quiet: bool,
    total: u64,
    /// When this part of the run began, and after how many steps.
    start: (Instant, u64),
    shown: Instant,
    /// A running mean of the loss, over the last twenty steps or so.
    loss: Option<f32>,
}

impl Progress {
    pub fn new(done: u64, total: u64, is_quiet: bool) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is valid");
        let bar = if is_quiet { ProgressBar::hidden() } else { ProgressBar::new(total).with_style(style) };
        Self { bar, is_quiet, total, start: (Instant::now(), done), shown: Instant::now(), loss: None }
    }

    pub fn step(&mut self, done: u64, loss: f32, rate: f32) {
        let loss = *self.loss.insert(self.loss.map_or(loss, |before| before + (loss - before) / 20.0));
        if self.is_quiet || self.shown.elapsed() < if self.bar.is_hidden() { SILENCE } else { REDRAW } {
            return;
        }
        let (speed, total) = ((done - self.start.1) as f64 / self.start.0.elapsed().as_secs_f64(), self.total);
        let left = HumanDuration(Duration::from_secs(((total - done) as f64 / speed).min(1e10) as u64));
        let text = format!("step {done}/{total}: loss {loss:.4}, rate {rate:.1e}, {speed:.1} steps/s, {left:#} left");
        if self.bar.is_hidden() {
            self.line(&text);
        } else {
            self.bar.set_position(done);
            self.bar.set_message(text);
            self.shown = Instant::now();
        }
    }

    pub fn line(&mut self, text: &str) {
        if !self.is_quiet {
            // A failed write is ignored, so that training goes on if standard error is closed.
            self.bar.suspend(|| writeln!(io::stderr(), "{text}").ok());
            self.shown = Instant::now();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
