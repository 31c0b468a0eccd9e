// An ordinary tensor bound to a `state` slot

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let mean = g.weight("mean", (Class.of(3),), Init::zeros());
    slotgrad::ops::ReadState.call(&g).state(mean).finish().relu().output(); //~ the slot `state` of `read_state` takes a state
    g.build().map(drop)
}
