// `f32` added to `bf16`

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.of(4),));
    let half = x.to_bf16();
    (x + half.to_f32()).relu().output();
    g.build().map(drop)
}
