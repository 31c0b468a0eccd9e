//! The JSON files beside a model's weights.

use std::path::Path;

use serde_json::Value as Json;

use super::atomic::{self, unwritable};
use crate::data::file::about;
use crate::data::read_text;
use crate::{Error, ErrorKind, Result};

pub(crate) fn read(path: &Path) -> Result<Json> {
    let text = read_text(path)?;
    about(path, || parse(&text))
}

pub(crate) fn parse(text: &str) -> Result<Json> {
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| {
        Error::new(ErrorKind::Format, format!("the JSON is not valid ({cause}): correct it, or download it again"))
    })
}

/// Reads the file, or returns `null` if there is no such file.
pub(crate) fn read_if_there(path: &Path) -> Result<Json> {
    if path.exists() { read(path) } else { Ok(Json::Null) }
}

pub(crate) fn write(path: &Path, json: &Json) -> Result<()> {
    atomic::write(path, |file| writeln!(file, "{json:#}").map_err(unwritable))
}

/// Whether a setting is turned off: `null`, `false` or empty.
pub(crate) fn is_off(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => true,
        Json::Array(items) => items.is_empty(),
        Json::Object(items) => items.is_empty(),
        _ => false,
    }
}

/// The number with the few digits of an `f32`, so that 0.1 is written as such.
pub(crate) fn short(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}
