//! The one error type, and the place in the user's code that an error points to.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The result of anything in slotgrad that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and how to fix it.
///
/// `Debug` prints the same text as `Display`, so an error returned from `main` reads well.
#[derive(Clone)]
pub struct Error(Box<Report>);

#[derive(Clone)]
struct Report {
    kind: ErrorKind,
    message: String,
    shortage: Option<Shortage>,
    /// It names the operator at fault already, which need not be the one that was running.
    has_culprit: bool,
}

/// By how much memory fell short, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// What was asked for.
    pub needed: usize,
    /// What there was: 0 where an allocator refused without saying.
    pub available: usize,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Sizes, axes or attributes that do not fit together.
    Size,
    /// A slot that is missing, unknown, or bound to the wrong kind of value.
    Binding,
    /// A name that is unknown, or used twice.
    Name,
    /// A graph that cannot do what is asked of it.
    Graph,
    /// Data that does not fit the graph's inputs.
    Feed,
    /// A label or another index that is out of range.
    Index,
    /// A value that an operator is not defined for, such as a probability above 1.
    Domain,
    /// A loss, a gradient or another value that is NaN or infinite.
    NonFinite,
    /// An option outside its range.
    Setting,
    /// A file that cannot be read or written.
    Io,
    /// A file or text whose contents are malformed.
    Format,
    /// A device that cannot be used.
    Device,
    /// Not enough memory. [`Error::shortage`] says by how much.
    Memory,
    /// A kernel that failed, or whose results are wrong.
    Kernel,
    /// A kernel, or other code that a device ran, that panicked.
    Panic,
    /// A network whose name a manager has already.
    DuplicateNetwork,
    /// A network whose name a manager does not have.
    UnknownNetwork,
    /// A device whose queue has no room for another request.
    QueueFull,
    /// A request that was cancelled before it began.
    Cancelled,
    /// A manager that has been stopped.
    Stopped,
    /// Ranks that differ, that are out of step, or of which another has failed.
    Ranks,
    /// A [warning](crate::lint) that has been denied.
    Warning,
    /// A valid model that needs something which slotgrad does not have, or that another format cannot hold.
    Unsupported,
}

impl Error {
    /// An error with this message. The operator's name and the user's line are added on the way out of a graph.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Report { kind, message: message.into(), shortage: None, has_culprit: false }))
    }

    /// The broad cause. If several errors are reported together, that of the first.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// How many bytes were needed and how many were available, if a device or a budget had too few.
    pub fn shortage(&self) -> Option<Shortage> {
        self.0.shortage
    }

    pub(crate) fn non_finite_loss(loss: f32) -> Self {
        let fix = "check the data, or lower the learning rate";
        Self::new(ErrorKind::NonFinite, format!("the loss is {loss}, so the step is discarded: {fix}"))
    }

    pub(crate) fn out_of_memory(needed: usize, available: usize, message: String) -> Self {
        let mut error = Self::new(ErrorKind::Memory, message);
        error.0.shortage = Some(Shortage { needed, available });
        error
    }

    /// Runs `work`, and turns a panic in it into an error.
    pub(crate) fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
            Err(Self::new(ErrorKind::Panic, format!("it panicked: {}", text.unwrap_or("with no message"))))
        })
    }

    /// Puts `context: ` before the message.
    pub(crate) fn within(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Puts the place before the message.
    pub(crate) fn at(mut self, origin: &Origin) -> Self {
        self.0.message = format!("{origin}{}", self.0.message);
        self
    }

    /// Keeps the operator that is running from putting its own name and line before the message.
    pub(crate) fn with_culprit(mut self) -> Self {
        self.0.has_culprit = true;
        self
    }

    pub(crate) fn has_culprit(&self) -> bool {
        self.0.has_culprit
    }

    /// Fails with all of `errors`, one on each line, if there are any.
    pub(crate) fn gather(errors: impl IntoIterator<Item = Self>) -> Result<()> {
        let joined = errors.into_iter().reduce(|mut all, next| {
            all.0.message.push('\n');
            all.0.message.push_str(&next.0.message);
            all
        });
        joined.map_or(Ok(()), Err)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// For `?` on your own files, in a data set or a training loop. The kind is [`Io`](ErrorKind::Io).
impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, cause.to_string())
    }
}

/// Returns an error of the given kind, with a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}

/// Returns an error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($error)+)
        }
    }};
}

pub(crate) use {bail, ensure};

/// Where a part of a graph was declared. It prints as `model.rs:6:35: [h0] `.
#[derive(Clone, Debug, Default)]
pub(crate) struct Origin {
    /// `None` in a graph that was loaded, or that the library has built for itself.
    pub location: Option<&'static Location<'static>>,
    /// The dotted scope.
    pub scope: Arc<str>,
    /// For a node of a definition: the operator that was called there.
    pub defining: Option<&'static str>,
    /// The lints that are allowed there, a bit for each.
    pub allowed: u64,
}

impl Origin {
    /// The caller's line, outside any scope.
    #[track_caller]
    pub fn caller() -> Self {
        Self { location: users_line(), ..Self::default() }
    }
}

/// The caller's line, unless it would mean nothing to the user. That is so of slotgrad's own lines, and of the line in
/// Rust's library that calls a method which was passed by name, as in `map(Tensor::relu)`.
#[track_caller]
pub(crate) fn users_line() -> Option<&'static Location<'static>> {
    let (location, own_folder) = (Location::caller(), file!().trim_end_matches("error.rs"));
    let file = location.file();
    let is_foreign = file.starts_with(own_folder) || Path::new(file).ends_with("core/src/ops/function.rs");
    (!is_foreign).then_some(location)
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = self.location {
            write!(f, "{location}: ")?;
        }
        if !self.scope.is_empty() {
            write!(f, "[{}] ", self.scope)?;
        }
        Ok(())
    }
}

/// A panic that poisoned a lock has become an error elsewhere, and has left numbers behind, not broken invariants.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lists names for a message: the first few in backticks, and a count of the rest.
pub(crate) fn listed(names: impl IntoIterator<Item = impl fmt::Display>) -> String {
    const SHOWN: usize = 12;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| format!("`{name}`")).collect();
    match names.count() {
        _ if shown.is_empty() => "none".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
