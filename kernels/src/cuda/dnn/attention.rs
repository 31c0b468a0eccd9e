//! Attention on tensors of `bf16`.
//!
//! cuDNN recognises it as a pattern of plain operations, and runs that as fused kernels that store no scores. So the order of
//! the operations here, and of their operands, is not free: it is the one that cuDNN documents for its fused attention.

use std::sync::Arc;

use cudarc::cudnn::sys::cudnnDataType_t::*;
use cudarc::cudnn::sys::cudnnPointwiseMode_t::*;
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::{CUDNN_REDUCE_TENSOR_ADD, CUDNN_REDUCE_TENSOR_MAX};
use cudarc::cudnn::sys::cudnnRngDistribution_t::CUDNN_RNG_DISTRIBUTION_BERNOULLI;

use super::descriptor::Attribute::*;
use super::descriptor::Kind::*;
use super::descriptor::Setting::{Code, Double, Part};
use super::descriptor::Type;
use super::graph::{Form, Graph, Tensor};
use super::{Allowed, Dnn, Plan};
use crate::copy::Element;
use crate::cuda::Result;
use crate::cuda::error::require;

/// Earlier versions have faults with single queries, and want another number than minus infinity for a hidden score.
const OLDEST_VERSION: usize = 91_002;
/// Up to this version, backward is right only for a multiple of 128 keys.
const LAST_WITH_WHOLE_TILES: usize = 91_500;

/// The places of attention's tensors among the addresses of a run.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Operand {
    Q,
    K,
    V,
    Y,
    /// An `f32` for each query: the logarithm of its sum of exponentials.
    LogSums,
    Bias,
    /// Two `i64`, from which dropout draws.
    Seed,
    Offset,
    Dq,
    Dk,
    Dv,
    Dy,
    /// An `f32` for each query, which backward works in.
    Means,
}

impl Operand {
    /// How many there are.
    pub const COUNT: usize = Self::Means as usize + 1;
}

/// One use of attention.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// The sizes, the scale and whether it is causal.
    pub sizes: crate::attention::Attention,
    /// The chance that a probability is dropped.
    pub dropout: f32,
    /// The strides of the samples, the heads and the positions in `q`, `k` and `v`.
    pub inputs: [[usize; 3]; 3],
    /// Those in their gradients.
    pub gradients: [[usize; 3]; 3],
    /// Those in the output and in its gradient.
    pub output: [usize; 3],
    /// The type of a dense bias, and its samples, heads and queries, each of which may be 1.
    pub bias: Option<(Element, [usize; 3])>,
}

impl Dnn {
    /// The plans of forward and, if it `learns`, of backward. It fails with the reason if cuDNN lacks either.
    pub fn attention(&mut self, attention: &Attention, learns: bool) -> Result<(Arc<Plan>, Option<Arc<Plan>>)> {
        let crate::attention::Attention { batch, heads, queries, keys, depth, value_depth, .. } = attention.sizes;
        let (architecture, strides) =
            (self.gpu.architecture, [attention.inputs, attention.gradients, [attention.output; 3]]);
        let deepest = if architecture == 90 { 256 } else { 128 };
        require!(self.version >= OLDEST_VERSION && architecture >= 80, "it needs cuDNN 9.10.2 and sm_80");
        require!(batch * heads * queries * keys > 0 && queries.max(keys) > 1, "it has too few elements");
        require!(
            [depth, value_depth].iter().all(|&size| size % 8 == 0 && (8..=deepest).contains(&size)),
            "the depth of a head is no multiple of 8 up to {deepest}"
        );
        require!(
            strides.as_flattened().as_flattened().iter().all(|stride| stride % 8 == 0 && *stride > 0),
            "a stride is no multiple of 8"
        );
        require!(!learns || keys % 128 == 0 || self.version > LAST_WITH_WHOLE_TILES, "its backward needs cuDNN 9.16");
        require!(
            !learns || !(100..120).contains(&architecture),
            "its backward does not repeat bit for bit on sm_{architecture}"
        );
        let allowed = Allowed { tensor_cores: true, workspace: usize::MAX };
        let forward = self.plan(format!("{attention:?} forward"), allowed, |graph| attention.forward(graph))?;
        let backward =
            learns.then(|| self.plan(format!("{attention:?} backward"), allowed, |graph| attention.backward(graph)));
        Ok((forward, backward.transpose()?))
    }
}

impl Attention {
    /// The sizes of a tensor with so many numbers for each query.
    fn by_query(&self, count: usize) -> [usize; 4] {
        [self.sizes.batch, self.sizes.heads, self.sizes.queries, count]
    }

    fn form(&self, operand: Operand) -> Form {
        let crate::attention::Attention { batch, kv_heads, keys, depth, value_depth, .. } = self.sizes;
        let heads = |sizes, [sample, head, position]: [usize; 3]| Form {
            data: CUDNN_DATA_BFLOAT16,
            sizes,
            strides: [sample, head, position, 1],
        };
        match operand {
            Operand::Q => heads(self.by_query(depth), self.inputs[0]),
            Operand::Dq => heads(self.by_query(depth), self.gradients[0]),
            Operand::K => heads([batch, kv_heads, keys, depth], self.inputs[1]),
            Operand::Dk => heads([batch, kv_heads, keys, depth], self.gradients[1]),
            Operand::V => heads([batch, kv_heads, keys, value_depth], self.inputs[2]),
            Operand::Dv => heads([batch, kv_heads, keys, value_depth], self.gradients[2]),
            Operand::Y | Operand::Dy => heads(self.by_query(value_depth), self.output),
            Operand::LogSums | Operand::Means => Form::row_major(CUDNN_DATA_FLOAT, self.by_query(1)),
            Operand::Seed | Operand::Offset => Form::row_major(CUDNN_DATA_INT64, [1; 4]),
            Operand::Bias => {
                let (element, [samples, heads, queries]) = self.bias.expect("only a bias that is there is asked for");
                Form::row_major(
                    if element == Element::F32 { CUDNN_DATA_FLOAT } else { CUDNN_DATA_BFLOAT16 },
                    [samples, heads, queries, keys],
                )
            }
        }
    }

    fn read(&self, graph: &mut Graph, operand: Operand) -> Result<Tensor> {
        graph.given(operand as usize, self.form(operand), false)
    }

    fn read_transposed(&self, graph: &mut Graph, operand: Operand) -> Result<Tensor> {
        graph.given(operand as usize, self.form(operand).transposed(), false)
    }

    fn written(&self, graph: &mut Graph, operand: Operand) -> Result<Tensor> {
        graph.given(operand as usize, self.form(operand), true)
    }

    /// The product of each of some rows with each key or value.
    fn products(&self, graph: &mut Graph, rows: Tensor, columns: Tensor) -> Result<Tensor> {
        let products = graph.floats(self.by_query(self.sizes.keys))?;
        graph.multiply(rows, columns, products)
    }

    fn scores(&self, graph: &mut Graph, q: Tensor, k: Tensor, scale: Tensor) -> Result<Tensor> {
        let products = self.products(graph, q, k)?;
        let scores = graph.map(CUDNN_POINTWISE_MUL, &[products, scale])?;
        match self.bias {
            Some(_) => self.read(graph, Operand::Bias).and_then(|bias| graph.map(CUDNN_POINTWISE_ADD, &[scores, bias])),
            None => Ok(scores),
        }
    }

    fn hide_later_keys(&self, graph: &mut Graph, scores: Tensor) -> Result<Tensor> {
        if !self.sizes.causal {
            return Ok(scores);
        }
        let mut position = |axis| {
            let positions = graph.between(Form { data: CUDNN_DATA_INT32, ..scores.form })?;
            graph.map_into(CUDNN_POINTWISE_GEN_INDEX, &[scores], Some(axis), positions)
        };
        let places = [position(2)?, position(3)?];
        let is_seen = graph.between(Form { data: CUDNN_DATA_BOOLEAN, ..scores.form })?;
        graph.map_into(CUDNN_POINTWISE_CMP_GE, &places, None, is_seen)?;
        let hidden = graph.number(f32::NEG_INFINITY)?;
        graph.map(CUDNN_POINTWISE_BINARY_SELECT, &[scores, hidden, is_seen])
    }

    /// If there is dropout: a 1 for each probability that it keeps, and what those are multiplied by.
    fn dropout(&self, graph: &mut Graph) -> Result<Option<[Tensor; 2]>> {
        if self.dropout == 0.0 {
            return Ok(None);
        }
        let distribution = [
            (
                CUDNN_ATTR_RNG_DISTRIBUTION,
                Code(Type::CUDNN_TYPE_RNG_DISTRIBUTION, CUDNN_RNG_DISTRIBUTION_BERNOULLI as _),
            ),
            (CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, Double(1.0 - f64::from(self.dropout))),
        ];
        let kept = graph.floats(self.by_query(self.sizes.keys))?;
        let settings = [
            (CUDNN_ATTR_OPERATION_RNG_DESC, Part(graph.part(CUDNN_BACKEND_RNG_DESCRIPTOR, &distribution)?)),
            (CUDNN_ATTR_OPERATION_RNG_SEED, Part(self.read(graph, Operand::Seed)?.handle)),
            (CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, Part(self.read(graph, Operand::Offset)?.handle)),
            (CUDNN_ATTR_OPERATION_RNG_YDESC, Part(kept.handle)),
        ];
        graph.operation(CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR, &settings)?;
        Ok(Some([kept, graph.number(1.0 / (1.0 - self.dropout))?]))
    }

    fn forward(&self, graph: &mut Graph) -> Result<()> {
        let (q, k, scale) =
            (self.read(graph, Operand::Q)?, self.read_transposed(graph, Operand::K)?, graph.number(self.sizes.scale)?);
        let scores = self.scores(graph, q, k, scale)?;
        let scores = self.hide_later_keys(graph, scores)?;

        let [largest, sums] = [graph.floats(self.by_query(1))?, graph.floats(self.by_query(1))?];
        graph.reduce(CUDNN_REDUCE_TENSOR_MAX, scores, largest)?;
        let shifted = graph.map(CUDNN_POINTWISE_SUB, &[scores, largest])?;
        let powers = graph.map(CUDNN_POINTWISE_EXP, &[shifted])?;
        graph.reduce(CUDNN_REDUCE_TENSOR_ADD, powers, sums)?;
        let (logarithms, log_sums) = (graph.map(CUDNN_POINTWISE_LOG, &[sums])?, self.written(graph, Operand::LogSums)?);
        graph.map_into(CUDNN_POINTWISE_ADD, &[largest, logarithms], None, log_sums)?;

        let weights = graph.between(Form { data: CUDNN_DATA_BFLOAT16, ..scores.form })?;
        match self.dropout(graph)? {
            None => graph.map_into(CUDNN_POINTWISE_DIV, &[powers, sums], None, weights)?,
            Some([kept, factor]) => {
                let probabilities = graph.map(CUDNN_POINTWISE_DIV, &[powers, sums])?;
                let left = graph.map(CUDNN_POINTWISE_MUL, &[probabilities, kept])?;
                graph.map_into(CUDNN_POINTWISE_MUL, &[left, factor], None, weights)?
            }
        };
        let (v, y) = (self.read(graph, Operand::V)?, self.written(graph, Operand::Y)?);
        graph.multiply(weights, v, y).map(drop)
    }

    /// The gradient of the keys or the values: the transpose of `weights` times `rows`, summed over the heads of each group.
    fn gather(&self, graph: &mut Graph, weights: Tensor, rows: Tensor, gradient: Operand) -> Result<()> {
        let (weights, gradient) = (graph.transpose(weights, CUDNN_DATA_BFLOAT16)?, self.written(graph, gradient)?);
        if self.sizes.heads == self.sizes.kv_heads {
            return graph.multiply(weights, rows, gradient).map(drop);
        }
        let [batch, _, keys, depth] = gradient.form.sizes;
        let by_head = graph.between(Form::row_major(CUDNN_DATA_BFLOAT16, [batch, self.sizes.heads, keys, depth]))?;
        graph.multiply(weights, rows, by_head)?;
        graph.reduce(CUDNN_REDUCE_TENSOR_ADD, by_head, gradient).map(drop)
    }

    /// The last product writes the gradient of the queries itself. That asks for the kernels that repeat bit for bit: the
    /// others add it up with atomics in a tensor of `f32`.
    fn backward(&self, graph: &mut Graph) -> Result<()> {
        let times = |graph: &mut Graph, x: Tensor, factor: Option<Tensor>| {
            factor.map_or(Ok(x), |factor| graph.map(CUDNN_POINTWISE_MUL, &[x, factor]))
        };
        let (q, k, scale) =
            (self.read(graph, Operand::Q)?, self.read_transposed(graph, Operand::K)?, graph.number(self.sizes.scale)?);
        let (y, dy) = (self.read(graph, Operand::Y)?, self.read(graph, Operand::Dy)?);
        let [kept, factor] = self.dropout(graph)?.map_or([None; 2], |both| both.map(Some));

        // The mean of each query's gradients of the probabilities, weighted by those.
        let (terms, sums) = (graph.map(CUDNN_POINTWISE_MUL, &[dy, y])?, graph.floats(self.by_query(1))?);
        graph.reduce(CUDNN_REDUCE_TENSOR_ADD, terms, sums)?;
        let (share, means) = (graph.number(1.0 - self.dropout)?, self.written(graph, Operand::Means)?);
        graph.map_into(CUDNN_POINTWISE_MUL, &[sums, share], None, means)?;

        let (scores, log_sums) = (self.scores(graph, q, k, scale)?, self.read(graph, Operand::LogSums)?);
        let logarithms = graph.map(CUDNN_POINTWISE_SUB, &[scores, log_sums])?;
        let logarithms = self.hide_later_keys(graph, logarithms)?;
        let probabilities = graph.map(CUDNN_POINTWISE_EXP, &[logarithms])?;
        let weights = times(graph, probabilities, kept).and_then(|left| times(graph, left, factor))?;
        self.gather(graph, weights, dy, Operand::Dv)?;

        let v = self.read_transposed(graph, Operand::V)?;
        let dweights = self.products(graph, dy, v).and_then(|all| times(graph, all, kept))?;
        let centered = graph.map(CUDNN_POINTWISE_SUB, &[dweights, means])?;
        let dscores = [Some(probabilities), factor, Some(scale)]
            .into_iter()
            .try_fold(centered, |x, factor| times(graph, x, factor))?;
        self.gather(graph, dscores, q, Operand::Dk)?;
        let (k, dq) = (graph.transpose(k, CUDNN_DATA_FLOAT)?, self.written(graph, Operand::Dq)?);
        graph.multiply(dscores, k, dq).map(drop)
    }
}
