//! Where a finding goes: nowhere if it is allowed, into an error if it is denied, and otherwise to standard error.

use std::panic::Location;
use std::sync::Mutex;

use crate::error::{Origin, bail, lock};
use crate::lint::{Lint, Warning};
use crate::{Error, ErrorKind, Result};

/// The environment variable with which all sessions of a program deny warnings.
const VARIABLE: &str = "SLOTGRAD_WARNINGS";

/// The warnings that this process has printed. So a search that builds a hundred sessions of one model prints each only
/// once.
static PRINTED: Mutex<Vec<(Lint, Option<&'static Location<'static>>)>> = Mutex::new(Vec::new());

/// What a session's builder has been told about warnings, and the lines of its calls that they may point to.
#[derive(Clone, Default)]
pub(crate) struct Policy {
    /// The lints that are allowed, with a bit for each.
    pub allowed: u64,
    pub denies: bool,
    pub optimizer_line: Origin,
    pub schedule_line: Option<Origin>,
}

pub(super) struct Log {
    /// Where a finding about the session as a whole points to.
    pub optimizer_line: Origin,
    allowed: u64,
    denies: bool,
    prints: bool,
    warnings: Vec<Warning>,
    /// The denied warnings that no call has returned as an error yet.
    unheard: Vec<Warning>,
}

impl Log {
    pub fn new(policy: &Policy, prints: bool) -> Result<Self> {
        let denies = match std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
            Some(value) if value == "deny" => true,
            Some(value) => bail!(Setting, "the variable {VARIABLE} is {value:?}: set it to `deny`, or remove it"),
            None => policy.denies,
        };
        Ok(Self {
            optimizer_line: policy.optimizer_line.clone(),
            allowed: policy.allowed,
            denies,
            prints,
            warnings: Vec::new(),
            unheard: Vec::new(),
        })
    }

    /// Reports a finding at the first of `places`. It is dropped if the session or one of the places allows `lint`, or
    /// if that line has had the same lint before.
    pub fn warn(&mut self, lint: Lint, places: &[&Origin], message: std::fmt::Arguments<'_>) {
        let (origin, allowed) = (places[0], places.iter().fold(self.allowed, |all, place| all | place.allowed));
        let is_known = |known: &Warning| known.lint == lint && known.origin.location == origin.location;
        if allowed & lint.bit() != 0 || self.warnings.iter().any(is_known) {
            return;
        }
        let warning = Warning { lint, origin: origin.clone(), message: message.to_string() };
        match self.denies || lint.is_error() {
            true => self.unheard.push(warning.clone()),
            false => self.print(&warning),
        }
        self.warnings.push(warning);
    }

    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Fails with what has been denied since the last call.
    pub fn verdict(&mut self) -> Result<()> {
        Error::gather(self.unheard.drain(..).map(|warning| match warning.lint.is_error() {
            true => Error::new(ErrorKind::Binding, warning.text()),
            false => Error::new(ErrorKind::Warning, format!("a denied {warning}")),
        }))
    }

    /// Prints what has been denied too late for any call to fail.
    pub fn print_denied(&self) {
        self.unheard.iter().for_each(|warning| self.print(warning));
    }

    fn print(&self, warning: &Warning) {
        let (place, printed) = ((warning.lint, warning.origin.location), &mut *lock(&PRINTED));
        if self.prints && !printed.contains(&place) {
            printed.push(place);
            eprintln!("{warning}");
        }
    }
}
