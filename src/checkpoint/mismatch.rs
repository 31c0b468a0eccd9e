//! How a file differs from a model.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::stored::Description;
use crate::task::TensorType;
use crate::{Error, ErrorKind, Result};

/// How a file differs from a model. `Display` gives each difference a line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// What the model has and the file lacks.
    pub missing: Vec<String>,
    /// What the file has and the model lacks.
    pub extra: Vec<String>,
    /// What has other sizes in the file, or a type that does not convert.
    pub misshapen: Vec<String>,
    /// How each misshapen tensor differs.
    details: Vec<String>,
}

impl Mismatch {
    pub(super) fn between<'a>(
        wanted: impl Iterator<Item = (&'a str, &'a TensorType)>,
        mut found: BTreeMap<&str, Description>,
    ) -> Self {
        let mut mismatch = Self::default();
        for (name, tensor) in wanted {
            match found.remove(name) {
                None => mismatch.missing.push(name.to_owned()),
                Some(stored) if stored.fits(tensor) => {}
                Some(stored) => {
                    let hint =
                        if stored.clone().transposed().fits(tensor) { ", which `transpose` would fit" } else { "" };
                    mismatch.misshapen.push(name.to_owned());
                    mismatch.details.push(format!("is {tensor} here, but {stored} in the file{hint}"));
                }
            }
        }
        Self { extra: found.into_keys().map(str::to_owned).collect(), ..mismatch }
    }

    /// Whether there is no difference.
    pub fn is_empty(&self) -> bool {
        self.missing.is_empty() && self.extra.is_empty() && self.misshapen.is_empty()
    }

    /// Fails if there is any difference. `what` names the thing that the file was compared with, such as "model".
    pub(super) fn refuse(&self, what: &str, path: &Path) -> Result<()> {
        let new_layers = if what == "model" { ", or leave new layers out with `without`" } else { "" };
        let message = format!(
            "{}: it does not fit this {what}, so nothing was loaded: choose another file or {what}{new_layers}\n{self}",
            path.display()
        );
        let kind = if self.misshapen.is_empty() { ErrorKind::Name } else { ErrorKind::Size };
        if self.is_empty() { Ok(()) } else { Err(Error::new(kind, message)) }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let missing = self.missing.iter().map(|name| format!("missing: `{name}`"));
        let extra = self.extra.iter().map(|name| format!("extra: `{name}`"));
        let misshapen =
            self.misshapen.iter().zip(&self.details).map(|(name, how)| format!("misshapen: `{name}` {how}"));
        f.write_str(&Vec::from_iter(missing.chain(extra).chain(misshapen)).join("\n"))
    }
}
