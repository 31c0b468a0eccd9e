//! The second stage of a traced step: a thread that differentiates, optimises and plans a fragment while the caller
//! goes on recording.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use crate::engine::Executable;

/// The thread that makes plans ahead of their runs. It starts when the first plan is ordered, and ends with its
/// session.
#[derive(Default)]
pub(super) struct PlannerThread(Option<Sender<Arc<Executable>>>);

impl PlannerThread {
    /// Has the thread plan `executable`. If the thread cannot be started, the plan is made when it is first run.
    pub fn start(&mut self, executable: &Arc<Executable>) {
        let sender = self.0.get_or_insert_with(|| {
            let (sender, received) = channel::<Arc<Executable>>();
            let serve = move || received.into_iter().for_each(|executable| _ = executable.compile(0));
            _ = std::thread::Builder::new().name("slotgrad-planner".to_owned()).spawn(serve);
            sender
        });
        _ = sender.send(Arc::clone(executable));
    }
}
