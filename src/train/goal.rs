//! Which validation score decides the best weights, and whether more of it is better.

use serde::{Deserialize, Serialize};

use crate::metrics::Scores;

/// Words in the names of scores of which less is better, and of those of which more is.
const LOWER: &str = "loss error errors err mse rmse mae mape msle rmsle nll entropy ce bce kl divergence perplexity ppl \
                     bpc bpb cer wer brier fid cost distance";
const HIGHER: &str = "accuracy acc f1 auc auroc auprc ap map precision recall r2 iou miou dice bleu rouge psnr ssim ndcg \
                      mrr mcc kappa correlation likelihood elbo reward return";

/// A score, and which way is better.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Goal {
    pub score: String,
    pub maximizes: bool,
}

impl Goal {
    /// The first of the scores whose name says which way is better, as `val_loss` or `top5 accuracy` does.
    pub fn guess(scores: &Scores) -> Option<Self> {
        scores.iter().find_map(|(name, _)| {
            let lower = name.to_lowercase();
            let has = |known: &str| {
                lower
                    .split(|each: char| !each.is_alphanumeric())
                    .any(|word| known.split_whitespace().any(|own| own == word))
            };
            // A word for "lower" wins, as in "Dice loss". The word "negative" turns the direction round, as in
            // "negative likelihood".
            let maximizes = if has(LOWER) { Some(false) } else { has(HIGHER).then_some(true) };
            Some(Self { score: name.to_owned(), maximizes: maximizes? != has("negative neg") })
        })
    }

    pub fn is_better(&self, score: f64, than: f64) -> bool {
        if self.maximizes { score > than } else { score < than }
    }

    pub fn describe(&self) -> String {
        format!("the {} `{}`", if self.maximizes { "highest" } else { "lowest" }, self.score)
    }
}
