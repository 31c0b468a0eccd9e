//! The collectives of a split model, as operators. A rank's own graph has them where the model's has parallel operators.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::ranks::{Ranks, Tag};
use crate::task::{
    Backward, BackwardKernel, Cpu, Forward, Kernel, Linearity, Mixing, Rules, Setup, Sizes, SlotAxis, Store, Target,
};
use crate::{Result, operator};

/// Repartition, which keeps a rank's part of a whole tensor; or combine, which gathers the parts. Each is the other's
/// backward.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Parts {
    pub combines: bool,
    /// The ranks see different samples, so each has only a term of the gradient of what it has gathered.
    pub sums_gradient: bool,
    pub axis: usize,
    /// The number of equal pieces of the whole axis.
    pub pieces: usize,
    /// The same number on all ranks, and another for each node.
    #[serde(skip)]
    pub place: usize,
    #[serde(skip)]
    pub ranks: Ranks,
}

#[operator(Parts, name = "exchange_parts", rules)]
pub(crate) struct PartsCall<S: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<Resized<S>, E>,
    /// In backward: the gathered gradient, or this rank's part of the summed one.
    #[scratch]
    received: [f32],
}

impl Parts {
    fn share(&self) -> Range<usize> {
        self.ranks.share_of(self.ranks.rank(), self.pieces)
    }

    /// This rank's part of a tensor whose split axis is outermost.
    fn own<'a, T>(&self, whole: &'a [T]) -> &'a [T] {
        let (piece, share) = (whole.len() / self.pieces, self.share());
        &whole[share.start * piece..share.end * piece]
    }

    fn gather(&self, own: &[u8], whole: &mut [u8]) -> Result<()> {
        self.ranks.gather(Tag::Operator, self.place, own, whole, self.pieces)
    }
}

impl Rules for Parts {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (mut sizes, own) = (s.x.sizes(), self.share().len());
        let (from, to) = if self.combines { (own, self.pieces) } else { (self.pieces, own) };
        sizes[self.axis] = sizes[self.axis] / from * to;
        s.y.set(sizes);
        Ok(())
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.position() != self.axis)
    }
}

impl Kernel for Parts {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        // With the split axis outermost, each rank's part is one run of memory.
        let others = (0..s.x.sizes().len()).filter(|&axis| axis != op.axis);
        let order = Vec::from_iter([op.axis].into_iter().chain(others));
        s.x.set_order(&order);
        s.y.set_order(&order);
        s.received.resize_each(0, if op.combines && !op.sums_gradient { 0 } else { s.x.count() });
        Ok(op.clone())
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        if self.combines {
            return self.gather(t.x.read(), t.y.overwrite());
        }
        t.y.overwrite().copy_from_slice(self.own(t.x.read()));
        Ok(())
    }
}

impl BackwardKernel for Parts {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let Some(dx) = t.x.grad_target() else { return Ok(()) };
        let (dy, received) = (t.y.grad(), t.received.overwrite());
        if self.sums_gradient {
            return self.ranks.scatter_sum(self.place, dy, received, self.pieces).map(|()| store(dx, received));
        }
        if self.combines {
            store(dx, self.own(dy));
            return Ok(());
        }
        self.gather(bytemuck::cast_slice(dy), bytemuck::cast_slice_mut(received)).map(|()| store(dx, received))
    }
}

/// Which way a tensor is summed over the ranks.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Summed {
    /// Reduction: the value is summed, and its gradient is passed on.
    Value,
    /// Replicate: the value is passed on, and its gradient is summed.
    Gradient,
    /// The value is about to be added to a partial sum, as a bias is, so only the first rank passes it on.
    Later,
}

/// Reduction or replicate. Each is the other's backward.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sums {
    pub summed: Summed,
    #[serde(skip)]
    pub place: usize,
    #[serde(skip)]
    pub ranks: Ranks,
}

#[operator(Sums, name = "exchange_sums", rules)]
pub(crate) struct SumsCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output(in_place = x)]
    y: Tensor<S, E>,
    /// In backward, the summed gradient.
    #[scratch]
    sum: [f32],
}

impl Rules for Sums {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }

    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }
}

impl Kernel for Sums {
    type Op = Self;
    type Device = Cpu;

    // The tensors stay row-major: ranks with parts of different sizes might else choose different layouts.
    fn init(op: &Self, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        s.sum.resize_each(0, if op.summed == Summed::Gradient { s.x.count() } else { 0 });
        Ok(op.clone())
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        let (x, y) = (t.x.read(), t.y.overwrite());
        x.into_iter().for_each(|x| y.copy_from_slice(x));
        match self.summed {
            Summed::Value => self.ranks.sum_floats(Tag::Operator, self.place, y)?,
            Summed::Later if self.ranks.rank() > 0 => y.fill(0.0),
            Summed::Later | Summed::Gradient => {}
        }
        Ok(())
    }
}

impl BackwardKernel for Sums {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let Some(dx) = t.x.grad_target() else { return Ok(()) };
        if self.summed != Summed::Gradient {
            store(dx, t.y.grad());
            return Ok(());
        }
        let sum = t.sum.overwrite();
        sum.copy_from_slice(t.y.grad());
        self.ranks.sum_floats(Tag::Operator, self.place, sum).map(|()| store(dx, sum))
    }
}

pub(super) fn store(target: Target<'_>, values: &[f32]) {
    match target.store {
        Store::Overwrite => target.values.copy_from_slice(values),
        Store::Add => target.values.iter_mut().zip(values).for_each(|(sum, value)| *sum += value),
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use slotgrad_kernels::cuda::Collective;

    use super::*;
    use crate::ops::gpu::cuda::*;

    /// Stores so many floats in `to`.
    fn store(cuda: &Raw, from: u64, to: Out, count: usize) -> Result<()> {
        if to.is_wanted() {
            cuda.transfer(&Transfer::new(&[count], (F32, &[1]), (F32, &[1])), from, to)
        } else {
            Ok(())
        }
    }

    impl Parts {
        /// The address and the length of a rank's part, given those of the whole.
        fn locate(&self, rank: usize, whole: u64, bytes: usize) -> (u64, usize) {
            let (piece, share) = (bytes / self.pieces, self.ranks.share_of(rank, self.pieces));
            (whole + (share.start * piece) as u64, share.len() * piece)
        }

        fn gather_on(&self, cuda: &Raw, own: u64, whole: u64, bytes: usize) -> Result<()> {
            let (place, len) = self.locate(self.ranks.rank(), whole, bytes);
            cuda.copy(own, place, len)?;
            let each = (0..self.ranks.count()).map(|rank| (rank, self.locate(rank, whole, bytes)));
            let ranges = Vec::from_iter(each.map(|(rank, (address, len))| (Collective::From(rank), address, len)));
            self.ranks.run(cuda, self.place, &ranges)
        }
    }

    cuda_kernel!([Parts] {
        init(op, s, _) -> Parts { host::<Parts>(op, s)? }
        forward(op, t, cuda) {
            let (x, y) = (t.x.read(), t.y.overwrite());
            if op.combines {
                return op.gather_on(cuda, x.at(), y.at(), y.count());
            }
            let (own, len) = op.locate(op.ranks.rank(), x.at(), x.count());
            cuda.copy(own, y, len)
        }
        backward(op, t, cuda) {
            let (dy, dx, received) = (t.y.grad(), Out::from(t.x.grad_target()), t.received.overwrite());
            if op.sums_gradient {
                let each = (0..op.ranks.count()).map(|root| {
                    let (terms, len) = op.locate(root, dy.at(), dy.count() * size_of::<f32>());
                    (Collective::SumTo { root, target: received.at() }, terms, len)
                });
                op.ranks.run(cuda, op.place, &Vec::from_iter(each))?;
                return store(cuda, received.at(), dx, received.count());
            }
            if op.combines {
                let (own, len) = op.locate(op.ranks.rank(), dy.at(), dy.count() * size_of::<f32>());
                return store(cuda, own, dx, len / size_of::<f32>());
            }
            op.gather_on(cuda, dy.at(), received.at(), received.count() * size_of::<f32>())?;
            store(cuda, received.at(), dx, received.count())
        }
    });

    cuda_kernel!([Sums] {
        init(op, s, _) -> Sums { host::<Sums>(op, s)? }
        forward(op, t, cuda) {
            let (x, y) = (t.x.read(), t.y.overwrite());
            let (y, bytes) = (y.at(), y.count() * size_of::<f32>());
            x.map_or(Ok(()), |x| cuda.copy(x, y, bytes))?;
            match op.summed {
                Summed::Value => op.ranks.run(cuda, op.place, &[(Collective::Sum, y, bytes)]),
                Summed::Later if op.ranks.rank() > 0 => cuda.fill_zeros(y, bytes),
                Summed::Later | Summed::Gradient => Ok(()),
            }
        }
        backward(op, t, cuda) {
            let (dy, dx, sum) = (t.y.grad(), Out::from(t.x.grad_target()), t.sum.overwrite().at());
            if op.summed != Summed::Gradient {
                return store(cuda, dy.at(), dx, dy.count());
            }
            let bytes = dy.count() * size_of::<f32>();
            cuda.copy(dy, sum, bytes)?;
            op.ranks.run(cuda, op.place, &[(Collective::Sum, sum, bytes)])?;
            store(cuda, sum, dx, dy.count())
        }
    });
}
