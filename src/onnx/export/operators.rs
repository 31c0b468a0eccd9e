//! The operators of one result that ONNX has too: functions of elements, reductions, indexing and sources.

use super::translation::NodeContext;
use super::writer::{Attribute, Name, Size, Writer, int};
use crate::ElementType;
use crate::graph::init::Rule;
use crate::ops::computed::{ComputedNumber, ComputedSize};
use crate::ops::cumulative_sum::CumulativeSum;
use crate::ops::embedding::Embedding;
use crate::ops::exact::Exact;
use crate::ops::extreme::{ArgMax, ArgMin, Min};
use crate::ops::fold::{Fold, Merge, RunningFold};
use crate::ops::formula::{Factor, Formula};
use crate::ops::gather::ScatterAdd;
use crate::ops::index_select::IndexSelect;
use crate::ops::pad::Reverse;
use crate::ops::random::{Draw, Sample};
use crate::ops::rounding::Rounding;
use crate::ops::scatter::Scatter;
use crate::ops::special::Special;
use crate::ops::*;

/// Our operators without attributes, and those of ONNX that do the same with the same operands.
const SAME: [(&str, &str); 28] = [
    ("add", "Add"),
    ("sub", "Sub"),
    ("mul", "Mul"),
    ("div", "Div"),
    ("pow", "Pow"),
    ("maximum", "Max"),
    ("minimum", "Min"),
    ("greater", "Greater"),
    ("less", "Less"),
    ("greater_or_equal", "GreaterOrEqual"),
    ("less_or_equal", "LessOrEqual"),
    ("equal", "Equal"),
    ("and", "And"),
    ("or", "Or"),
    ("not", "Not"),
    ("relu", "Relu"),
    ("sigmoid", "Sigmoid"),
    ("tanh", "Tanh"),
    ("exp", "Exp"),
    ("log", "Log"),
    ("sqrt", "Sqrt"),
    ("sin", "Sin"),
    ("cos", "Cos"),
    ("abs", "Abs"),
    ("neg", "Neg"),
    ("erf", "Erf"),
    ("select", "Where"),
    ("matmul", "MatMul"),
];

/// What only checks its operand. A runtime makes its own checks.
const CHECKS: [&str; 3] = ["check_domain", "check_range", "refuse_nan"];

impl NodeContext<'_> {
    /// `None` if ONNX has nothing for it.
    pub fn operator(self) -> Option<Name> {
        self.function().or_else(|| self.reduction()).or_else(|| self.indexing()).or_else(|| self.source())
    }

    fn function(self) -> Option<Name> {
        let (w, name, operands) = (self.w, self.node.signature().name(), self.reads());
        let x = *operands.first()?;
        let with_number = |operator, value: f32| w.op(operator, &[x, w.scalar(value)]);
        let with_alpha = |operator, alpha| w.with(operator, &[x], [("alpha", Attribute::Float(alpha))]);
        match SAME.iter().find(|(ours, _)| *ours == name).map(|(_, theirs)| *theirs) {
            Some("MatMul") => return Some(w.op("MatMul", &operands)),
            // Runtimes have no selection among truths.
            Some("Where") if self.holds("y", ElementType::Bool) => {
                let [first, second] =
                    [w.elementwise("And", &operands[..2]), w.elementwise("And", &[w.op("Not", &[x]), operands[2]])];
                return Some(w.op("Or", &[first, second]));
            }
            Some(theirs) => return Some(w.elementwise(theirs, &operands)),
            None if CHECKS.contains(&name) => return Some(x),
            None => {}
        }
        let of_scalars = [
            self.get::<AddScalar>().map(|own| ("Add", own.value)),
            self.get::<SubScalar>().map(|own| ("Sub", own.value)),
            self.get::<MulScalar>().map(|own| ("Mul", own.value)),
            self.get::<DivScalar>().map(|own| ("Div", own.value)),
            self.get::<PowScalar>().map(|own| ("Pow", own.value)),
        ];
        let found = of_scalars.into_iter().flatten().next().map(|(operator, value)| with_number(operator, value));
        let found = found
            .or(self.get::<Elu>().map(|own| with_alpha("Elu", own.alpha)))
            .or(self.get::<LeakyRelu>().map(|own| with_alpha("LeakyRelu", own.slope)));
        let found = found.or(self.get::<Clamp>().map(|own| w.op("Clip", &[x, w.scalar(own.min), w.scalar(own.max)])));
        let found = found.or(self.get::<Rsqrt>().map(|_| w.op("Reciprocal", &[w.op("Sqrt", &[x])])));
        // These have ONNX's names.
        let special = self
            .get::<Special>()
            .filter(|own| ![Special::Log1p, Special::Expm1].contains(own))
            .map(|own| format!("{own:?}"));
        let rounding = self.get::<Rounding>().filter(|&&own| own != Rounding::Trunc).map(|own| format!("{own:?}"));
        found
            .or(special.or(rounding).map(|operator| w.op(&operator, &[x])))
            .or_else(|| self.gelu_tanh())
            .or_else(|| self.exact())
    }

    /// In the form that runtimes recognise.
    fn gelu_tanh(self) -> Option<Name> {
        let (w, x) = (self.w, self.get::<GeluTanh>().map(|_| self.input("x"))?);
        let by = |operator, x, value: f32| w.op(operator, &[x, w.scalar(value)]);
        let inner =
            by("Mul", w.op("Add", &[x, by("Mul", by("Pow", x, 3.0), 0.044715)]), std::f32::consts::FRAC_2_PI.sqrt());
        Some(w.op("Mul", &[by("Mul", x, 0.5), by("Add", w.op("Tanh", &[inner]), 1.0)]))
    }

    fn exact(self) -> Option<Name> {
        let (w, function) = (self.w, self.get::<Exact>()?);
        let (a, b) = (self.input("a"), self.input("b"));
        Some(match function {
            Exact::Remainder if self.holds("a", ElementType::F32) => w.with("Mod", &[a, b], [("fmod", int(1))]),
            Exact::Remainder => w.op("Sub", &[a, w.op("Mul", &[w.op("Div", &[a, b]), b])]),
            Exact::Quotient => w.op("Div", &[a, b]),
            Exact::And | Exact::Or | Exact::Xor => w.op(&format!("Bitwise{function:?}"), &[a, b]),
        })
    }

    fn reduction(self) -> Option<Name> {
        let (w, x) = (self.w, *self.reads().first()?);
        let of_fold = |own: &Fold| match own.merge {
            Merge::Sum => Some("ReduceSum"),
            Merge::Product => Some("ReduceProd"),
            Merge::Max => Some("ReduceMax"),
            Merge::Min => Some("ReduceMin"),
            Merge::Last => None,
        };
        let over_axes = [
            self.get::<Sum>().map(|own| ("ReduceSum", &own.axes)),
            self.get::<Mean>().map(|own| ("ReduceMean", &own.axes)),
            self.get::<Max>().map(|own| ("ReduceMax", &own.axes)),
            self.get::<Min>().map(|own| ("ReduceMin", &own.axes)),
            self.get::<Fold>().and_then(|own| Some((of_fold(own)?, &own.axes))),
        ];
        if let Some((operator, axes)) = over_axes.into_iter().flatten().next() {
            return Some(if axes.is_empty() {
                x
            } else {
                w.with(operator, &[x, w.axes(axes)], [("keepdims", int(0))])
            });
        }
        let position = self
            .get::<ArgMax>()
            .map(|own| ("ArgMax", own.axis))
            .or(self.get::<ArgMin>().map(|own| ("ArgMin", own.axis)));
        let softmax = self
            .get::<Softmax>()
            .map(|own| ("Softmax", own.axis))
            .or(self.get::<LogSoftmax>().map(|own| ("LogSoftmax", own.axis)));
        let running = self
            .get::<CumulativeSum>()
            .map(|own| own.axis)
            .or(self.get::<RunningFold>().filter(|own| own.merge == Merge::Sum).map(|own| own.axis));
        position
            .map(|(operator, axis)| w.with(operator, &[x], [("axis", int(axis)), ("keepdims", int(0))]))
            .or(softmax.map(|(operator, axis)| w.with(operator, &[x], [("axis", int(axis))])))
            .or(running.map(|axis| w.op("CumSum", &[x, w.scalar(axis as i64)])))
    }

    fn indexing(self) -> Option<Name> {
        let (w, operands) = (self.w, self.reads());
        let along = [
            self.get::<Concat>().map(|own| ("Concat", own.axis)),
            self.get::<Gather>().map(|own| ("GatherElements", own.axis)),
            self.get::<IndexSelect>().map(|own| ("Gather", own.axis)),
        ];
        if let Some((operator, axis)) = along.into_iter().flatten().next() {
            return Some(w.with(operator, &operands, [("axis", int(axis))]));
        }
        if let Some(Scatter { axis, merge }) =
            self.get().copied().or(self.get::<ScatterAdd>().map(|own| Scatter { axis: own.axis, merge: Merge::Sum }))
        {
            let reduction = match merge {
                Merge::Sum => "add",
                Merge::Product => "mul",
                Merge::Max => "max",
                Merge::Min => "min",
                Merge::Last => "none",
            };
            return Some(w.with(
                "ScatterElements",
                &operands,
                [("axis", int(axis)), ("reduction", Attribute::Text(reduction))],
            ));
        }
        if let Some(Reverse { axes }) = self.get() {
            let each = |value: i64| w.integers(&vec![value; axes.len()]);
            return Some(if axes.is_empty() {
                operands[0]
            } else {
                w.op("Slice", &[operands[0], each(-1), each(i64::MIN), w.axes(axes), each(-1)])
            });
        }
        self.get::<Pad>()
            .map(|own| self.pad(own))
            .or(self.get::<Embedding>().map(|_| w.op("Gather", &[operands[1], operands[0]])))
    }

    fn pad(self, Pad { amounts, padding }: &Pad) -> Name {
        let (w, element) = (self.w, self.tensor("x").element());
        let amounts =
            w.axes(&Vec::from_iter([0, 1].into_iter().flat_map(|end| amounts.iter().map(move |own| own[end]))));
        let (mode, value) = match *padding {
            Padding::Constant(value) if element.is_float() => ("constant", w.scalar(value)),
            Padding::Constant(value) if element == ElementType::Bool => ("constant", w.scalar(value != 0.0)),
            Padding::Constant(value) => ("constant", w.scalar(value as i64)),
            Padding::Reflect => ("reflect", Writer::ABSENT),
            Padding::Replicate => ("edge", Writer::ABSENT),
        };
        w.with("Pad", &[self.input("x"), amounts, value], [("mode", Attribute::Text(mode))])
    }

    fn source(self) -> Option<Name> {
        let w = self.w;
        if let Some(ComputedSize { formula }) = self.get() {
            let size = Size::Computed(computed(w, formula, &self.sizes("sizes")));
            self.of.note_size(self.all("y")[0], 0, size);
            return Some(w.expand(w.scalar(0i64), &[size]));
        }
        let uniform = |like: Name, low: f32, high: f32| {
            w.with("RandomUniformLike", &[like], [("low", Attribute::Float(low)), ("high", Attribute::Float(high))])
        };
        if let Some(Draw { distribution }) = self.get() {
            let like = |value: f32| w.expand(w.scalar(value), &self.sizes("sizes"));
            return match distribution.resolved(&self.tensor("y").sizes()) {
                Rule::Constant(value) => Some(like(value)),
                Rule::Uniform { low, high } => Some(uniform(like(0.0), low, high)),
                Rule::Normal { mean, deviation } => Some(w.with(
                    "RandomNormalLike",
                    &[like(0.0)],
                    [("mean", Attribute::Float(mean)), ("scale", Attribute::Float(deviation))],
                )),
                _ => None,
            };
        }
        if self.is::<Sample>() {
            // The largest logit after Gumbel's noise has the probabilities of the softmax.
            let noise =
                w.op("Log", &[w.op("Neg", &[w.op("Log", &[uniform(self.input("logits"), f32::MIN_POSITIVE, 1.0)])])]);
            return Some(w.with(
                "ArgMax",
                &[w.op("Sub", &[self.input("logits"), noise])],
                [("axis", int(-1)), ("keepdims", int(0))],
            ));
        }
        match self.node.signature().name() {
            "arange" => Some(w.range(self.sizes("length")[0])),
            "count" => Some(w.number(w.product(&self.sizes("sizes")))),
            "read_state" => Some(self.input("state")),
            _ => self
                .get()
                .map(|ComputedNumber { formula }| w.number(Size::Computed(computed(w, formula, &self.sizes("sizes"))))),
        }
    }
}

/// A formula's value, as a tensor of one element.
fn computed(w: &Writer, formula: &Formula, sizes: &[Size]) -> Name {
    let all = |operator, formulas: &[Formula]| {
        w.op(operator, &Vec::from_iter(formulas.iter().map(|own| computed(w, own, sizes))))
    };
    let factor = |factor: &Factor| match factor {
        &Factor::Size(position) => w.shape(&sizes[position..=position]),
        Factor::Quotient(a, b) => {
            let (is_plain, [a, b]) =
                (a.is_never_negative() && b.is_never_negative(), [a, b].map(|own| computed(w, own, sizes)));
            w.op("Div", &[if is_plain { a } else { w.op("Sub", &[a, w.op("Mod", &[a, b])]) }, b])
        }
        Factor::Largest(formulas) => all("Max", formulas),
        Factor::Smallest(formulas) => all("Min", formulas),
    };
    let terms = formula.0.iter().map(|(factors, times)| {
        let number = (*times != 1 || factors.is_empty()).then(|| w.integers(&[*times]));
        factors.iter().map(factor).chain(number).reduce(|a, b| w.op("Mul", &[a, b])).expect("there is a factor")
    });
    terms.reduce(|a, b| w.op("Add", &[a, b])).unwrap_or_else(|| w.integers(&[0]))
}
