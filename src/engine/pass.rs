//! A pass: a plan, and what each source of its graph is bound to.

use std::sync::Arc;

use super::executable::{Compiled, Executable, PassGoal};
use super::objective::Objective;
use crate::Result;
use crate::device::Buffer;
use crate::error::Origin;
use crate::graph::Literal;
use crate::task::span::Span;

/// What the engine runs. A static model makes its bindings once, and a trace makes them for each pass. A clone allocates
/// nothing.
#[derive(Clone)]
pub(crate) struct Pass {
    pub executable: Arc<Executable>,
    pub bindings: Arc<Bindings>,
    /// 0, unless the pass runs again for a pooled loss.
    pub round: usize,
}

/// What the sources of a pass are bound to. An input that is in neither `parameters` nor `values` comes from the feed.
#[derive(Default)]
pub(crate) struct Bindings {
    /// The id of a parameter and its source, by rising id.
    pub parameters: Vec<(usize, usize)>,
    /// A source and its value.
    pub values: Vec<(usize, Value)>,
    /// For each node, the user's line in this trace, since the plan may have been made for another trace with the same
    /// structure. It is empty for a static model.
    pub origins: Vec<Origin>,
}

/// The dense, row-major bytes of a value.
#[derive(Clone)]
pub(crate) enum Value {
    /// The same in every run of a plan, so an accelerator uploads it once.
    Constant(Literal),
    Host(Literal),
    Device(Arc<Buffer>),
}

impl Pass {
    pub fn new(executable: Arc<Executable>, bindings: Arc<Bindings>) -> Self {
        Self { executable, bindings, round: 0 }
    }

    pub fn goal(&self) -> &PassGoal {
        &self.executable.goal
    }

    /// The loss of a pass that is part of a training step.
    pub fn objective(&self) -> &Objective {
        self.goal().objective.as_deref().expect("the pass is that of a loss")
    }

    /// The plan, which is made now unless it has been.
    pub fn compile(&self) -> Result<&Compiled> {
        self.executable.compile(self.round)
    }

    /// The plan of a pass that has been compiled.
    pub fn compiled(&self) -> &Compiled {
        self.compile().expect("a pass is compiled before it is used")
    }

    /// The task from which on backward no longer touches the gradients of the parameters `ids`.
    pub fn gradients_end(&self, ids: &[usize]) -> usize {
        let (all, compiled) = (&self.bindings.parameters, self.compiled());
        let positions = ids.iter().filter_map(|id| all.binary_search_by_key(id, |&(own, _)| own).ok());
        positions.map(|position| compiled.gradient_end(all[position].1)).fold(compiled.backward.start, usize::max)
    }
}

impl Value {
    pub fn bytes(&self) -> Result<&[u8]> {
        match self {
            Self::Constant(literal) | Self::Host(literal) => Ok(literal.bytes()),
            Self::Device(buffer) => buffer.bytes(),
        }
    }

    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Constant(literal) => Span::Constant(literal.bytes()),
            Self::Host(literal) => literal.bytes().into(),
            Self::Device(buffer) => (&**buffer).into(),
        }
    }
}
