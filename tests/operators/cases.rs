//! At least one valid call of each operator, from which the other tests start.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_json::Value;
use slotgrad::check::Operand;
use slotgrad::task::{DynOperator, Role};
use slotgrad::{AnyTensor, ElementType, GraphBuilder, Init, Registry, Result, Tensor, axis::AnyShape};

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::builtin);

/// Each line has an operator, its attributes, and what stands in its slots.
///
/// `x:2,3` is a normal tensor of these sizes. Before the sizes, `+` asks for values well inside `(0, 1)`, `-` for
/// negative ones, `#` for the indices 0 and 1, and `?` for a mask.
///
/// An operator without attributes whose slots all take a `3,7` tensor needs no line.
///
/// Saved graphs spell names, attributes and slots in this way, so a line that has been released must stay valid.
const TABLE: &str = r#"
add | null | a:2,3 b:2,3
sub | null | a:2,3 b:2,3
mul | null | a:2,3 b:2,3
div | null | a:2,3 b:+2,3
pow | null | a:+2,3 b:2,3
maximum | null | a:2,3 b:2,3
minimum | null | a:2,3 b:2,3
relu | null | x:3,7
sigmoid | null | x:3,7
tanh | null | x:3,7
exp | null | x:3,7
log | null | x:+3,7
sqrt | null | x:+3,7
rsqrt | null | x:+3,7
sin | null | x:3,7
cos | null | x:3,7
abs | null | x:3,7
neg | null | x:3,7
repartition | {"axis": 1} | x:3,7
combine | null | x:3,7
replicate | null | x:3,7
reduction | null | x:3,7
gelu | null | x:3,7
gelu_tanh | null | x:3,7
silu | null | x:3,7
elu | {"alpha": 0.7} | x:3,7
leaky_relu | {"slope": 0.2} | x:3,7
softplus | {"beta": 1.5} | x:3,7
clamp | {"min": -0.5, "max": 0.8} | x:3,7
add_scalar | {"value": 1.5} | x:3,7
sub_scalar | {"value": 1.5} | x:3,7
mul_scalar | {"value": 1.5} | x:3,7
div_scalar | {"value": 1.5} | x:3,7
pow_scalar | {"value": 1.5} | x:+3,7
greater | null | a:2,3 b:2,3
less | null | a:#2,3 b:#2,3
greater_or_equal | null | a:2,3 b:2,3
less_or_equal | null | a:2,3 b:2,3
equal | null | a:#2,3 b:#2,3
not_equal | null | a:2,3 b:2,3
and | null | a:?2,3 b:?2,3
or | null | a:?2,3 b:?2,3
not | null | x:?2,3
select | null | mask:?2,3 a:2,3 b:2,3
cast | {"to": "f32"} | x:2,3
refuse_nan | null | x:2,3
rename | null | x:2,3
detach | null | x:2,3
reshape | null | x:2,3,4 to:4,2,3
flatten | {"first": 1, "last": 2} | x:2,3,4
unflatten | {"axis": 1} | x:4,6 outer:2
permute | {"order": [2, 0, 1]} | x:2,3,4
broadcast | {"axes": [2, 0]} | x:3,1 to:2,4,3
slice | {"axis": 1, "start": 1} | x:3,5 length:2
trim | {"axis": 1, "start": 1, "end": 2} | x:3,5
trim | {"axis": 0, "start": -2, "end": 0} | x:3,5
check_range | {"kind": "Cache", "bound": 2} | x:#2,3
split | {"axis": 1, "sizes": [2, 3]} | x:4,5
concat | {"axis": 1} | parts:2,3,4 parts:2,1,4 parts:2,5,4
reverse | {"axes": [0, 2]} | x:2,3,4
pad | {"amounts": [[1, 0], [0, 0], [2, 3]], "padding": {"constant": 0.5}} | x:2,3,4
pad | {"amounts": [[1, 0], [0, 0], [2, 3]], "padding": "reflect"} | x:2,3,4
pad | {"amounts": [[1, 0], [0, 0], [2, 3]], "padding": "replicate"} | x:2,3,4
sum | {"axes": [0, 2]} | x:2,3,4
mean | {"axes": [1]} | x:2,3,4
max | {"axes": [0, 2]} | x:2,3,4
min | {"axes": [1]} | x:2,3,4
argmax | {"axis": 1} | x:2,3,4
argmin | {"axis": 2} | x:2,3,4
top_k | {"axis": 1} | x:3,5,4 k:2
cumulative_sum | {"axis": 1} | x:2,3,4
gather | {"axis": 1} | x:3,2,4 indices:#3,5,4
scatter_add | {"axis": 1} | x:3,2,4 indices:#3,5,4 values:3,5,4
index_select | {"axis": 1} | x:3,2,4 indices:#5
scatter | {"axis": 1, "merge": "last"} | x:3,2,4 indices:#3,5,4 values:3,5,4
scatter | {"axis": 1, "merge": "max"} | x:3,2,4 indices:#3,5,4 values:3,5,4
fold | {"axes": [0, 2], "merge": "product"} | x:2,4,3
running_fold | {"axis": 1, "merge": "product"} | x:2,5,3
special_function | "atanh" | x:+3,7
special_function | "asinh" | x:3,7
rounding | "floor" | x:3,7
exact_arithmetic | "remainder" | a:2,3 b:+2,3
computed_size | {"formula": [[[], 1], [[{"size": 0}, {"size": 1}], 2]]} | sizes:2,3
computed_number | {"formula": [[[{"quotient": [[[[{"size": 1}], 1]], [[[], 2]]]}], -1]]} | sizes:2,3
assume | {"formula": [[[{"size": 0}], 1]]} | x:2,3 sizes:4
fourier | null | real:2,5 imaginary:2,5
cholesky | null | x:+3,1,1
solve_triangular | {"upper": true} | a:+2,3,3 b:2,3,4
one_hot | null | indices:#2,3 classes:4
embedding | null | ids:#2,3 table:4,5
embedding_bag | {"mean": true} | ids:#2,3 table:4,5
arange | null | length:5
count | null | sizes:2,3
draw | {"distribution": {"normal": {"mean": 1.0, "deviation": 2.0}}} | sizes:2,3
sample | null | logits:2,3
dropout | {"probability": 0.3} | x:3,7
linear | null | x:2,3,4 weight:5,4 bias:5
matmul | null | a:2,3,4 b:2,4,5
conv2d | {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "groups": 2} | x:3,4,5,7 weight:6,2,3,2 bias:6
conv2d | {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "groups": 1} | x:2,4,5,7 weight:6,4,3,3
conv_transpose2d | {"stride": [2, 1], "padding": [1, 0], "output_padding": [1, 0], "dilation": [1, 2]} | x:2,4,5,7 weight:4,6,3,2 bias:6
conv_transpose2d | {"stride": [1, 3], "groups": 2} | x:2,4,5,7 weight:4,3,1,2
max_pool2d | {"size": [3, 2], "stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "ceil_mode": true} | x:2,3,6,5
avg_pool2d | {"size": [3, 2], "stride": [2, 1], "padding": [1, 0], "ceil_mode": true, "count_padding": false} | x:2,3,6,5
adaptive_max_pool2d | null | x:2,3,6,5 to:4,7
adaptive_avg_pool2d | null | x:2,3,6,5 to:4,7
resize_nearest | null | x:2,3,6,5 to:4,7
resize_bilinear | {"align_corners": false} | x:2,3,6,5 to:4,7
resize_bilinear | {"align_corners": true} | x:2,3,6,5 to:4,7
softmax | {"axis": 1} | x:2,3,4
log_softmax | {"axis": 2} | x:2,3,4
layer_norm | {"eps": 0.01} | x:2,3,7 weight:7 bias:7
rms_norm | {"eps": 0.01} | x:2,3,7 weight:7
group_norm | {"axis": 1, "groups": 2, "eps": 0.01} | x:3,6,5 weight:6 bias:6
batch_norm | {"axis": 1, "eps": 0.01, "momentum": 0.2} | x:2,3,5 weight:3 bias:3 running_mean:3 running_variance:+3
batch_norm | {"axis": 0, "mode": "evaluation"} | x:3,4 weight:3 running_mean:3 running_variance:+3
rotate | null | x:2,3,8 cosines:2,3,4 sines:2,3,4
attention | {"causal": true, "dropout": 0.2} | q:3,4,5,7 k:3,2,6,7 v:3,2,6,8
attention | {"scale": 0.3} | q:2,3,4,6 k:2,3,5,6 v:2,3,5,7 mask:?2,3,4,5 bias:2,3,4,5
cached_attention | {} | q:2,4,3,5 k:2,2,3,5 v:2,2,3,7 first:# keys:2,2,6,5 values:2,2,6,7 held:2,6
cached_attention | {"scale": 0.3} | q:2,3,1,5 k:2,3,1,5 v:2,3,1,7 first:# keys:2,3,4,5 values:2,3,4,7 held:2,4 mask:?2,3,1,4 bias:2,3,1,4
remember_tokens | null | held:2,6 first:# is_token:+2,3
lstm | {"reverse": false} | gates:2,5,12 weight:12,3 bias:12 initial_hidden:2,3 initial_cell:2,3
lstm | {"reverse": true} | gates:2,5,12 weight:12,3 lengths:#2
gru | {"reverse": true} | gates:2,5,9 weight:9,3 bias:9 initial_hidden:2,3
gru | {"reverse": false} | gates:2,5,9 weight:9,3 initial_hidden:2,3 lengths:#2
cross_entropy | {"ignored": 1, "smoothing": 0.1} | logits:2,3,4 labels:#2,3 class_weights:+4
cross_entropy | {"reduction": "none"} | logits:3,4 labels:#3
soft_cross_entropy | {"smoothing": 0.1} | logits:3,4 probabilities:+3,4 class_weights:+4
mse_loss | {"reduction": "mean"} | x:2,3 target:2,3
l1_loss | {"reduction": "sum"} | x:2,3 target:2,3
huber_loss | {"delta": 0.7, "reduction": "none"} | x:2,3 target:2,3
binary_cross_entropy | {} | x:+2,3 target:+2,3
binary_cross_entropy_with_logits | {} | x:2,3 target:+2,3
kl_divergence | {} | x:-2,3 target:+2,3
"#;

/// The same for the operators that change states, or that only an update has.
const UPDATES: &str = r#"
read_state | null | state:3,7
assign_state | null | state:3,7 x:3,7
gradient_norm | "OfGradient" | gradient:3,7
clip_scale | null | norms:+ scale:+ max_norm:+ largest:+
scale_gradient | null | gradient:3,7 scale:+ limit:+
sgd | {"rate": 0, "momentum": 0, "dampening": 0, "nesterov": false, "weight_decay": 0} | STEP
sgd | {"rate": 0, "momentum": 0.9, "dampening": 0.3, "nesterov": false, "weight_decay": 0.1} | STEP velocity:3,7
sgd | {"rate": 0, "momentum": 0.8, "dampening": 0, "nesterov": true, "weight_decay": 0} | STEP velocity:3,7
adam | {"rate": 0, "beta1": 0.8, "beta2": 0.95, "eps": 0.01, "weight_decay": 0.1} | STEP mean:3,7 square:3,7
adamw | {"rate": 0, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1} | STEP mean:3,7 square:3,7
rmsprop | {"rate": 0, "alpha": 0.99, "eps": 1e-8, "momentum": 0, "centered": false, "weight_decay": 0} | STEP square:3,7
rmsprop | {"rate": 0, "alpha": 0.9, "eps": 0.1, "momentum": 0.8, "centered": true, "weight_decay": 0.1} | STEP square:3,7 mean:3,7 velocity:3,7
adagrad | {"rate": 0, "rate_decay": 0.2, "eps": 0.01, "weight_decay": 0.1} | STEP sum:3,7
"#;

/// The slots that all optimizers have.
const STEP: &str = "weight:3,7 count:# gradient:3,7 rate:+ scale:+ limit:+";

#[derive(Clone, Debug)]
pub struct Case {
    pub operator: &'static str,
    pub attributes: Value,
    pub arguments: Vec<Argument>,
}

#[derive(Clone, Debug)]
pub struct Argument {
    pub slot: &'static str,
    kind: Kind,
    pub sizes: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Normal,
    Share,
    Negative,
    Indices,
    Mask,
    Sizes,
    State,
    Count,
}

/// The cases of the operators that a model can have.
pub fn all() -> Vec<Case> {
    let (mut cases, updates) = (parse(TABLE), updates());
    for signature in REGISTRY.signatures() {
        if cases.iter().chain(&updates).all(|case| case.operator != signature.name()) {
            let slots = signature.slots().iter().filter(|slot| slot.role() == Role::Input);
            let arguments = slots.map(|slot| Argument { slot: slot.name(), kind: Kind::Normal, sizes: vec![3, 7] });
            cases.push(Case { operator: signature.name(), attributes: Value::Null, arguments: arguments.collect() });
        }
    }
    cases
}

pub fn updates() -> Vec<Case> {
    parse(UPDATES)
}

pub fn parse(table: &'static str) -> Vec<Case> {
    let case = |line: &'static str| {
        let [operator, attributes, arguments] = line.split(" | ").collect::<Vec<_>>()[..] else {
            panic!("`{line}` needs three parts")
        };
        let slots = REGISTRY.signature(operator).expect("the operator exists").slots();
        let argument = |word: &'static str| {
            let (slot, contents) = word.split_once(':').expect("an argument names its slot");
            let kind =
                match (slots.iter().find(|own| own.name() == slot).expect("the slot exists").role(), &contents[..1]) {
                    (Role::Size, _) => Kind::Sizes,
                    (Role::State, "#") => Kind::Count,
                    (Role::State, _) => Kind::State,
                    (_, "+") => Kind::Share,
                    (_, "-") => Kind::Negative,
                    (_, "#") => Kind::Indices,
                    (_, "?") => Kind::Mask,
                    _ => Kind::Normal,
                };
            let sizes = contents
                .trim_start_matches(['+', '-', '#', '?'])
                .split_terminator(',')
                .map(|size| size.parse().expect("a size"));
            Argument { slot, kind, sizes: sizes.collect() }
        };
        let attributes = serde_json::from_str(attributes).expect("the attributes are JSON");
        let words = arguments.split(' ').flat_map(|word| if word == "STEP" { STEP } else { word }.split(' '));
        Case { operator, attributes, arguments: words.map(argument).collect() }
    };
    table.trim().lines().map(case).collect()
}

impl Argument {
    fn mask(&self) -> Vec<bool> {
        (0..self.sizes.iter().product()).map(|position: usize| position % 3 != 1).collect()
    }

    fn indices(&self) -> Vec<i64> {
        self.mask().into_iter().map(i64::from).collect()
    }

    pub fn operand(&self) -> Operand {
        let sizes = self.sizes.clone();
        match self.kind {
            Kind::Normal => Operand::normal(sizes),
            Kind::Share | Kind::State => Operand::uniform(sizes, 0.2, 0.8),
            Kind::Negative => Operand::uniform(sizes, -3.0, -0.2),
            Kind::Indices => Operand::constant(sizes, &self.indices()),
            Kind::Mask => Operand::constant(sizes, &self.mask()),
            Kind::Sizes => Operand::sizes(sizes),
            Kind::Count => Operand::values(sizes, &[2.0]),
        }
    }

    /// The same with few different values, so that there are ties, and values on the kinks and at the ends of ranges.
    pub fn coarse_operand(&self, salt: usize) -> Operand {
        let choices: &[f32] = match self.kind {
            Kind::Normal => &[-1.0, -0.5, 0.0, 0.0, 0.5, 0.8, 1.5],
            Kind::Share => &[0.25, 0.5, 1.0],
            _ => return self.operand(),
        };
        let stream = slotgrad_kernels::random::Stream::new(salt as u64);
        let choose = |position| choices[stream.bits(position as u64) as usize % choices.len()];
        Operand::values(self.sizes.clone(), &Vec::from_iter((0..self.sizes.iter().product::<usize>()).map(choose)))
    }

    pub fn is_small(&self) -> bool {
        self.sizes.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1))) <= 1 << 14
    }

    /// Floats are weights. Indices and masks are constants, unless they are too large to hold.
    fn tensor<'g>(&self, g: &'g GraphBuilder, name: String, weights: &mut Vec<Tensor<'g, AnyShape>>) -> AnyTensor<'g> {
        let sizes = &self.sizes[..];
        let mut weight = |init| {
            weights.push(g.weight(&name, sizes, init));
            weights[weights.len() - 1].erase()
        };
        match self.kind {
            Kind::Normal | Kind::Sizes => weight(Init::normal(0.0, 1.0)),
            Kind::Share => weight(Init::uniform(0.2, 0.8)),
            Kind::Negative => weight(Init::uniform(-3.0, -0.2)),
            Kind::State | Kind::Count => g.state(name, sizes, Init::uniform(0.2, 0.8)).into(),
            Kind::Indices if self.is_small() => g.constant(sizes, &self.indices()).erase(),
            Kind::Mask if self.is_small() => g.constant(sizes, &self.mask()).erase(),
            Kind::Indices => g.index_input(name, sizes).1.erase(),
            Kind::Mask => g.mask_input(name, sizes).1.erase(),
        }
    }
}

pub fn cast(tensor: AnyTensor<'_>, to: ElementType) -> AnyTensor<'_> {
    let cast = REGISTRY.operator("cast", &format!(r#"{{"to": "{to}"}}"#)).unwrap();
    tensor.graph().apply(cast).bind("x", tensor).finish().get("y")
}

impl Case {
    /// Gives every axis of the size `old` the size `new`, which keeps tied sizes tied.
    pub fn resize(&mut self, old: usize, new: usize) {
        let sizes = self.arguments.iter_mut().flat_map(|argument| &mut argument.sizes);
        sizes.filter(|size| **size == old).for_each(|size| *size = new);
    }

    /// This case with each of its sizes replaced by each of `replacements`. Some of those are no valid calls.
    pub fn resized(&self, replacements: &[usize]) -> Vec<Self> {
        let sizes = BTreeSet::from_iter(self.arguments.iter().flat_map(|argument| argument.sizes.clone()));
        let changed =
            sizes.into_iter().flat_map(|old| replacements.iter().map(move |&new| (old, new))).map(|(old, new)| {
                let mut case = self.clone();
                case.resize(old, new);
                case
            });
        changed.collect()
    }

    pub fn load(&self, registry: &Registry) -> Result<DynOperator> {
        registry.operator(self.operator, &self.attributes.to_string())
    }

    /// Calls the operator, and marks its results as outputs of `f32`. Each tensor passes through `convert` first, unless
    /// its slot takes one element type only. Gives the weights among the operands, and the results.
    pub fn declare<'g>(
        &self,
        g: &'g GraphBuilder,
        operator: DynOperator,
        convert: impl Fn(AnyTensor<'g>) -> AnyTensor<'g>,
    ) -> [Vec<Tensor<'g, AnyShape>>; 2] {
        let [weights, results] = self.call(g, operator, |_, tensor| convert(tensor));
        results.iter().for_each(|own| _ = own.output());
        [weights, results]
    }

    /// The same without marking the results. `convert` is also told the slot.
    pub fn call<'g>(
        &self,
        g: &'g GraphBuilder,
        operator: DynOperator,
        convert: impl Fn(&str, AnyTensor<'g>) -> AnyTensor<'g>,
    ) -> [Vec<Tensor<'g, AnyShape>>; 2] {
        let mut weights = Vec::new();
        let (slots, mut call) = (operator.signature().slots(), g.apply(operator));
        for (index, argument) in self.arguments.iter().enumerate() {
            let (slot, name) = (argument.slot, format!("{}{index}", argument.slot));
            let is_fixed = slots.iter().any(|own| {
                own.name() == slot && [": f32", ": i64"].iter().any(|fixed| own.to_string().contains(fixed))
            });
            if argument.kind == Kind::Sizes {
                call = call.bind_sizes(slot, &argument.sizes[..]);
                continue;
            }
            let tensor = argument.tensor(g, name, &mut weights);
            call = call.bind(slot, if is_fixed { tensor } else { convert(slot, tensor) });
        }
        let results = call.finish();
        let outputs =
            slots.iter().filter(|slot| slot.role() == Role::Output).flat_map(|slot| results.get_all(slot.name()));
        [weights, outputs.map(|result| cast(result, ElementType::F32).typed()).collect()]
    }
}
