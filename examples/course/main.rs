//! The programs of the course in docs/course. `cargo run --example course -- 5` runs lesson 5 and draws its picture.

mod attention;
mod backpropagation;
mod convolutions;
mod debugging;
mod depth;
mod fashion;
mod fine_tuning;
mod gpt;
mod line;
mod memory;
mod network;
mod operator;
mod optimizers;
mod overfitting;
mod plot;
mod second_derivatives;
mod signatures;
mod step;

use std::fs;
use std::path::PathBuf;

use clap::Parser;
use slotgrad::Result;

/// A lesson prints its results, and returns its picture as SVG.
type Lesson = fn() -> Result<String>;

const LESSONS: [(&str, Lesson); 16] = [
    ("01_line", line::run),
    ("02_network", network::run),
    ("03_backpropagation", backpropagation::run),
    ("04_step", step::run),
    ("05_overfitting", overfitting::run),
    ("06_optimizers", optimizers::run),
    ("07_depth", depth::run),
    ("08_convolutions", convolutions::run),
    ("09_attention", attention::run),
    ("10_gpt", gpt::run),
    ("11_debugging", debugging::run),
    ("12_fine_tuning", fine_tuning::run),
    ("13_signatures", signatures::run),
    ("14_operator", operator::run),
    ("15_second_derivatives", second_derivatives::run),
    ("16_memory", memory::run),
];

/// Runs a lesson of the course, and draws its picture.
#[derive(Parser)]
struct Options {
    /// The lesson's number or name, such as `5` or `overfitting`. Without one, the lessons are listed
    #[arg(value_parser = find)]
    lesson: Option<(&'static str, Lesson)>,
    /// The folder for the picture
    #[arg(long, value_name = "FOLDER", default_value = "target/course")]
    pictures: PathBuf,
}

fn find(wanted: &str) -> Result<(&'static str, Lesson), &'static str> {
    let is_wanted = |name: &str| name == wanted || name[3..] == *wanted || name[..2] == format!("{wanted:0>2}");
    LESSONS.into_iter().find(|(name, _)| is_wanted(name)).ok_or("there is no such lesson: leave it out to see the list")
}

fn main() -> Result<()> {
    let options = Options::parse();
    let Some((name, run)) = options.lesson else {
        LESSONS.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    };
    fs::create_dir_all(&options.pictures)?;
    let file = options.pictures.join(format!("{name}.svg"));
    fs::write(&file, run()?)?;
    println!("The picture is in {}.", file.display());
    Ok(())
}

/// States a conclusion that the lesson's page draws. If it does not hold, the tests fail, but a reader who has changed
/// the lesson gets only a remark, and still gets the picture.
fn claim(holds: bool, conclusion: &str) {
    if !holds {
        eprintln!("The lesson's page says that {conclusion}, but that is not so in this run.");
    }
}
