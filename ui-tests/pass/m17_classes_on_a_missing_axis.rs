// Classes along an axis that the logits do not have

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, logits) = g.input("logits", (Batch.of(4), Class.of(3)));
    let (_, labels) = g.index_input("labels", (Batch.of(4),));
    logits.cross_entropy(Class, labels).output();
    g.build().map(drop)
}
