//! What an importer needs of the builder beyond what model code does.

use super::dims::{Sealed, Size};
use super::{AnyTensor, ContextGuard, Dim, GraphBuilder};
use crate::graph::{Literal, SourceKind};
use crate::{ElementType, Result};

impl GraphBuilder {
    /// Declares a constant whose element type is known only at run time.
    pub(crate) fn any_constant(&self, element: ElementType, sizes: &[usize], bytes: &[u8]) -> AnyTensor<'_> {
        self.source("", SourceKind::Constant(Literal::new(bytes)), element, sizes.list())
    }

    /// Replaces the current scope with `scope`, instead of nesting inside it, until the guard is dropped.
    pub(crate) fn labelled(&self, scope: &str) -> ContextGuard<'_> {
        self.change(|building| building.context.scope = scope.into())
    }

    /// Runs `body` outside any scope.
    pub(crate) fn unscoped<R>(&self, body: impl FnOnce() -> R) -> R {
        let _entered = self.labelled("");
        body()
    }

    /// Runs `body` as a trial. If it fails or records a mistake, this returns `None` and discards the mistake.
    pub(crate) fn tentatively<R>(&self, body: impl FnOnce() -> Result<R>) -> Option<R> {
        let earlier = self.0.borrow().errors.len();
        let result = body();
        let mistakes = self.0.borrow_mut().errors.split_off(earlier);
        result.ok().filter(|_| mistakes.is_empty())
    }
}

impl<A> Dim<A> {
    /// The size, and whether it is only an upper limit. A size that is taken from a tensor gives `(0, true)`.
    pub(crate) fn stated(self) -> (usize, bool) {
        match self.0 {
            Size::Fixed(size) => (size, false),
            Size::UpTo { max, .. } => (max, true),
            Size::Of { .. } | Size::Poisoned => (0, true),
        }
    }
}
