// Make it compile. The function should give the dot product of each query with each key.

use slotgrad::prelude::*;

axes!(Query, Key, Depth);

fn scores<'g>(queries: Tensor<'g, (Query, Depth)>, keys: Tensor<'g, (Key, Depth)>) -> Tensor<'g, (Query, Key)> {
    queries.matmul(keys)
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let queries = g.constant((Query.of(1), Depth.of(2)), &[1f32, 10.0]);
    let keys = g.constant((Key.of(2), Depth.of(2)), &[1f32, 2.0, 3.0, 4.0]);
    let scores = scores(queries, keys).output();
    assert_eq!(*Session::inference(g.build()?).build()?.predict(&Feed::new(), scores)?, [21.0, 43.0]);
    Ok(())
}
