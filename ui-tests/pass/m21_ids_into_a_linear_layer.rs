// Token ids where numbers belong

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, ids) = g.index_input("ids", (Batch.of(4), Key.of(8)));
    ids.embedding("tokens", Class.of(9), Hidden.of(4)).linear("fc", Class.of(3)).output();
    g.build().map(drop)
}
