//! Sizes and numbers that a [`Formula`] computes from other sizes, anew for each plan.

use super::formula::{Factor, Formula};
use super::support::*;
use crate::GraphBuilder;

builtin!(ComputedSize, ComputedNumber, Assume);

/// Zeros along one axis, whose size is the formula's value. Only that size is ever used.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ComputedSize {
    pub formula: Formula,
}

#[operator(ComputedSize, name = "computed_size", rules, defined)]
pub(crate) struct ComputedSizeCall<S: Shape, A: Axis> {
    #[size]
    sizes: Dims<S>,
    #[output]
    y: Tensor<(A,), i64>,
}

impl ComputedSize {
    fn size(&self, sizes: &[usize]) -> Result<usize> {
        let size = self.formula.at(sizes)?;
        let message =
            || format!("the sizes {sizes:?} are too small for this model: an axis would have {size} positions");
        usize::try_from(size).map_err(|_| Error::new(ErrorKind::Size, message()))
    }
}

impl Rules for ComputedSize {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.y.set([self.size(&s.sizes.sizes())?]);
        Ok(())
    }
}

impl Define for ComputedSize {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let size = self.size(&t.sizes.sizes()).expect("the sizes have been checked");
        t.sizes.graph().constant((), &[0i64]).broadcast((Self::A.of(size),))
    }
}

/// The formula's value.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ComputedNumber {
    pub formula: Formula,
}

#[operator(ComputedNumber, name = "computed_number", rules, defined)]
pub(crate) struct ComputedNumberCall<S: Shape> {
    #[size]
    sizes: Dims<S>,
    #[output]
    y: Tensor<(), i64>,
}

impl Rules for ComputedNumber {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        self.formula.at(&s.sizes.sizes()).map(drop)
    }

    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Mixed
    }
}

impl Define for ComputedNumber {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.sizes.graph().constant((), &[self.formula.at(&t.sizes.sizes()).expect("the sizes have been checked")])
    }
}

/// The same tensor, in a graph that has only what a model does at the sizes at which the formula is not 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Assume {
    pub formula: Formula,
}

#[operator(Assume, name = "assume", view, rules)]
pub(crate) struct AssumeCall<S: Shape, T: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[size]
    sizes: Dims<T>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for Assume {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (sizes, fix) = (s.sizes.sizes(), "import it again for them, with `size`");
        ensure!(
            self.formula.at(&sizes)? != 0,
            Size,
            "the model takes another branch at the sizes {sizes:?} than at its limits: {fix}"
        );
        Ok(())
    }
}

same_order!(Assume);

/// The same formula of only those `dims` that it needs and that are variable, and those.
fn narrowed(formula: &Formula, dims: &[AnyDim]) -> (Formula, AnyDims) {
    let used = std::cell::RefCell::new(Vec::new());
    let formula = formula.of(&|position| {
        let mut used = used.borrow_mut();
        dims[position].fixed().map(|size| Formula::from(size as i64)).unwrap_or_else(|| {
            let known = used.iter().position(|&own| own == position);
            used.extend(known.is_none().then_some(position));
            Factor::Size(known.unwrap_or(used.len() - 1)).into()
        })
    });
    (formula, AnyDims(used.into_inner().into_iter().map(|position| dims[position].clone().unnamed()).collect()))
}

impl GraphBuilder {
    /// The size that `formula` makes of `dims`.
    pub(crate) fn computed_size(&self, formula: &Formula, dims: &[AnyDim]) -> AnyDim {
        let (formula, dims) = narrowed(formula, dims);
        match (formula.number().map(usize::try_from), formula.factor()) {
            (Some(Ok(size)), _) => size.into(),
            (_, Some(&Factor::Size(position))) => dims.0[position].clone(),
            _ => self.apply(ComputedSize { formula }).bind_sizes("sizes", dims).first().variable_dim_at(0),
        }
    }

    /// The scalar that `formula` makes of `dims`.
    #[cfg(feature = "onnx")]
    pub(crate) fn computed_number(&self, formula: &Formula, dims: &[AnyDim]) -> Tensor<'_, (), i64> {
        let (formula, dims) = narrowed(formula, dims);
        match formula.number() {
            Some(number) => self.constant((), &[number]),
            None => self.apply(ComputedNumber { formula }).bind_sizes("sizes", dims).typed(),
        }
    }
}

impl AnyTensor<'_> {
    /// This tensor, in a graph that refuses the `dims` at which `formula` is 0.
    #[cfg(feature = "onnx")]
    pub(crate) fn assuming(self, formula: &Formula, dims: &[AnyDim]) -> Self {
        let (formula, dims) = narrowed(formula, dims);
        self.apply(Assume { formula }).bind_sizes("sizes", dims).first()
    }

    /// The size that `change` makes of that of `axis`.
    pub(super) fn dim_from(self, axis: usize, change: impl FnOnce(Formula) -> Formula) -> AnyDim {
        self.graph().computed_size(&change(Factor::Size(0).into()), &[self.dim_at(axis)])
    }
}
