//! The three passes of a convolution. Images and filters have their channels last.

use std::sync::Arc;

use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT};

use super::descriptor::Attribute::*;
use super::descriptor::Kind::*;
use super::descriptor::Setting::{Code, Float, Integers, Part};
use super::descriptor::{Attribute, Kind, Type};
use super::graph::{Form, data_type};
use super::{Allowed, Dnn, Plan};
use crate::conv::{Conv, ConvAxis};
use crate::copy::Element;
use crate::cuda::Result;
use crate::cuda::error::require;

/// An engine that wants a workspace of more than so many bytes for each element of its three tensors is passed over.
const WORKSPACE_RATIO: usize = 16;
const ALLOWED_ANYWAY: usize = 16 << 20;

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvPass {
    /// `y`
    Forward,
    /// `x`
    Input,
    /// The weight.
    Weight,
}

impl ConvPass {
    /// The place of the computed tensor among `x`, the weight and `y`.
    pub fn target(self) -> usize {
        [2, 0, 1][self as usize]
    }
}

impl Dnn {
    /// The plan of a pass, whose tensors are `x`, the weight and `y` or their gradients. All three hold `element`, which is
    /// `f32` or `bf16`. It fails with the reason if cuDNN has none.
    pub fn convolution(&mut self, conv: &Conv, pass: ConvPass, element: Element, tf32: bool) -> Result<Arc<Plan>> {
        let Conv { batch, height, width, in_channels, out_channels, groups } = *conv;
        // cuDNN infers the groups from the channels of the filters.
        let sizes = [
            [batch, in_channels, height.input, width.input],
            [out_channels, in_channels / groups, height.kernel, width.kernel],
            [batch, out_channels, height.output, width.output],
        ];
        let is_plain = |axis: ConvAxis| {
            Some(axis) == ConvAxis::new(axis.input, axis.kernel, axis.stride, axis.padding, axis.dilation)
        };
        require!(!sizes.as_flattened().contains(&0), "it has no elements");
        require!(is_plain(height) && is_plain(width), "its output has another size than its padding gives");
        let is_small = |size: usize| i32::try_from(size).is_ok();
        require!(
            [height, width].iter().all(|axis| [axis.padding, axis.stride, axis.dilation].into_iter().all(is_small)),
            "a setting is 2^31 or more"
        );
        let elements: usize = sizes.iter().map(|sizes| sizes.iter().product::<usize>()).sum();
        let allowed = Allowed {
            tensor_cores: tf32 || element != Element::F32,
            workspace: (WORKSPACE_RATIO * elements).max(ALLOWED_ANYWAY),
        };
        self.plan(format!("{conv:?} {pass:?} {element:?} {tf32}"), allowed, |graph| {
            let both = |of: fn(ConvAxis) -> usize| [height, width].map(|axis| of(axis) as i64);
            let (padding, strides, dilations) =
                (both(|axis| axis.padding), both(|axis| axis.stride), both(|axis| axis.dilation));
            let window = [
                (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, data_type(CUDNN_DATA_FLOAT)),
                (
                    CUDNN_ATTR_CONVOLUTION_CONV_MODE,
                    Code(Type::CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION as _),
                ),
                (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Integers(&[2])),
                (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Integers(&padding)),
                (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Integers(&padding)),
                (CUDNN_ATTR_CONVOLUTION_DILATIONS, Integers(&dilations)),
                (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Integers(&strides)),
            ];
            let data = if element == Element::F32 { CUDNN_DATA_FLOAT } else { CUDNN_DATA_BFLOAT16 };
            let mut values = Vec::new();
            for (place, sizes @ [_, channels, rows, columns]) in sizes.into_iter().enumerate() {
                let strides = [rows * columns * channels, 1, columns * channels, channels];
                values.push(Part(graph.given(place, Form { data, sizes, strides }, place == pass.target())?.handle));
            }
            values.extend([Part(graph.part(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, &window)?), Float(1.0), Float(0.0)]);
            let (kind, attributes) = OPERATIONS[pass as usize];
            graph.operation(kind, &Vec::from_iter(attributes.into_iter().zip(values)))
        })
    }
}

/// By pass: its operation, and the attributes for the three tensors, the window, and the factors of the result and of what it replaces.
const OPERATIONS: [(Kind, [Attribute; 6]); 3] = [
    (
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        [
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
        ],
    ),
    (
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
        [
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
        ],
    ),
    (
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        [
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
        ],
    ),
];
