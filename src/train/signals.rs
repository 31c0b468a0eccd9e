//! Ctrl-C and SIGTERM as a request to stop after the present step.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::error::lock;
use crate::{Error, ErrorKind, Result};

/// Signals that follow the first within this time are the same request. `timeout` sends one to the program and another
/// to its group, and `cargo run` or a launcher may pass one on that the program has had itself.
const GRACE: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// A signal has come since the first trainer began to listen.
static IS_ASKED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// While this is set, a signal ends the program as it would without a handler. That is so whenever no trainer runs,
/// since a handler cannot be taken back, and once the grace after a first signal is over.
static IS_FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(AtomicBool::new(true)));

/// How many trainers listen, or `None` before the handlers are in place.
static LISTENERS: Mutex<Option<usize>> = Mutex::new(None);

/// Catches signals while it lives. It has a thread that ends the `GRACE` after a first signal, and that runs until the
/// sender is dropped.
pub(super) struct Listener(Option<(Sender<()>, JoinHandle<()>)>);

impl Listener {
    pub fn new() -> Result<Self> {
        let message = |cause| format!("Ctrl-C cannot be handled ({cause}): give the trainer a `stop_flag`");
        Self::start().map_err(|cause| Error::new(ErrorKind::Io, message(cause)))
    }

    fn start() -> io::Result<Self> {
        let mut listeners = lock(&LISTENERS);
        if listeners.is_none() {
            for signal in [SIGINT, SIGTERM] {
                flag::register_conditional_default(signal, IS_FATAL.clone())?;
                flag::register(signal, IS_ASKED.clone())?;
            }
        }
        let others = *listeners.get_or_insert(0);
        if others == 0 {
            IS_ASKED.store(false, Ordering::SeqCst);
        }
        let (sender, receiver) = channel::<()>();
        let thread = thread::Builder::new().name("slotgrad-signals".into()).spawn(move || {
            let goes_on = |time| receiver.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            while !IS_ASKED.load(Ordering::SeqCst) && goes_on(LOOK_EVERY) {}
            if goes_on(GRACE) {
                IS_FATAL.store(true, Ordering::SeqCst);
            }
        })?;
        if others == 0 {
            IS_FATAL.store(false, Ordering::SeqCst);
        }
        *listeners = Some(others + 1);
        Ok(Self(Some((sender, thread))))
    }

    /// The flag that a signal sets.
    pub fn flag(&self) -> Arc<AtomicBool> {
        IS_ASKED.clone()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            _ = thread.join();
        }
        let mut listeners = lock(&LISTENERS);
        *listeners = listeners.map(|count| count - 1);
        if *listeners == Some(0) {
            IS_FATAL.store(true, Ordering::SeqCst);
        }
    }
}
