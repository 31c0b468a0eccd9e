//! Builds a graph of cuDNN's operations on tensors of four axes.

use cudarc::cudnn::sys::cudnnDataType_t::*;
use cudarc::cudnn::sys::{cudnnDataType_t, cudnnPointwiseMode_t, cudnnReduceTensorOp_t};

use super::descriptor::Attribute::*;
use super::descriptor::Kind::*;
use super::descriptor::Setting::{self, Code, Flag, Integers, Part};
use super::descriptor::{Attribute, Descriptor, Handle, Kind, Type};
use crate::cuda::Result;

/// What each address that cuDNN is given must be a multiple of.
pub const ALIGNMENT: usize = 16;

/// A tensor of a graph.
#[derive(Clone, Copy)]
pub(super) struct Tensor {
    pub handle: Handle,
    pub form: Form,
}

/// How a tensor lies in memory, or would.
#[derive(Clone, Copy)]
pub(super) struct Form {
    pub data: cudnnDataType_t,
    pub sizes: [usize; 4],
    pub strides: [usize; 4],
}

impl Form {
    pub fn row_major(data: cudnnDataType_t, sizes @ [_, second, third, last]: [usize; 4]) -> Self {
        Self { data, sizes, strides: [second * third * last, third * last, last, 1] }
    }

    /// With the last two axes exchanged.
    pub fn transposed(mut self) -> Self {
        self.sizes.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }

    fn bytes(self) -> usize {
        let each = match self.data {
            CUDNN_DATA_INT64 => 8,
            CUDNN_DATA_BFLOAT16 => 2,
            _ => 4,
        };
        each * (1 + self.sizes.iter().zip(self.strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>())
    }
}

/// A tensor whose address is given when the graph runs.
#[derive(Clone, Copy, Debug)]
pub struct Given {
    pub(super) id: i64,
    /// Its place among those addresses.
    pub place: usize,
    /// From its first element to the end of its last.
    pub bytes: usize,
    /// Whether the graph writes it.
    pub is_written: bool,
}

#[derive(Default)]
pub(super) struct Graph {
    pub operations: Vec<Handle>,
    pub given: Vec<Given>,
    /// The ids and the values of the numbers that are passed from the host.
    pub numbers: Vec<(i64, f32)>,
    /// All descriptors, each after those that it refers to.
    parts: Vec<Descriptor>,
}

pub(super) fn data_type(data: cudnnDataType_t) -> Setting<'static> {
    Code(Type::CUDNN_TYPE_DATA_TYPE, data as _)
}

impl Graph {
    /// A descriptor that lives as long as the graph. The handles among its settings must be of this graph.
    pub fn part(&mut self, kind: Kind, settings: &[(Attribute, Setting<'_>)]) -> Result<Handle> {
        // SAFETY: this module and its users take handles only from the graph that they build, which keeps them.
        self.parts.push(unsafe { Descriptor::new(kind, settings)? });
        Ok(self.parts[self.parts.len() - 1].0)
    }

    pub fn operation(&mut self, kind: Kind, settings: &[(Attribute, Setting<'_>)]) -> Result<()> {
        self.part(kind, settings).map(|handle| self.operations.push(handle))
    }

    /// The id that the next tensor gets.
    fn next_id(&self) -> i64 {
        self.parts.len() as i64 + 1
    }

    fn tensor(&mut self, form: Form, is_virtual: bool, is_by_value: bool) -> Result<Tensor> {
        let [sizes, strides] = [form.sizes, form.strides].map(|all| all.map(|each| each as i64));
        let settings = [
            (CUDNN_ATTR_TENSOR_DATA_TYPE, data_type(form.data)),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Integers(&sizes)),
            (CUDNN_ATTR_TENSOR_STRIDES, Integers(&strides)),
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Integers(&[self.next_id()])),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Integers(&[ALIGNMENT as i64])),
            (CUDNN_ATTR_TENSOR_IS_VIRTUAL, Flag(is_virtual)),
            (CUDNN_ATTR_TENSOR_IS_BY_VALUE, Flag(is_by_value)),
        ];
        self.part(CUDNN_BACKEND_TENSOR_DESCRIPTOR, &settings).map(|handle| Tensor { handle, form })
    }

    /// A tensor in memory, whose address stands at `place` among those of a run.
    pub fn given(&mut self, place: usize, form: Form, is_written: bool) -> Result<Tensor> {
        self.given.push(Given { id: self.next_id(), place, bytes: form.bytes(), is_written });
        self.tensor(form, false, false)
    }

    /// A tensor that is never stored.
    pub fn between(&mut self, form: Form) -> Result<Tensor> {
        self.tensor(form, true, false)
    }

    /// One of `f32` with these sizes.
    pub fn floats(&mut self, sizes: [usize; 4]) -> Result<Tensor> {
        self.between(Form::row_major(CUDNN_DATA_FLOAT, sizes))
    }

    pub fn number(&mut self, value: f32) -> Result<Tensor> {
        self.numbers.push((self.next_id(), value));
        self.tensor(Form::row_major(CUDNN_DATA_FLOAT, [1; 4]), false, true)
    }

    /// A function of up to three operands, as a new tensor of `f32` with the sizes of the first.
    pub fn map(&mut self, mode: cudnnPointwiseMode_t, operands: &[Tensor]) -> Result<Tensor> {
        let y = self.floats(operands[0].form.sizes)?;
        self.map_into(mode, operands, None, y)
    }

    /// The same into `y`. An `axis` is for the function that gives each element's position.
    pub fn map_into(
        &mut self,
        mode: cudnnPointwiseMode_t,
        operands: &[Tensor],
        axis: Option<i64>,
        y: Tensor,
    ) -> Result<Tensor> {
        let precision = if y.form.data == CUDNN_DATA_BOOLEAN { CUDNN_DATA_BOOLEAN } else { CUDNN_DATA_FLOAT };
        let mut settings = vec![
            (CUDNN_ATTR_POINTWISE_MODE, Code(Type::CUDNN_TYPE_POINTWISE_MODE, mode as _)),
            (CUDNN_ATTR_POINTWISE_MATH_PREC, data_type(precision)),
        ];
        settings.extend(axis.is_some().then_some((CUDNN_ATTR_POINTWISE_AXIS, Integers(axis.as_slice()))));
        let function = self.part(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, &settings)?;
        let slots = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let mut settings = vec![(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, Part(function))];
        settings.extend(slots.into_iter().zip(operands).map(|(slot, operand)| (slot, Part(operand.handle))));
        settings.push((CUDNN_ATTR_OPERATION_POINTWISE_YDESC, Part(y.handle)));
        self.operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, &settings).map(|()| y)
    }

    /// `c = a · b` over the last two axes. A head of `b` may serve several of `a`.
    pub fn multiply(&mut self, a: Tensor, b: Tensor, c: Tensor) -> Result<Tensor> {
        let product =
            self.part(CUDNN_BACKEND_MATMUL_DESCRIPTOR, &[(CUDNN_ATTR_MATMUL_COMP_TYPE, data_type(CUDNN_DATA_FLOAT))])?;
        let settings = [
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, Part(a.handle)),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, Part(b.handle)),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, Part(c.handle)),
            (CUDNN_ATTR_OPERATION_MATMUL_DESC, Part(product)),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, &settings).map(|()| c)
    }

    /// Combines `x` along the axes where `y` is smaller.
    pub fn reduce(&mut self, operator: cudnnReduceTensorOp_t, x: Tensor, y: Tensor) -> Result<Tensor> {
        let settings = [
            (CUDNN_ATTR_REDUCTION_OPERATOR, Code(Type::CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, operator as _)),
            (CUDNN_ATTR_REDUCTION_COMP_TYPE, data_type(CUDNN_DATA_FLOAT)),
        ];
        let settings = [
            (CUDNN_ATTR_OPERATION_REDUCTION_DESC, Part(self.part(CUDNN_BACKEND_REDUCTION_DESCRIPTOR, &settings)?)),
            (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, Part(x.handle)),
            (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, Part(y.handle)),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, &settings).map(|()| y)
    }

    /// `x` with its last two axes exchanged, as another type. cuDNN's attention writes that as a reshape.
    pub fn transpose(&mut self, x: Tensor, data: cudnnDataType_t) -> Result<Tensor> {
        let y = self.between(Form { data, ..x.form.transposed() })?;
        let settings = [
            (CUDNN_ATTR_OPERATION_RESHAPE_XDESC, Part(x.handle)),
            (CUDNN_ATTR_OPERATION_RESHAPE_YDESC, Part(y.handle)),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, &settings).map(|()| y)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // Each goes before those that it refers to.
        while self.parts.pop().is_some() {}
    }
}
