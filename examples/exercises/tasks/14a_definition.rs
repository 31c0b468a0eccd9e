// Make it compile. The operator should subtract from each row the mean of that row.

use slotgrad::prelude::*;
use slotgrad::{Define, Results, Slots, operator};

axes!(Batch, Feature);

#[derive(serde::Serialize, serde::Deserialize)]
struct Centre;

#[operator(Centre, name = "exercise.centre", defined)]
struct CentreCall<L: Shape, A: Axis> {
    #[input]
    x: Tensor<(L, A)>,
    #[output]
    y: Tensor<(L, A)>,
}

impl Define for Centre {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x - t.x.mean(Self::A)
    }
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.constant((Batch.of(2), Feature.of(2)), &[1f32, 3.0, 10.0, 20.0]);
    let y = Centre.call(&g).x(x).finish().output();
    assert_eq!(*Session::inference(g.build()?).build()?.predict(&Feed::new(), y)?, [-1.0, 1.0, -5.0, 5.0]);
    Ok(())
}
