//! The one operator that the builder needs itself.

use serde::{Deserialize, Serialize};

use crate::task::{Rules, Sizes, TensorType, View, ViewRule};
use crate::{Result, operator};

/// The same tensor, whose axes are free to take new names.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rename;

#[operator(Rename, name = "rename", view, rules)]
pub struct RenameCall<S: Shape, T: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<T, E>,
}

impl Rules for Rename {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.y.set(s.x.sizes());
        Ok(())
    }
}

impl ViewRule for Rename {
    fn view(&self, _: &TensorType, _: usize) -> View {
        View::Reshape
    }
}
