// An ordinary tensor bound to a `state` slot

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let mean = g.state("mean", (Class.of(3),), Init::zeros());
    slotgrad::ops::ReadState.call(&g).state(mean).finish().relu().output();
    g.build().map(drop)
}
