// This language model would reach a wonderful loss, and then write nonsense. Stop it from cheating.

use slotgrad::prelude::*;

axes!(Batch, Seq, Token, Embed, Head);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let (tokens_key, tokens) = g.index_input("tokens", (Batch.of(2), Seq.of(12)));
    let (next_key, next) = g.index_input("next", (Batch.of(2), Seq.of(12)));
    let x = tokens.embedding("tokens", Token.of(11), Embed.of(8));
    let heads = MultiHead::new(Head.of(2), Attend::over(Seq));
    let x = x + x.multi_head_attention("attention", x, x, heads);
    let loss = x.linear("out", Token.of(11)).cross_entropy(Token, next).output();

    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.01)).build()?;
    let text = Vec::from_iter((0..25i64).map(|index| (index * index + index / 3) % 11));
    session.forward(&Feed::new().with(tokens_key, &text[..24]).with(next_key, &text[1..]))?.backward()?.update()?;
    Ok(())
}
