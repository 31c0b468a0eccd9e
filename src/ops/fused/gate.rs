//! Images times a number for each of their channels, as in a squeeze-excite block, without repeating those for each pixel.

use slotgrad_kernels::gate;

use crate::ops::support::*;
use crate::ops::{Broadcast, Mul};

pub(super) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    let (first, second, sizes) = (pair.first(), pair.second(), pair.type_of(pair.link()).sizes());
    let (axes, gates) = (&first.operator::<Broadcast>()?.axes, first.value("x")?);
    second.operator::<Mul>()?;
    let x = ["a", "b"].into_iter().filter_map(|slot| second.value(slot)).find(|&value| value != pair.link())?;
    let is_by_channel =
        axes.starts_with(&[0, 1]) && sizes.len() == 4 && pair.type_of(gates).sizes().starts_with(&sizes[..2]);
    let fits = is_by_channel && pair.type_of(gates).count() == sizes[0] * sizes[1] && !sizes.contains(&0);
    fits.then(|| Fused::new(Gate).bind("x", [x]).bind("gates", [gates]).bind("y", second.values("y")))
}

#[derive(Serialize, Deserialize)]
struct Gate;

#[operator(Gate, name = "fused_gate", kernel = GateKernel, rules)]
struct GateCall<S: Shape, G: Shape, E: Float> {
    #[input(saved)]
    x: Tensor<S, E>,
    #[input(saved)]
    gates: Tensor<G, E>,
    #[output]
    y: Tensor<S, E>,
    #[scratch]
    totals: [f32],
}

impl Rules for Gate {
    fn is_total(&self) -> bool {
        true
    }

    fn is_cheap(&self) -> bool {
        true
    }
}

struct GateKernel(gate::Gate);

impl Kernel for GateKernel {
    type Op = Gate;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(_: &Gate, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let [images, channels, height, width] = sizes_of(s.x.sizes());
        let gate = gate::Gate { images, pixels: height * width, channels };
        [s.x, s.y].into_iter().for_each(|own| own.set_order(&CHANNELS_LAST));
        s.totals.resize_each(0, gate.scratch(cpu.engine()));
        Ok(Self(gate))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.apply(cpu.engine(), t.x.read(), t.gates.read(), Target::overwrite(t.y.overwrite()));
        Ok(())
    }
}

impl BackwardKernel for GateKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (x, gates, dy) = (t.x.read(), t.gates.read(), t.y.grad());
        if let Some(dgates) = t.gates.grad_target() {
            self.0.gates_gradient(cpu.engine(), x, dy, dgates, t.totals.overwrite());
        }
        t.x.grad_target().into_iter().for_each(|dx| self.0.apply(cpu.engine(), dy, gates, dx));
        Ok(())
    }
}
