//! What the operators' kernels for GPUs have in common. Each kernel stands in its operator's file.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use std::marker::PhantomData;

use crate::task::{Cpu, Kernel, Setup, SlotSetup};

/// The kernel of the operator `O` on the device `D`, which keeps an `S`.
pub(crate) struct On<D, O, S>(pub S, pub PhantomData<fn() -> (D, O)>);

/// The host's kernel `K`, for the layouts that it asks for and the sizes that it works out.
pub(crate) fn host<K: Kernel<Device = Cpu>>(op: &K::Op, setup: Setup<'_, K>) -> crate::Result<K> {
    K::init(op, setup, &Cpu::interpreter())
}

/// Lines of adjacent elements, for the operators that work along axes.
#[derive(Clone, Copy)]
pub(crate) struct Lines {
    pub count: usize,
    pub width: usize,
    /// The product of the sizes after the last of the axes.
    pub inner: usize,
}

impl Lines {
    /// Puts `axes` last in each tensor. The sizes are the first one's.
    pub fn new<const N: usize>(axes: &[usize], tensors: [&mut SlotSetup; N]) -> Self {
        let sizes = tensors[0].sizes().to_vec();
        let (inside, outside): (Vec<_>, Vec<_>) = (0..sizes.len()).partition(|axis| axes.contains(axis));
        tensors.into_iter().for_each(|tensor| tensor.set_order(&[&outside[..], &inside].concat()));
        let [count, width] = [outside, inside].map(|axes| axes.iter().map(|&axis| sizes[axis]).product());
        let inner = sizes[axes.iter().max().map_or(0, |last| last + 1)..].iter().product();
        Self { count, width, inner }
    }
}

/// Implements `Kernel`, and `BackwardKernel` where there is a `backward`, for each operator of a list, and puts the kernel
/// in [`Registry::builtin`](crate::Registry::builtin). `forward` and `backward` get what `init` gave. All three get the device,
/// and see the names in its module here.
macro_rules! gpu_kernel {
    ($kind:ident, [$($operator:ty),+] $body:tt) => {
        $(const _: () = {
            use $crate::ops::gpu::On;
            use $crate::ops::gpu::$kind::*;
            use $crate::task::{Forward, Kernel, Setup};

            $crate::ops::gpu::gpu_kernel!(@one $operator, $body);
        };)+
    };
    (@one $op:ty, {
        init($attributes:pat, $setup:pat, $planner:pat) -> $state:ty $init:block
        forward($this:pat, $slots:ident, $gpu:pat) $forward:block
        $(backward($own:pat, $saved:ident, $device:pat) $backward:block)?
        $(flops($counted:ident) $flops:block)?
    }) => {
        impl Kernel for On<Device, $op, $state> {
            type Op = $op;
            type Device = Device;

            fn init($attributes: &$op, $setup: Setup<Self>, gpu: &Self::Device) -> $crate::Result<Self> {
                let $planner = seen(gpu);
                Ok(Self($init, std::marker::PhantomData))
            }

            #[allow(unused_mut)]
            fn forward(&mut self, mut $slots: Forward<Self>, gpu: &Self::Device) -> $crate::Result<()> {
                let ($this, $gpu) = (&self.0, seen(gpu));
                $forward
            }

            $(fn flops(&self) -> u64 {
                let $counted = &self.0;
                $flops.forward
            })?
        }

        $crate::ops::gpu::gpu_kernel!(@backward $op, $state, $(($own, $saved, $device) $backward)? [$($counted $flops)?]);
    };
    (@backward $op:ty, $state:ty, []) => {
        inventory::submit!($crate::graph::registry::Builtin($crate::Registry::register_forward_kernel::<On<Device, $op, $state>>));
    };
    (@backward $op:ty, $state:ty, ($this:pat, $slots:ident, $gpu:pat) $backward:block [$($counted:ident $flops:block)?]) => {
        impl $crate::task::BackwardKernel for On<Device, $op, $state> {
            #[allow(unused_mut)]
            fn backward(&mut self, mut $slots: $crate::task::Backward<Self>, gpu: &Self::Device) -> $crate::Result<()> {
                let ($this, $gpu) = (&self.0, seen(gpu));
                $backward
            }

            $(fn backward_flops(&self) -> u64 {
                let $counted = &self.0;
                $flops.backward
            })?
        }

        inventory::submit!($crate::graph::registry::Builtin($crate::Registry::register_kernel::<On<Device, $op, $state>>));
    };
}

pub(crate) use gpu_kernel;
