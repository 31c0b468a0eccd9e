//! A run of elementwise operators, in one pass over memory.
//!
//! Each block of elements goes through all steps while it is in the first-level cache. Backward keeps only the inputs,
//! and computes the values between them again, a block at a time.

use slotgrad_kernels::Engine;
use slotgrad_kernels::binary::{Binary, Operand};
use slotgrad_kernels::unary::{Reads, Unary};

use crate::ops::arithmetic;
use crate::ops::support::*;
use crate::task::{Member, Store, Value};

const MAX_STEPS: usize = 8;
const MAX_INPUTS: usize = 4;
const BLOCK: usize = 512;
/// The elements that a thread takes at a time.
const PIECE: usize = 32 * BLOCK;

/// One operator, applied to the result so far, which starts as the first input.
#[derive(Clone, Copy, Debug)]
pub(in crate::ops) enum Step {
    Unary(Unary),
    /// With this input, or with itself if there is none. The result so far is the operand `side`.
    Binary {
        function: Binary,
        other: Option<usize>,
        side: Operand,
    },
}

#[derive(Clone, Serialize, Deserialize)]
struct Chain {
    #[serde(serialize_with = "super::described", skip_deserializing)]
    steps: Vec<Step>,
}

#[operator(Chain, name = "fused_chain", rules)]
struct ChainCall<S: Shape, E: Float> {
    #[input(saved)]
    inputs: Vec<Tensor<S, E>>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for Chain {
    fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
        rule(pair)
    }

    fn is_total(&self) -> bool {
        self.steps.iter().all(|step| match step {
            Step::Unary(function) => super::is_total(*function),
            Step::Binary { function, .. } => matches!(function, Binary::Add | Binary::Sub | Binary::Mul),
        })
    }

    fn is_cheap(&self) -> bool {
        true
    }
}

/// Appends the second operator to the first, unless backward would then keep more tensors than it does now.
pub(super) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    let (first, second, mut kept) = (pair.first(), pair.second(), Vec::new());
    let (mut steps, mut inputs) = match first.operator::<Chain>() {
        Some(chain) => (chain.steps.clone(), Vec::from_iter(first.values("inputs").inspect(|&input| kept.push(input)))),
        None => {
            let start = first.value("x").or(first.value("a"))?;
            let mut inputs = vec![start];
            (vec![step(pair, first, start, &mut inputs, &mut kept)?], inputs)
        }
    };
    steps.push(step(pair, second, pair.link(), &mut inputs, &mut kept)?);
    let y = second.value("y")?;
    let distinct = kept.iter().enumerate().filter(|&(at, value)| *value != y && !kept[..at].contains(value)).count();
    let is_worth_it = !pair.needs_grad(y) || inputs.len() <= distinct;
    (is_worth_it && steps.len() <= MAX_STEPS && inputs.len() <= MAX_INPUTS)
        .then(|| Fused::new(Chain { steps }).bind("inputs", inputs).bind("y", [y]))
}

/// `member` as a step after `so_far`. Adds its other operand to `inputs`, and what its backward reads to `kept`.
fn step(
    pair: &Pair<'_>,
    member: Member<'_>,
    so_far: Value,
    inputs: &mut Vec<Value>,
    kept: &mut Vec<Value>,
) -> Option<Step> {
    if let Some(function) = super::function_of(member) {
        match function.reads() {
            Reads::Input => kept.push(so_far),
            Reads::Output if function != Unary::Relu => kept.extend(member.value("y")),
            _ => {}
        }
        return Some(Step::Unary(function));
    }
    let (function, operands) = (arithmetic::function_of(member)?, [member.value("a")?, member.value("b")?]);
    for (side, _) in
        [Operand::Left, Operand::Right].into_iter().zip(operands).filter(|(_, value)| pair.needs_grad(*value))
    {
        kept.extend(
            operands.into_iter().zip(function.reads(side)).filter_map(|(value, is_read)| is_read.then_some(value)),
        );
    }
    let (side, other) =
        if operands[0] == so_far { (Operand::Left, operands[1]) } else { (Operand::Right, operands[0]) };
    let other = (other != so_far).then(|| {
        inputs.iter().position(|&input| input == other).unwrap_or_else(|| {
            inputs.push(other);
            inputs.len() - 1
        })
    });
    Some(Step::Binary { function, other, side })
}

type Inputs<'a> = [&'a [f32]; MAX_INPUTS];

fn block_of(inputs: Inputs<'_>, start: usize, len: usize) -> Inputs<'_> {
    inputs.map(|input| input.get(start..start + len).unwrap_or_default())
}

impl Step {
    /// Without `x`, `y` holds the result so far.
    fn forward(self, engine: &Engine, inputs: Inputs<'_>, x: Option<&[f32]>, y: &mut [f32]) {
        match self {
            Self::Unary(function) => function.forward(engine, x, y),
            Self::Binary { function, other, side } => {
                let (a, b) = ordered(side, x, other.map(|other| inputs[other]).or(x));
                function.forward(engine, a, b, y);
            }
        }
    }
}

/// The result so far and the other operand, as the left and the right one.
fn ordered<T>(side: Operand, so_far: T, other: T) -> (T, T) {
    if side == Operand::Left { (so_far, other) } else { (other, so_far) }
}

impl Kernel for Chain {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        share_order(s.inputs.iter_mut().chain([s.y]));
        Ok(op.clone())
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let inputs = std::array::from_fn(|input| t.inputs.read(input).unwrap_or_default());
        cpu.parallel_chunks(t.y.overwrite(), PIECE, |piece, y| {
            for (block, y) in y.chunks_mut(BLOCK).enumerate() {
                let inputs = block_of(inputs, piece * PIECE + block * BLOCK, y.len());
                for (at, step) in self.steps.iter().enumerate() {
                    step.forward(cpu.engine(), inputs, (at == 0).then_some(inputs[0]), y);
                }
            }
        });
        Ok(())
    }
}

impl BackwardKernel for Chain {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (inputs, dy) = (std::array::from_fn(|input| t.inputs.read(input).unwrap_or_default()), t.y.grad());
        let mut views: [_; MAX_INPUTS] = std::array::from_fn(|_| t.inputs.next());
        let targets = views.each_mut().map(|view| view.as_mut()?.grad_target());
        let stores = targets.each_ref().map(|target| target.as_ref().map_or(Store::Add, |target| target.store));
        let gradients = targets.map(|target| (target.map(|target| target.values).unwrap_or_default(), PIECE));
        cpu.engine().parallel_chunks_of(gradients, |piece, mut gradients| {
            let mut values = [[0.0; BLOCK]; MAX_STEPS + 1];
            let dy = &dy[piece * PIECE..dy.len().min((piece + 1) * PIECE)];
            for (dy, start) in dy.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
                let mut stores = stores.into_iter();
                let sums = gradients.each_mut().map(|gradient| {
                    let store = stores.next()?;
                    Some(Target { values: gradient.get_mut(start..start + dy.len())?, store }.into_sum())
                });
                self.backward_block(
                    cpu.engine(),
                    block_of(inputs, piece * PIECE + start, dy.len()),
                    &mut values,
                    dy,
                    sums,
                );
            }
        });
        Ok(())
    }
}

impl Chain {
    /// Adds to each of `sums` that is there. `values` is room for the result before and after each step.
    fn backward_block(
        &self,
        engine: &Engine,
        inputs: Inputs<'_>,
        values: &mut [[f32; BLOCK]],
        dy: &[f32],
        mut sums: [Option<&mut [f32]>; MAX_INPUTS],
    ) {
        let len = dy.len();
        values[0][..len].copy_from_slice(inputs[0]);
        for (at, step) in self.steps.iter().enumerate() {
            let (before, after) = values.split_at_mut(at + 1);
            step.forward(engine, inputs, Some(&before[at][..len]), &mut after[0][..len]);
        }
        let [mut later, mut earlier, mut twin] = [[0.0; BLOCK]; 3];
        let (mut later, mut earlier, twin) = (&mut later[..len], &mut earlier[..len], &mut twin[..len]);
        later.copy_from_slice(dy);
        for (at, step) in self.steps.iter().enumerate().rev() {
            let (x, y, dx) = (&values[at][..len], &values[at + 1][..len], Target::overwrite(earlier));
            match *step {
                Step::Unary(function) => {
                    function.backward(engine, if function.reads() == Reads::Output { y } else { x }, Some(later), dx)
                }
                Step::Binary { function, other: Some(other), side } => {
                    let (a, b) = ordered(side, x, inputs[other]);
                    let (da, db) = ordered(side, Some(dx), sums[other].as_deref_mut().map(Target::add));
                    function.backward(engine, a, b, later, da, db);
                }
                Step::Binary { function, other: None, .. } => {
                    function.backward(engine, x, x, later, Some(dx), Some(Target::overwrite(twin)));
                    Binary::Add.forward(engine, None, Some(twin), earlier);
                }
            }
            std::mem::swap(&mut later, &mut earlier);
        }
        if let Some(sum) = &mut sums[0] {
            Binary::Add.forward(engine, None, Some(later), sum);
        }
    }
}

cuda_kernel!([Chain] {
    init(op, s, _) -> Map {
        let map = Map::new(&op.steps, s.y.count());
        s.inputs.iter_mut().chain([&mut *s.y]).for_each(SlotSetup::take_as_stored);
        share_order(s.inputs.iter_mut().chain([s.y]));
        map
    }
    forward(map, t, cuda) { map.forward(cuda, &Vec::from_iter(t.inputs.map(|input| input.floats())), t.y.out()) }
    backward(map, t, cuda) {
        let (inputs, targets): (Vec<_>, Vec<_>) = t.inputs.map(|mut input| (input.floats(), input.grad_out())).unzip();
        map.backward(cuda, &inputs, t.y.grad_floats(), &targets)
    }
});

wgpu_kernel!([Chain] {
    init(op, s, _) -> Map {
        share_order(s.inputs.iter_mut().chain([s.y]));
        Map::new(&op.steps)
    }
    forward(map, t, wgpu) { map.forward(wgpu, &Vec::from_iter(t.inputs.map(|input| input.values())), t.y.out()) }
    backward(map, t, wgpu) {
        let (inputs, targets): (Vec<_>, Vec<_>) = t.inputs.map(|mut input| (input.values(), input.grad_out())).unzip();
        map.backward(wgpu, &inputs, t.y.seeds(), &targets)
    }
});
