//! What the optimizers' kernels for GPUs share. Each task adds a job to one launch for all weights.

/// Which optimizer a job is for. The kernels know each by its number, so the order matters.
#[derive(Clone, Copy)]
pub enum Rule {
    Sgd,
    Nesterov,
    Adam,
    AdamW,
    RmsProp,
    Adagrad,
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub rule: Rule,
    pub weight_decay: f32,
    pub eps: f32,
    pub momentum: f32,
    /// The shares of the mean and of the square that stay.
    pub keeps: [f32; 2],
    /// Which of the square, the mean and the velocity it uses.
    pub uses: [bool; 3],
}

/// The weight, its square, mean and velocity, its count of updates, its gradient, the rate, the scale and the limit.
pub type Tensors = [crate::task::span::Remote; 9];

impl Settings {
    fn used(self, mut tensors: Tensors) -> Tensors {
        tensors[1..]
            .iter_mut()
            .zip(self.uses)
            .filter(|(_, is_used)| !is_used)
            .for_each(|(own, _)| *own = Default::default());
        tensors
    }

    #[cfg(feature = "cuda")]
    pub fn cuda(self, cuda: &crate::cuda::raw::Raw, tensors: Tensors) -> crate::Result<()> {
        use crate::cuda::raw::{JobKind, floats};
        let (Self { rule, weight_decay, eps, momentum, keeps: [mean, square], .. }, addresses) =
            (self, self.used(tensors).map(|own| own.address));
        let settings = [rule as u64, floats(weight_decay, eps), floats(momentum, mean), floats(square, 0.0)];
        cuda.add_job(
            JobKind::Update,
            tensors[5].len / size_of::<f32>(),
            &addresses[..6],
            &[&addresses[..], &settings].concat(),
        )
    }

    #[cfg(feature = "wgpu")]
    pub fn wgpu(self, wgpu: &crate::wgpu::Wgpu, tensors: Tensors) -> crate::Result<()> {
        let words = |bytes| crate::wgpu::parts::Bound::new(bytes, slotgrad_kernels::copy::Element::I32);
        let [weight, square, mean, velocity, count, gradient, rate, scale, limit] = self.used(tensors).map(words);
        let mut settings =
            [0.0, self.weight_decay, self.eps, self.momentum, self.keeps[0], self.keeps[1]].map(f32::to_bits);
        settings[0] = self.rule as u32;
        wgpu.add_update([weight, square, mean, velocity, gradient], [count, rate, scale, limit], settings)
    }
}

/// Binds an optimizer to the kernel of each kind of GPU, given its settings and the slots of its square, mean and velocity.
macro_rules! gpu_update {
    ($operator:ty, |$op:pat_param| $settings:expr, [$($square:ident)?, $($mean:ident)?, $($velocity:ident)?]) => {
        #[cfg(feature = "cuda")]
        $crate::optim::gpu::gpu_update!(cuda, $operator, $op, $settings, [$($square)?] [$($mean)?] [$($velocity)?]);
        #[cfg(feature = "wgpu")]
        $crate::optim::gpu::gpu_update!(wgpu, $operator, $op, $settings, [$($square)?] [$($mean)?] [$($velocity)?]);
    };
    ($kind:ident, $operator:ty, $op:pat_param, $settings:expr, $([$($state:ident)?])*) => {
        $crate::ops::gpu::gpu_kernel!($kind, [$operator] {
            init($op, _, _) -> Settings { $settings }
            forward(this, t, gpu) {
                let [square, mean, velocity] = [$(None$(.or(Option::from(t.$state.write())))?),*].map(|own: Option<$crate::gpu::SliceMut<f32>>| {
                    own.map(|own| own.0.bytes).unwrap_or_default()
                });
                let [gradient, rate, scale, limit] = [t.gradient.read(), t.rate.read(), t.scale.read(), t.limit.read()].map(|own| own.bytes);
                this.$kind(gpu, [t.weight.write().0.bytes, square, mean, velocity, t.count.write().0.bytes, gradient, rate, scale, limit])
            }
        });
    };
}

pub(super) use gpu_update;
