// Data of the wrong element type for an input

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (labels, _) = g.index_input("labels", (Batch.of(2),));
    let data: Vec<i64> = vec![3, 7];
    let _feed = Feed::new().with(labels, &data);
    Ok(())
}
