// Token ids where numbers belong

include!("../setup.rs");

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, ids) = g.index_input("ids", (Batch.of(4), Key.of(8)));
    ids.linear("fc", Class.of(3)).output(); //~ this operation needs floating-point numbers, but the tensor holds `i64`
    g.build().map(drop)
}
