//! Mistakes of attention and of language models.

use super::*;

const LENGTH: usize = 8;
const TOKENS: usize = 11;

type Sequence<'g> = Tensor<'g, (Batch, Seq, Embed)>;

/// The warnings of one step of `model` on 4 sequences of tokens.
pub fn language_model(
    tokens: &[i64],
    labels: &[i64],
    model: impl for<'g> FnOnce(Sequence<'g>) -> Sequence<'g>,
) -> Found {
    let g = GraphBuilder::new();
    let (input, ids) = g.index_input("tokens", (Batch.up_to(8), Seq.up_to(LENGTH)));
    let (targets, y) = g.index_input("labels", (Batch.up_to(8), Seq.up_to(LENGTH)));
    let logits = model(ids.embedding("embed", Vocab.of(TOKENS), Embed.of(8))).linear("head", Class.of(TOKENS));
    let classes = if labels.contains(&-1) { Classes::new(Class).ignore(-1) } else { Classes::new(Class) };
    let loss = logits.cross_entropy(classes, y).output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.01)).build()?;
    session.forward(&Feed::new().with(input, tokens).with(targets, labels).size(Seq, LENGTH))?.backward()?.update()?;
    Ok(session.warnings())
}

/// Tokens, and the ones that follow them.
pub fn text() -> [Vec<i64>; 2] {
    let all = indices(4 * LENGTH + 1, TOKENS, 3);
    [all[..4 * LENGTH].to_vec(), all[1..].to_vec()]
}

pub fn attended(x: Sequence<'_>, causal: bool) -> Sequence<'_> {
    x.multi_head_attention("attention", x, x, MultiHead::new(Head.of(2), Attend::over(Seq).causal(causal)))
}

/// Attention that is written out, with this factor on its scores and this `softmax` of them.
fn by_hand<'g>(
    x: Sequence<'g>,
    factor: Option<f32>,
    softmax: impl FnOnce(Tensor<'g, (Batch, Query, Key)>) -> Tensor<'g, (Batch, Query, Key)>,
) -> Sequence<'g> {
    let queries = x.linear("query", Hidden.of(32)).rename(Seq, Query);
    let keys = x.linear("key", Hidden.of(32)).rename(Seq, Key).permute((Batch, Hidden, Key));
    let scores = queries.matmul(keys);
    softmax(factor.map_or(scores, |factor| scores * factor)).dropout(0.1).matmul(x.rename(Seq, Key)).rename(Query, Seq)
}

fn tagger(model: impl for<'g> FnOnce(Sequence<'g>) -> Sequence<'g>) -> Found {
    language_model(&text()[0], &indices(4 * LENGTH, TOKENS, 9), model)
}

#[test]
fn m56_the_softmax_of_attention_along_the_queries() {
    assert_warns(Lint::SoftmaxAlongQueries, "along Query", |wrong| {
        tagger(|x| by_hand(x, Some(0.18), |scores| if wrong { scores.softmax(Query) } else { scores.softmax(Key) }))
    });
}

#[test]
fn attention_whose_scores_are_not_scaled() {
    assert_warns(Lint::UnscaledAttention, "the root of 32", |wrong| {
        tagger(|x| by_hand(x, (!wrong).then_some(0.18), |scores| scores.softmax(Key)))
    });
}

#[test]
fn m57_tokens_as_their_own_labels() {
    let [tokens, next] = text();
    assert_warns(Lint::OwnLabels, "shift the labels", |wrong| {
        language_model(&tokens, if wrong { &tokens } else { &next }, |x| attended(x, true))
    });
    assert_warns(Lint::OwnLabels, "shift the labels", |wrong| {
        let g = GraphBuilder::new();
        let (_, all) = g.index_input("tokens", (Batch.of(2), Seq.of(LENGTH)));
        let [ids, labels] = if wrong { [all, all] } else { [0, 1].map(|start| all.slice(start, Seq.of(LENGTH - 1))) };
        let logits = ids.embedding("embed", Vocab.of(TOKENS), Class.of(TOKENS));
        let loss = logits.cross_entropy(Class, labels).output();
        Ok(Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?.warnings())
    });
}

#[test]
fn m62_predicting_the_next_token_while_seeing_it() {
    let [tokens, next] = text();
    assert_warns(Lint::SeesNextToken, "`causal`", |wrong| language_model(&tokens, &next, |x| attended(x, !wrong)));
    assert_warns(Lint::SeesNextToken, "cannot generate", |wrong| {
        language_model(&tokens, &next, |x| x.gru("gru", Seq, Recurrence::new(Embed.of(8)).reverse(wrong)).0)
    });
    // A mask of one's own, whose triangle is the wrong one.
    assert_warns(Lint::SeesNextToken, "cannot generate", |wrong| {
        language_model(&tokens, &next, |x| {
            by_hand(x, Some(0.18), |scores| {
                let query = x.graph().arange(scores.dim(Query)).broadcast_like(scores);
                let key = x.graph().arange(scores.dim(Key)).broadcast_like(scores);
                if wrong { key.greater_or_equal(query) } else { key.less_or_equal(query) }
                    .select(scores, -1e9)
                    .softmax(Key)
            })
        })
    });
}

#[test]
fn m62_in_windows_that_each_start_one_token_later() {
    let all = &text()[0];
    let [tokens, next] =
        [0, 1].map(|shift| Vec::from_iter((0..4).flat_map(|row| all[row + shift..][..LENGTH].to_vec())));
    assert_warns(Lint::SeesNextToken, "`causal`", |wrong| language_model(&tokens, &next, |x| attended(x, !wrong)));
}

#[test]
fn m62_in_a_trace_that_cuts_its_labels_from_its_tokens() {
    assert_warns(Lint::SeesNextToken, "`causal`", |wrong| {
        let mut session = Session::traced().optimizer(Adam::new(0.01)).build()?;
        let step = session.trace()?;
        let all = step.data((Batch.of(4), Seq.of(LENGTH)), &text()[0]);
        let [ids, labels] = [0, 1].map(|start| all.slice(start, Seq.of(LENGTH - 1)));
        let logits =
            attended(ids.embedding("embed", Vocab.of(TOKENS), Embed.of(8)), !wrong).linear("head", Class.of(TOKENS));
        step.backward(logits.cross_entropy(Class, labels))?.update()?;
        Ok(session.warnings())
    });
}

#[test]
fn padding_that_counts_toward_the_loss() {
    assert_warns(Lint::PaddingInLoss, "ignore(0)", |wrong| {
        let is_real = |at: usize| at % LENGTH < 3 + at / LENGTH;
        let tags = indices(4 * LENGTH, TOKENS - 1, 5).into_iter().enumerate();
        let labels = Vec::from_iter(tags.map(|(at, tag)| if is_real(at) { tag + 1 } else { -i64::from(!wrong) }));
        language_model(&text()[0], &labels, |x| x)
    });
}
