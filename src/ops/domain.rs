//! The values that operators are defined for. One outside them is an error of the step, as a bad label is.
//!
//! A kernel checks its operands itself. A definition passes them through one of the two operators here.

use slotgrad_kernels::{Allowed, IndexError};

use super::support::*;

/// How far rounding may carry a probability past 0 or 1: one step of an `f16`.
const ROUNDING: f32 = 1.0 / 1024.0;

/// What the elements of an operand stand for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Domain {
    /// A probability that a loss compares a prediction with.
    Target,
    /// A prediction that is a probability.
    Probability,
    /// A prediction that is the logarithm of a probability.
    LogProbability,
    ClassWeight,
    /// A logit from which a class is drawn.
    Logit,
    /// A value that is put in order with others.
    Ranked,
    /// A float that becomes an integer.
    Truncated,
    /// What is left on the diagonal of a matrix that is factored.
    Pivot,
}

impl Domain {
    /// A loss lets NaN through: it then is NaN itself, unless the caller masks that element out. Ranks, draws and
    /// integers have no NaN in which it could show.
    pub fn allowed(self) -> Allowed {
        let (low, high, nan) = match self {
            Self::Target | Self::Probability => (-ROUNDING, 1.0 + ROUNDING, true),
            Self::LogProbability => (f32::NEG_INFINITY, ROUNDING, true),
            Self::ClassWeight => (0.0, f32::MAX, false),
            Self::Logit => (f32::NEG_INFINITY, f32::MAX, false),
            Self::Ranked | Self::Truncated => (f32::NEG_INFINITY, f32::INFINITY, false),
            Self::Pivot => (f32::MIN_POSITIVE, f32::INFINITY, true),
        };
        Allowed { low, high, nan }
    }

    /// Fails at the first of `values` that lies outside.
    pub fn check(self, cpu: &Cpu, values: &[f32]) -> Result<()> {
        let outside = self.allowed().first_outside(cpu.engine(), values);
        outside.map_or(Ok(()), |position| Err(self.error(position, values[position])))
    }

    pub fn error(self, position: usize, value: f32) -> Error {
        let (noun, fault, fix) = match self {
            Self::Target => ("target", "is no probability", "scale or recode the targets to lie between 0 and 1"),
            Self::Probability => (
                "prediction",
                "is no probability",
                "apply `sigmoid` first, or pass logits to `binary_cross_entropy_with_logits`",
            ),
            Self::LogProbability => {
                ("prediction", "is above 0, so it is no log-probability", "pass the result of `log_softmax`")
            }
            Self::ClassWeight => ("class weight", "cannot weigh a loss", "give finite weights of 0 or more"),
            Self::Logit => ("logit", "gives no probability", "check the data, the weights and the temperature"),
            Self::Ranked => ("value", "has no rank", "check the data and the weights, or replace it with `select`"),
            Self::Truncated => ("value", "cannot become an integer", "check the data, or replace it with `select`"),
            Self::Pivot => ("pivot", "shows that the matrix is not positive definite", "add a little to its diagonal"),
        };
        let kind = if value.is_nan() { ErrorKind::NonFinite } else { ErrorKind::Domain };
        Error::new(kind, format!("the {noun} {value} at position {position} {fault}: {fix}"))
    }
}

/// The same values, which must lie in the domain.
#[operator(Domain, name = "check_domain", rules)]
pub(crate) struct DomainCall<S: Shape> {
    #[input(passes_grad)]
    x: Tensor<S>,
    #[output(in_place = x)]
    y: Tensor<S>,
}

impl Rules for Domain {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }

    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }
}

impl Kernel for Domain {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let y = t.y.overwrite();
        t.x.read().into_iter().for_each(|x| y.copy_from_slice(x));
        self.check(cpu, y)
    }
}

impl BackwardKernel for Domain {
    fn backward(&mut self, _: Backward<Self>, _: &Cpu) -> Result<()> {
        Ok(())
    }
}

impl<S: Shape> Tensor<'_, S> {
    /// The same values, which must lie in `domain`.
    pub(super) fn within(self, domain: Domain) -> Self {
        domain.call(self.graph()).x(self).finish()
    }
}

/// What the integers of an operand choose.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Index {
    /// A class.
    Label,
    /// A row of a table.
    Id,
    /// A position along an axis.
    Position,
    /// How many steps a sequence has.
    Length,
    /// A place in a key-value cache.
    Cache,
    /// 1 where an integer is divided by 0.
    Divisor,
    /// 1 where a target of a CTC loss is the blank.
    Blank,
    /// 1 where a sample of a CTC loss has more steps than the logits.
    Steps,
    /// 1 where it has more targets than their tensor.
    Targets,
}

impl Index {
    pub fn error(self, IndexError { position, index, bound }: IndexError) -> Error {
        let among = |plural| format!("is out of range: there are {bound} {plural}, counted from 0");
        let (noun, fault) = match self {
            Self::Label => ("label", among("classes")),
            Self::Id => ("id", among("rows")),
            Self::Position => ("index", among("positions")),
            Self::Length => ("length", format!("must lie between 0 and {}", bound - 1)),
            Self::Divisor => {
                let message =
                    format!("the divisor at position {position} is 0: check the data, or replace it with `select`");
                return Error::new(ErrorKind::Domain, message);
            }
            Self::Blank => {
                let message =
                    format!("the target at position {position} is the blank: give the blank a class of its own");
                return Error::new(ErrorKind::Index, message);
            }
            Self::Steps | Self::Targets => {
                let what = if matches!(self, Self::Steps) { "steps" } else { "targets" };
                let fault = format!("sample {position} has a negative number of {what}, or more than its tensor holds");
                return Error::new(
                    ErrorKind::Index,
                    format!("{fault}: `lengths` has the steps first, and then the targets"),
                );
            }
            Self::Cache => {
                let fix = "call `reset_state` before another text, or give the cache a larger capacity";
                return Error::new(
                    ErrorKind::Index,
                    format!("the cache is full: it has room for {bound} tokens, so {fix}"),
                );
            }
        };
        Error::new(ErrorKind::Index, format!("the {noun} {index} at position {position} {fault}"))
    }
}

builtin!(InRange);

/// The same indices, which must lie in `0..bound`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct InRange {
    kind: Index,
    pub bound: usize,
}

#[operator(InRange, name = "check_range", rules)]
pub(crate) struct InRangeCall<S: Shape, I: Integer> {
    #[input]
    x: Tensor<S, I>,
    #[output]
    y: Tensor<S, i64>,
}

impl Rules for InRange {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

impl Kernel for InRange {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.y.overwrite().copy_from_slice(t.x.read());
        IndexError::check(t.x.read(), self.bound, None).map_err(|error| self.kind.error(error))
    }
}

impl<S: Shape> Tensor<'_, S, i64> {
    /// The same indices, which must lie in `0..bound`.
    pub(super) fn below(self, bound: usize, kind: Index) -> Self {
        InRange { kind, bound }.call(self.graph()).x(self).finish()
    }
}

impl<'g, S: Shape> Tensor<'g, S, bool> {
    /// Zeros, unless this mask is true anywhere, which is an error of the step. The check runs only if they are used.
    pub(super) fn refused(self, kind: Index) -> Tensor<'g, S, i64> {
        self.to_i64().below(1, kind)
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl Domain {
    /// The error of a GPU's fault, which names its domain by its number.
    fn describe([position, bits, domain]: [i64; 3]) -> Error {
        use Domain::*;
        let all = [Target, Probability, LogProbability, ClassWeight, Logit, Ranked, Truncated, Pivot];
        all[domain as usize].error(position as usize, f32::from_bits(bits as u32))
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl Index {
    /// What makes the error of a GPU's fault, whose details are the position, the index and the bound.
    fn describer(self) -> crate::gpu::faults::Describe {
        fn found([position, index, bound]: [i64; 3]) -> IndexError {
            IndexError { position: position as usize, index, bound: bound as usize }
        }
        match self {
            Self::Label => |at| Self::Label.error(found(at)),
            Self::Id => |at| Self::Id.error(found(at)),
            Self::Position => |at| Self::Position.error(found(at)),
            Self::Cache => |at| Self::Cache.error(found(at)),
            Self::Divisor => |at| Self::Divisor.error(found(at)),
            Self::Blank => |at| Self::Blank.error(found(at)),
            Self::Steps => |at| Self::Steps.error(found(at)),
            Self::Targets => |at| Self::Targets.error(found(at)),
            Self::Length => |at| Self::Length.error(found(at)),
        }
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    impl Domain {
        /// Raises a fault at the first of `values` that lies outside.
        pub fn watch(self, cuda: &Raw, values: Slice<'_, f32>) -> Result<()> {
            self.watch_lines(cuda, values, 1, 1)
        }

        /// The same for a tensor whose axis of size `len` has been put last, behind axes with `inner` positions in all.
        pub fn watch_lines(self, cuda: &Raw, values: Slice<'_, f32>, len: usize, inner: usize) -> Result<()> {
            let (Allowed { low, high, nan }, grid) = (self.allowed(), cuda.quads(values.count()));
            let searched: [u64; 4] = joined([values.at()].into_iter().chain(words([values.count(), len, inner])));
            let (blocks, fault) = (grid.count(0), cuda.fault(Self::describe)?);
            let found = cuda.temporary(Temporary::Kernel, blocks * size_of::<i64>())?;
            launch!(cuda, DOMAIN.find_outside, grid; searched, low, high, nan, found)?;
            launch!(cuda, DOMAIN.report_outside, Grid::blocks(blocks.min(1)); searched, found, blocks, self as usize, fault)
        }
    }

    impl Index {
        /// Raises a fault at the first of `indices` that is neither below `bound` nor `exempt`.
        pub fn watch(self, cuda: &Raw, indices: Slice<'_, i64>, bound: usize, exempt: Option<i64>) -> Result<()> {
            cuda.check_indices(indices, bound, exempt, self.describer())
        }
    }

    cuda_kernel!([Domain] {
        init(&op, _, _) -> Domain { op }
        forward(domain, t, cuda) {
            let y = t.y.overwrite();
            t.x.read().into_iter().try_for_each(|x| cuda.copy(x, y.at(), x.count() * size_of::<f32>()))?;
            domain.watch(cuda, y.as_slice())
        }
        backward(_, _t, _) { Ok(()) }
    });

    cuda_kernel!([InRange] {
        init(&op, _, _) -> InRange { op }
        forward(op, t, cuda) {
            op.kind.watch(cuda, t.x.read(), op.bound, None)?;
            cuda.copy(t.x.read(), t.y.overwrite(), t.x.read().count() * size_of::<i64>())
        }
    });
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use super::*;
    use crate::ops::gpu::wgpu::*;

    impl Domain {
        /// Raises a fault at the first of `values` that lies outside.
        pub fn guard(self, wgpu: &Wgpu, values: Bound) -> Result<()> {
            self.guard_lines(wgpu, values, 1, 1)
        }

        /// The same for a tensor whose axis of size `len` has been put last, behind axes with `inner` positions in all.
        pub fn guard_lines(self, wgpu: &Wgpu, values: Bound, len: usize, inner: usize) -> Result<()> {
            let Allowed { low, high, nan } = self.allowed();
            let own = wgpu
                .kernel("check_values")
                .sizes(["len", "inner", "allows_nan", "domain"], [len, inner, nan.into(), self as usize]);
            let own = own.float("low", low).float("high", high).read("x", values).fault(Self::describe);
            own.reduce("check_values", Total::Least, [values.count().min(1), values.count()], true)
        }
    }

    impl Index {
        /// Raises a fault at the first of `indices` that is neither below `bound` nor `exempt`.
        pub fn guard(self, wgpu: &Wgpu, indices: Bound, bound: usize, exempt: Option<i64>) -> Result<()> {
            check_indices(wgpu, indices, bound, exempt, self.describer())
        }
    }

    wgpu_kernel!([Domain] {
        init(&op, _, _) -> Domain { op }
        forward(domain, t, wgpu) {
            let y = t.y.out();
            wgpu.copy(t.x.values(), y).and_then(|()| domain.guard(wgpu, y))
        }
        backward(_, _t, _) { Ok(()) }
    });

    wgpu_kernel!([InRange] {
        init(&op, _, _) -> InRange { op }
        forward(op, t, wgpu) { op.kind.guard(wgpu, t.x.values(), op.bound, None).and_then(|()| wgpu.copy(t.x.values(), t.y.out())) }
    });
}
