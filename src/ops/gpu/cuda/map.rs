//! Elementwise functions of floats, alone or in a chain. Each list of steps is compiled into kernels of its own.

use slotgrad_kernels::binary::{Binary, Operand};
use slotgrad_kernels::cuda::sources::MAP;
use slotgrad_kernels::unary::{Reads, Unary};

use super::*;
use crate::Result;
use crate::ops::fused::chain::Step;

pub(in crate::ops) struct Map {
    definitions: String,
    /// The kernels' `Constants`.
    constants: [u64; 8],
    count: usize,
}

/// The name of the kernels' `UnaryCode`, and the function's constants.
fn coded(function: Unary) -> (&'static str, f32, f32) {
    let plain = |name| (name, 0.0, 0.0);
    match function {
        Unary::Relu => plain("RELU"),
        Unary::Sigmoid => plain("SIGMOID"),
        Unary::Tanh => plain("TANH"),
        Unary::Exp => plain("EXP"),
        Unary::Log => plain("LOG"),
        Unary::Sqrt => plain("SQRT"),
        Unary::Rsqrt => plain("RSQRT"),
        Unary::Sin => plain("SIN"),
        Unary::Cos => plain("COS"),
        Unary::Abs => plain("ABS"),
        Unary::Neg => plain("NEG"),
        Unary::Gelu => plain("GELU"),
        Unary::GeluTanh => plain("GELU_TANH"),
        Unary::Silu => plain("SILU"),
        Unary::Elu { alpha } => ("ELU", alpha, 0.0),
        Unary::LeakyRelu { slope } => ("LEAKY_RELU", slope, 0.0),
        Unary::Softplus { beta, threshold } => ("SOFTPLUS", beta, threshold),
        Unary::Clamp { min, max } => ("CLAMP", min, max),
        Unary::Add(term) => ("PLUS", term, 0.0),
        Unary::Sub(term) => ("PLUS", -term, 0.0),
        Unary::Mul(factor) => ("TIMES", factor, 0.0),
        Unary::Div(divisor) => ("OVER", divisor, 0.0),
        Unary::Pow(exponent) => ("POWER", exponent, 0.0),
    }
}

impl Map {
    /// Some steps on so many elements. Backward is given all their inputs.
    pub fn new(steps: &[Step], count: usize) -> Self {
        let text = |step: &Step| match *step {
            Step::Unary(function) => format!("{{false, {}, -1, true}}", coded(function).0),
            Step::Binary { function, other, side } => {
                format!(
                    "{{true, {}, {}, {}}}",
                    function as u32,
                    other.map_or(-1, |other| other as i32),
                    side == Operand::Left
                )
            }
        };
        let constants = steps.iter().map(|step| match *step {
            Step::Unary(function) => floats(coded(function).1, coded(function).2),
            Step::Binary { .. } => 0,
        });
        let definitions = format!("#define STEPS {{{}}}\n", Vec::from_iter(steps.iter().map(text)).join(", "));
        Self { definitions, constants: joined(constants), count }
    }

    /// One function, whose backward is given what its derivative reads: the input, the output or nothing.
    pub fn unary(function: Unary, count: usize) -> Self {
        let mut own = Self::new(&[Step::Unary(function)], count);
        if function.reads() == Reads::Output {
            own.definitions += "#define SAVES_OUTPUT\n";
        }
        own
    }

    /// The function that changes nothing.
    pub fn identity(count: usize) -> Self {
        Self::unary(Unary::Add(0.0), count)
    }

    /// One function of two inputs. Backward needs only those that the wanted gradients depend on.
    pub fn binary(function: Binary, count: usize) -> Self {
        Self::new(&[Step::Binary { function, other: Some(1), side: Operand::Left }], count)
    }

    fn launch(&self, cuda: &Raw, name: &str, is_packed: bool, arguments: &[&dyn crate::cuda::Argument]) -> Result<()> {
        cuda.launch(cuda.variant(&MAP, &self.definitions, is_packed, name)?, cuda.packs(self.count), arguments)
    }

    fn are_packed(&self, inputs: &[Elements], other: Elements, targets: &[Out]) -> bool {
        let all = inputs.iter().chain([&other]).chain(targets.iter().map(|target| &target.values));
        are_packed(&Vec::from_iter(all.map(|own| own as &dyn Pointer)), &[self.count])
    }

    pub fn forward(&self, cuda: &Raw, inputs: &[Elements], y: Out) -> Result<()> {
        let all: [u64; 8] = joined(inputs.iter().flat_map(|input| input.words()));
        self.launch(cuda, "map", self.are_packed(inputs, y.values, &[]), &[&all, &self.constants, &y, &self.count])
    }

    /// Applies the steps to `y + bias + residual`, in place. The bias is a row of `width`.
    pub fn after_product(
        &self,
        cuda: &Raw,
        Epilogue { bias, residual, .. }: Epilogue,
        width: usize,
        y: Out,
    ) -> Result<()> {
        let is_packed = are_packed(&[&residual, &y], &[width]);
        self.launch(cuda, "epilogue", is_packed, &[&self.constants, &bias, &width, &residual, &y, &self.count])
    }

    /// `targets` are the gradients of the inputs.
    pub fn backward(&self, cuda: &Raw, saved: &[Elements], dy: Elements, targets: &[Out]) -> Result<()> {
        if !targets.iter().any(|target| target.is_wanted()) {
            return Ok(());
        }
        let inputs: [u64; 8] = joined(saved.iter().flat_map(|input| input.words()));
        let gradients: [u64; 8] = joined(targets.iter().flat_map(|target| target.words()));
        let is_packed = self.are_packed(saved, dy, targets);
        self.launch(cuda, "map_backward", is_packed, &[&inputs, &self.constants, &dy, &gradients, &self.count])
    }
}
