//! Elementwise functions of floats, alone or in a chain. Each list of steps is written out as a shader, from the formulas here.

use slotgrad_kernels::binary::{Binary, Operand};
use slotgrad_kernels::unary::{Reads, Unary};

use super::*;
use crate::ops::fused::chain::Step;

/// A function's value at `x`, and the gradient of `x` given that of the value `y`. Each reads only the one of `x` and `y` that its
/// operator saves. `k` has the constants that follow.
fn unary(function: Unary) -> (&'static str, &'static str, [f32; 2]) {
    let plain = |value, gradient| (value, gradient, [0.0; 2]);
    match function {
        Unary::Relu => plain("select(x, 0.0, is_less(x, 0.0))", "select(dy, 0.0, is_at_most(y, 0.0))"),
        Unary::Sigmoid => plain("sigmoid(x)", "dy * y * (1.0 - y)"),
        Unary::Tanh => plain("hyperbolic_tangent(x)", "dy * (1.0 - y * y)"),
        Unary::Exp => plain("exponential(x)", "dy * y"),
        Unary::Log => plain("logarithm(x)", "dy / x"),
        Unary::Sqrt => plain("root(x)", "dy / (2.0 * y)"),
        Unary::Rsqrt => plain("1.0 / root(x)", "-0.5 * dy * y * y * y"),
        Unary::Sin => plain("sine(x)", "dy * cosine(x)"),
        Unary::Cos => plain("cosine(x)", "-dy * sine(x)"),
        Unary::Abs => plain("abs(x)", "dy * signum(x)"),
        Unary::Neg => plain("-x", "-dy"),
        Unary::Gelu => plain("x * normal_cdf(x)", "dy * (normal_cdf(x) + x * 0.39894228 * exponential(-0.5 * x * x))"),
        Unary::GeluTanh => plain("x * gelu_gate(x)", "dy * gelu_tanh_slope(x)"),
        Unary::Silu => plain("x * sigmoid(x)", "dy * sigmoid(x) * (1.0 + x * sigmoid(-x))"),
        Unary::Elu { alpha } => (
            "select(k.x * exponential_less_one(x), x, x > 0.0)",
            "select(dy * k.x * exponential(x), dy, is_less(0.0, x))",
            [alpha, 0.0],
        ),
        Unary::LeakyRelu { slope } => {
            ("select(k.x * x, x, x > 0.0)", "select(dy * k.x, dy, is_less(0.0, x))", [slope, 0.0])
        }
        Unary::Softplus { beta, threshold } => (
            "select(softplus(k.x * x) / k.x, x, k.x * x > k.y)",
            "select(dy * sigmoid(k.x * x), dy, is_less(k.y, k.x * x))",
            [beta, threshold],
        ),
        Unary::Clamp { min, max } => {
            ("clamped(x, k.x, k.y)", "select(0.0, dy, is_at_most(k.x, x) && x <= k.y)", [min, max])
        }
        Unary::Add(term) => ("x + k.x", "dy", [term, 0.0]),
        Unary::Sub(term) => ("x + k.x", "dy", [-term, 0.0]),
        Unary::Mul(factor) => ("x * k.x", "dy * k.x", [factor, 0.0]),
        Unary::Div(divisor) => ("x / k.x", "dy / k.x", [divisor, 0.0]),
        Unary::Pow(exponent) => {
            ("power(x, k.x)", "select(dy * k.x * power(x, k.x - 1.0), 0.0, k.x == 0.0)", [exponent, 0.0])
        }
    }
}

/// A function of `a` and `b`, and their two gradients.
fn binary(function: Binary) -> [&'static str; 2] {
    match function {
        Binary::Add => ["a + b", "vec2f(dy)"],
        Binary::Sub => ["a - b", "vec2f(dy, -dy)"],
        Binary::Mul => ["a * b", "dy * vec2f(b, a)"],
        Binary::Div => ["a / b", "vec2f(dy / b, -dy * (a / b / b))"],
        Binary::Maximum => [
            "select(b, a, is_nan(a) || is_less(b, a))",
            "select(vec2f(select(dy, 0.5 * dy, is_equal(a, b))), vec2f(), vec2(is_less(a, b), is_less(b, a)))",
        ],
        Binary::Minimum => [
            "select(b, a, is_nan(a) || is_less(a, b))",
            "select(vec2f(select(dy, 0.5 * dy, is_equal(a, b))), vec2f(), vec2(is_less(b, a), is_less(a, b)))",
        ],
        Binary::Pow => [
            "power(a, b)",
            "select(dy * vec2f(b * power(a, b - 1.0), power(a, b) * logarithm(a)), vec2f(), vec2(is_equal(b, 0.0), is_equal(a, 0.0) && b >= 0.0))",
        ],
    }
}

const INPUTS: [&str; 4] = ["input0", "input1", "input2", "input3"];
const GRADIENTS: [&str; 4] = ["gradient0", "gradient1", "gradient2", "gradient3"];

pub(in crate::ops) struct Map {
    /// The sources of both passes. Constants are given to them, so that chains which differ only in those share a shader.
    forward: String,
    backward: String,
    constants: Vec<[u32; 4]>,
    inputs: usize,
}

impl Map {
    /// Backward is given all inputs.
    pub fn new(steps: &[Step]) -> Self {
        Self::written(steps, false)
    }

    /// One function, whose backward is given what its derivative reads: the input, the output or nothing.
    pub fn unary(function: Unary) -> Self {
        Self::written(&[Step::Unary(function)], function.reads() == Reads::Output)
    }

    /// One function of two inputs. Backward needs only those that the wanted gradients depend on.
    pub fn binary(function: Binary) -> Self {
        Self::new(&[Step::Binary { function, other: Some(1), side: Operand::Left }])
    }

    /// `values` holds the result so far before each step, and `seed` the gradient of the result after it.
    fn written(steps: &[Step], saves_output: bool) -> Self {
        let (mut ahead, mut back, mut constants, mut inputs) = (String::new(), String::new(), Vec::new(), 1);
        for (at, step) in steps.iter().enumerate() {
            let (own, next) = (format!("values[{at}]"), format!("values[{}]", at + 1));
            let (operands, value, gradient, settings) = match *step {
                Step::Unary(function) => {
                    let (value, gradient, settings) = unary(function);
                    let operands = format!("let x = {own}; let k = bitcast<vec4f>(given.constants[{at}]);");
                    (
                        operands,
                        value,
                        format!("let y = {}; seed = {gradient};", if saves_output { &own } else { &next }),
                        settings,
                    )
                }
                Step::Binary { function, other, side } => {
                    let (operand, sum) = other.map_or((own.clone(), "seed".to_owned()), |other| {
                        (format!("inputs[{other}]"), format!("sums[{other}]"))
                    });
                    let ([value, gradients], [first, second]) =
                        (binary(function), if side == Operand::Left { ["x", "y"] } else { ["y", "x"] });
                    let [a, b] = if side == Operand::Left { [&own, &operand] } else { [&operand, &own] };
                    inputs = inputs.max(other.unwrap_or(0) + 1);
                    let gradient = format!("let both = {gradients}; seed = both.{first}; {sum} += both.{second};");
                    (format!("let a = {a}; let b = {b};"), value, gradient, [0.0; 2])
                }
            };
            ahead += &format!("    {{ {operands} {next} = {value}; }}\n");
            back.insert_str(0, &format!("    {{ {operands} let dy = seed; {gradient} }}\n"));
            constants.push([settings[0].to_bits(), settings[1].to_bits(), 0, 0]);
        }
        let (loads, count) =
            (Vec::from_iter(INPUTS[..inputs].iter().map(|name| format!("{name}(i)"))).join(", "), steps.len());
        let start = format!(
            "(i: u32) {{\n    let inputs = array({loads});\n    var values: array<f32, {}>;\n    values[0] = inputs[0];\n{ahead}",
            count + 1
        );
        let stores = String::from_iter((0..inputs).map(|at| format!("    set_{}(i, sums[{at}]);\n", GRADIENTS[at])));
        Self {
            forward: format!("fn map{start}    set_result(i, values[{count}]);\n}}\n"),
            backward: format!(
                "fn map_backward{start}    var seed = seeds(i);\n    var sums: array<f32, {inputs}>;\n{back}    sums[0] += seed;\n{stores}}}\n"
            ),
            constants,
            inputs,
        }
    }

    /// The function `activated` of a product's epilogue, and its constants.
    pub fn activation(function: Unary) -> (String, [u32; 4]) {
        let (value, _, [first, second]) = unary(function);
        let source =
            format!("fn activated(x: f32) -> f32 {{ let k = bitcast<vec4f>(given.constants[0]); return {value}; }}\n");
        (source, [first.to_bits(), second.to_bits(), 0, 0])
    }

    fn reading<'a>(&self, kernel: Dispatch<'a>, inputs: &[Bound]) -> Dispatch<'a> {
        let kernel = kernel.words("constants", self.constants.iter().copied());
        (0..self.inputs).fold(kernel, |own, at| own.read(INPUTS[at], inputs.get(at).copied()))
    }

    pub fn forward(&self, wgpu: &Wgpu, inputs: &[Bound], y: Bound) -> Result<()> {
        self.reading(wgpu.kernel("map").with(&self.forward), inputs).write("result", y).run(y.count())
    }

    /// `targets` are the gradients of the inputs.
    pub fn backward(&self, wgpu: &Wgpu, saved: &[Bound], dy: Bound, targets: &[Bound]) -> Result<()> {
        let own = self.reading(wgpu.kernel("map_backward").with(&self.backward), saved).read("seeds", dy);
        let own = (0..self.inputs).fold(own, |own, at| own.write(GRADIENTS[at], targets.get(at).copied()));
        own.run(targets.iter().map(|target| target.count()).max().unwrap_or(0))
    }
}
