// Make it compile. The program should look up a vector for each token.

use slotgrad::prelude::*;

axes!(Seq, Token, Embed);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (_, tokens) = g.input("tokens", (Seq.up_to(8),));
    tokens.embedding("tokens", Token.of(26), Embed.of(4)).output();
    g.build().map(drop)
}
