//! Which weights are frozen.

use serde::{Deserialize, Serialize};

use crate::graph::names::{chooses, is_in_scope, is_plain};

/// A list of name patterns, each with whether it was frozen or unfrozen. The last pattern that matches a name decides.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Freezing(Vec<(String, bool)>);

impl Freezing {
    pub fn of<'a>(prefixes: impl IntoIterator<Item = &'a String>) -> Self {
        let mut prefixes = Vec::from_iter(prefixes);
        prefixes.sort_unstable();
        prefixes.into_iter().fold(Self::default(), |freezing, prefix| freezing.with(prefix, true))
    }

    pub fn with(&self, prefix: &str, frozen: bool) -> Self {
        let prefix = prefix.strip_suffix('.').unwrap_or(prefix);
        let is_replaced =
            |other: &str| other == prefix || prefix.is_empty() || (is_plain(other) && is_in_scope(other, prefix));
        let mut rules = Self(self.0.iter().filter(|(other, _)| !is_replaced(other)).cloned().collect());
        // A rule that would change nothing is left out, but that can be known only when no pattern has `*` or `|`.
        let are_plain = is_plain(prefix) && rules.0.iter().all(|(other, _)| is_plain(other));
        if rules.has(prefix) != frozen || !(are_plain || rules.0.is_empty()) {
            rules.0.push((prefix.to_owned(), frozen));
        }
        rules
    }

    /// Whether the weight of this name is frozen, or the weight whose optimizer has a state of this name.
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().rfind(|(pattern, _)| chooses(pattern, name)).is_some_and(|(_, frozen)| *frozen)
    }
}
