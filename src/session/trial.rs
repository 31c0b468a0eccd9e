//! The sessions that the library builds for itself, to check or to diagnose a user's model.

use std::marker::PhantomData;

use super::options::Options;
use super::{Built, Session};
use crate::Result;

impl<K> Session<K> {
    /// A session that the user never sees. The `options` must be those of the kind `K`.
    pub(crate) fn trial(mut options: Options) -> Result<Self> {
        options.build().map(|(model, report)| Self {
            built: Box::new(Built { model, report, reviewed: None, adaptation: None, strategy: None }),
            kind: PhantomData,
        })
    }
}
