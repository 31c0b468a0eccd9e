//! Convolutions along one axis and over three, composed of those over two.

use super::fold::Merge;
use super::support::*;
use super::window::{Plane, Signals, Volumes, Window, check_window, too_large};
use super::{Filters, Pad, Padding};
use crate::task::DynOperator;

/// The operands of a convolution: the input, the weight and the bias.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'g>(pub AnyTensor<'g>, pub AnyTensor<'g>, pub Option<AnyTensor<'g>>);

impl<'g> Operands<'g> {
    pub fn over_images(self, conv: impl Into<DynOperator>) -> AnyTensor<'g> {
        self.0.apply(conv).bind("weight", self.1).bind_all("bias", self.2).first()
    }

    /// A signal is an image of one row.
    pub fn over_signals(self, conv: impl Into<DynOperator>) -> AnyTensor<'g> {
        Self(self.0.merged(2..2), self.1.merged(2..2), self.2).over_images(conv).merged(2..4)
    }

    /// The slices that a window covers along the depth become more channels, and its places there become more samples.
    /// `depth` has that axis as its width.
    pub fn over_volumes(self, depth: Plane, plane: Plane, groups: usize) -> AnyTensor<'g> {
        let (Self(x, weight, bias), ([size, stride, dilation], padding)) = (self, along_width(depth));
        let span = size.saturating_sub(1).saturating_mul(dilation).saturating_add(1);
        let fits =
            depth.check().and_then(|()| match x.tensor_type().filter(|own| own.sizes()[2] + 2 * padding < span) {
                Some(own) => Err(too_large(&own.axes()[2], size, padding, dilation)),
                None => Ok(()),
            });
        if let Err(error) = fits {
            return x.fail(error.kind(), error.to_string());
        }
        let padded =
            x.apply(Pad::new(vec![[0; 2], [0; 2], [padding; 2], [0; 2], [0; 2]], Padding::Constant(0.0))).first();
        let count = padded.dim_from(2, |all| (all - span as i64).over(stride as i64) + 1);
        let windows = padded.windows(2, count.clone(), [size, stride, dilation]).moved(2, 1).merged(2..4).merged(0..2);
        let y = Self(windows, weight.merged(1..3), bias).over_images(plane.conv(groups));
        y.reshaped(y.dims_with(0..1, [x.dim_at(0), count])).moved(1, 2)
    }

    /// Each slice along the depth is spread into as many as the window has there, and those are added up at their places.
    pub fn transposed_over_volumes(self, depth: Plane, plane: Plane, groups: usize) -> AnyTensor<'g> {
        let (Self(x, weight, bias), ([size, stride, dilation], padding)) = (self, along_width(depth));
        let extra = depth.output_padding[1];
        let fits = depth.check().and_then(|()| {
            ensure!(
                extra < stride.max(dilation),
                Size,
                "an output padding of {extra} must be less than the stride or the dilation"
            );
            Ok(())
        });
        if let Err(error) = fits {
            return x.fail(error.kind(), error.to_string());
        }
        let spread =
            Self(x.moved(2, 1).merged(0..2), weight.merged(1..3), None).over_images(plane.conv_transpose(groups));
        let filters = spread.dim_from(1, |all| all.over(size as i64));
        let slices = spread
            .reshaped(spread.dims_with(0..2, [x.dim_at(0), x.dim_at(2), filters, size.into()]))
            .moved(1, 2)
            .merged(2..4);
        let places = x.graph().window_positions(x.dim_at(2), [size, stride, dilation]).erase().merged(0..2);
        let reach = |cut: usize| {
            x.dim_from(2, |all| (all - 1) * stride as i64 + ((size - 1) * dilation + 1 + extra) as i64 - cut as i64)
        };
        let whole = slices.dims_with(2..3, [reach(0)]);
        let start = match bias {
            Some(bias) => bias.spread(vec![1], whole),
            None => x.graph().constant((), &[0f32]).erase().converted(x.element()).spread(Vec::new(), whole),
        };
        let places = places.spread(vec![2], AnyDims(slices.dims())).integers();
        start.scattered(2, places, slices, Merge::Sum).sliced(2, padding, reach(2 * padding))
    }
}

impl Plane {
    fn check(self) -> Result<()> {
        check_window(self.size, self.conv(1).stride, self.padding, self.dilation)
    }
}

/// The size, the stride and the dilation of a convolution's window, and its padding.
fn along_width(window: Plane) -> ([usize; 3], usize) {
    ([window.size[1], window.conv(1).stride[1], window.dilation[1]], window.padding[1])
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// Declares the weights of a convolution with a window of this `size`.
    #[track_caller]
    fn with_filters<F: Axis>(self, filters: Filters<F>, size: &[usize], is_transposed: bool) -> Operands<'g> {
        let (Filters { count, bias, groups, init }, x) = (filters, self.erase());
        let dims = match is_transposed {
            true => x.transposed_filters(count.erase(), groups, size),
            false => [count.erase(), x.dim_at(1).divided(groups)]
                .into_iter()
                .chain(size.iter().map(|&own| own.into()))
                .collect(),
        };
        let (weight, bias) = self.parameters::<AnyShape, _>(dims, bias.then_some(count), init);
        Operands(x, weight.erase(), bias.map(Tensor::erase))
    }

    /// A convolution layer along one axis, with the weights `name.weight` and `name.bias`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Time);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Channel.of(2), Time.of(100)));
    /// let y = x.conv1d("conv", Channel.of(16), Window::new((Time,), 5).stride(2));
    /// assert_eq!((y.size(Channel), y.size(Time)), (16, 48));
    /// ```
    #[track_caller]
    pub fn conv1d<F: Axis, L: Axis>(
        self,
        name: impl AsRef<str>,
        filters: impl LayerOutputs<Filters<F>>,
        window: Window<(L,)>,
    ) -> Tensor<'g, (S::Batch, F, L), E>
    where
        S: Signals<L>,
        E: Float,
    {
        let (filters, row, _scope): (Filters<F>, _, _) =
            (filters.into(), window.row(true), self.graph().enter(name.as_ref()));
        window
            .admit(self, &["dilation"])
            .with_filters(filters, &row.size[1..], false)
            .over_signals(row.conv(filters.groups))
            .typed()
    }

    /// A transposed convolution layer along one axis, with the weights `name.weight` and `name.bias`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Time);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(8), Channel.of(16), Time.of(50)));
    /// let y = x.conv_transpose1d("up", Channel.of(2), Window::new((Time,), 4).stride(2).padding(1));
    /// assert_eq!((y.size(Channel), y.size(Time)), (2, 100));
    /// ```
    #[track_caller]
    pub fn conv_transpose1d<F: Axis, L: Axis>(
        self,
        name: impl AsRef<str>,
        filters: impl LayerOutputs<Filters<F>>,
        window: Window<(L,)>,
    ) -> Tensor<'g, (S::Batch, F, L), E>
    where
        S: Signals<L>,
        E: Float,
    {
        let (filters, row, _scope): (Filters<F>, _, _) =
            (filters.into(), window.row(true), self.graph().enter(name.as_ref()));
        let operands = window.admit(self, &["dilation", "output_padding"]).with_filters(filters, &row.size[1..], true);
        operands.over_signals(row.conv_transpose(filters.groups)).typed()
    }

    /// A convolution layer over three axes, with the weights `name.weight` and `name.bias`. It copies its input once for each
    /// position of the window along the first of them.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Time, Height, Width);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(2), Channel.of(3), Time.of(8), Height.of(32), Width.of(32)));
    /// let y = x.conv3d("conv", Channel.of(16), Window::new((Time, Height, Width), 3).stride([1, 2, 2]).padding(1));
    /// assert_eq!((y.size(Channel), y.size(Time), y.size(Height)), (16, 8, 16));
    /// ```
    #[track_caller]
    pub fn conv3d<F: Axis, D: Axis, H: Axis, W: Axis>(
        self,
        name: impl AsRef<str>,
        filters: impl LayerOutputs<Filters<F>>,
        window: Window<(D, H, W)>,
    ) -> Tensor<'g, (S::Batch, F, D, H, W), E>
    where
        S: Volumes<D, H, W>,
        E: Float,
    {
        let (filters, _scope): (Filters<F>, _) = (filters.into(), self.graph().enter(name.as_ref()));
        let (depth, plane) = (window.row(false), window.plane());
        let operands =
            window.admit(self, &["dilation"]).with_filters(filters, &[&depth.size[1..], &plane.size].concat(), false);
        operands.over_volumes(depth, plane, filters.groups).typed()
    }

    /// A transposed convolution layer over three axes, with the weights `name.weight` and `name.bias`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Channel, Depth, Height, Width);
    /// # let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", (Batch.up_to(2), Channel.of(16), Depth.of(4), Height.of(8), Width.of(8)));
    /// let y = x.conv_transpose3d("up", Channel.of(8), Window::new((Depth, Height, Width), 2).stride(2));
    /// assert_eq!((y.size(Channel), y.size(Depth), y.size(Height)), (8, 8, 16));
    /// ```
    #[track_caller]
    pub fn conv_transpose3d<F: Axis, D: Axis, H: Axis, W: Axis>(
        self,
        name: impl AsRef<str>,
        filters: impl LayerOutputs<Filters<F>>,
        window: Window<(D, H, W)>,
    ) -> Tensor<'g, (S::Batch, F, D, H, W), E>
    where
        S: Volumes<D, H, W>,
        E: Float,
    {
        let (filters, _scope): (Filters<F>, _) = (filters.into(), self.graph().enter(name.as_ref()));
        let (depth, plane, x) =
            (window.row(false), window.plane(), window.admit(self, &["dilation", "output_padding"]));
        let operands = x.with_filters(filters, &[&depth.size[1..], &plane.size].concat(), true);
        operands.transposed_over_volumes(depth, plane, filters.groups).typed()
    }
}
