//! Softmax and its logarithm.

use paste::paste;
use slotgrad_kernels::softmax;

use super::support::*;

builtin!(Softmax, LogSoftmax);

macro_rules! functions {
    ($($(#[$documentation:meta])* $operator:ident $name:literal, log: $log:literal, [$flag:ident] => $y:literal;)*) => { paste! { $(
        along_axis!($(#[$documentation])* $operator);

        #[operator($operator, name = $name, kernel = [<$operator Kernel>], rules, defined)]
        pub struct [<$operator Call>]<S: Shape, E: Float> {
            #[input]
            x: Tensor<S, E>,
            #[output(saved, $flag)]
            y: Tensor<S, E>,
        }

        impl Rules for $operator {
            fn sizes(&self, s: Sizes<Self>) -> Result<()> {
                s.x.axis(self.axis).map(drop)
            }

            fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
                super::fused::softmax::rule(pair)
            }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                Mixing::apart_if(axis.position() != self.axis)
            }
        }

        struct [<$operator Kernel>](softmax::Softmax);

        impl Kernel for [<$operator Kernel>] {
            type Op = $operator;
            type Device = Cpu;

            fn runs_on(cpu: &Cpu) -> bool {
                !cpu.is_interpreter()
            }

            fn init(op: &$operator, s: Setup<Self>, _: &Cpu) -> Result<Self> {
                Ok(Self(softmax::Softmax { axis: slotgrad_kernels::Axis::of(s.x.sizes(), op.axis), log: $log }))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                self.0.forward(cpu.engine(), t.x.read(), t.y.overwrite());
                Ok(())
            }
        }

        impl BackwardKernel for [<$operator Kernel>] {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                if let Some(dx) = t.x.grad_target() {
                    self.0.backward(cpu.engine(), t.y.read(), t.y.grad(), dx);
                }
                Ok(())
            }
        }

        cuda_kernel!([$operator] {
            init(op, s, _) -> Lines { Lines::new(&[op.axis], [s.x, s.y]) }
            forward(this, t, cuda) {
                launch!(cuda, LINES.softmax, this.grid(); $log, t.x.read(), t.y.overwrite(), this.count, this.width)
            }
            backward(this, t, cuda) {
                let Some(dx) = t.x.grad_target() else { return Ok(()) };
                launch!(cuda, LINES.softmax_backward, this.grid(); $log, t.y.read(), t.y.grad(), dx, this.count, this.width)
            }
        });

        wgpu_kernel!([$operator] {
            init(op, s, _) -> Lines { Lines::new(&[op.axis], [s.x, s.y]) }
            forward(this, t, wgpu) { this.run(wgpu.kernel("softmax").define("IS_LOG", $log).read("x", t.x.values()), ("y", t.y.out())) }
            backward(this, t, wgpu) {
                let own = wgpu.kernel("softmax_backward").define("IS_LOG", $log).read("y", t.y.values()).read("dy", t.y.seeds());
                this.run(own, ("dx", t.x.grad_out()))
            }
        });

        impl<S: Shape, E: Element> Tensor<'_, S, E> {
            $(#[$documentation])*
            ///
            /// ```
            /// # use slotgrad::prelude::*;
            /// axes!(Class);
            /// # let g = GraphBuilder::new();
            #[doc = concat!("let y = g.constant((Class.of(2),), &[7f32, 7.]).", $name, "(Class).output();")]
            /// # let mut session = Session::inference(g.build()?).build()?;
            #[doc = concat!("assert!((session.predict(&Feed::new(), y)?[0] - ", $y, ").abs() < 1e-6);")]
            /// # Result::<()>::Ok(())
            /// ```
            #[track_caller]
            pub fn [<$operator:snake>]<A: Axis, Place>(self, _axis: A) -> Self
            where
                S: Has<A, Place> + Unambiguous<A>,
                E: Float,
            {
                $operator::new(position::<S, A, Place>()).call(self.graph()).x(self).finish()
            }
        }
    )* }};
}

functions! {
    /// `exp(x) / Σ exp(x)` along an axis: probabilities from logits.
    Softmax "softmax", log: false, [probabilities] => "0.5";
    /// `x - log Σ exp(x)` along an axis: the logarithm of the softmax, which does not underflow.
    LogSoftmax "log_softmax", log: true, [log_probabilities] => "0.5f32.ln()";
}

impl Define for Softmax {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let powers = shifted(t.x, self.axis).exp();
        powers / powers.sum_over(&[self.axis]).along(&[self.axis], t.x)
    }
}

impl Define for LogSoftmax {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let x = shifted(t.x, self.axis);
        x - x.exp().sum_over(&[self.axis]).log().along(&[self.axis], x)
    }
}

/// `x` less its largest element along `axis`. That changes no softmax, and keeps `exp` from overflowing.
fn shifted(x: Tensor<'_, AnyShape>, axis: usize) -> Tensor<'_, AnyShape> {
    if x.element_count() == 0 { x } else { x - x.detach().max_over(&[axis]).along(&[axis], x) }
}
