//! One thing that is wrong with a model.

use std::fmt;
use std::panic::Location;

use crate::draw::text::visible;

/// The kinds of [`Finding`], in the order in which one tends to cause another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Symptom {
    /// A sample's output depends on the other samples of its batch, in evaluation mode.
    MixesSamples,
    /// The labels are the next positions of an input, and the model can see them.
    SeesFuture,
    /// A layer's outputs are huge.
    ExplodingActivations,
    /// The loss or a gradient of the first step is NaN or infinite.
    NotFinite,
    /// Most units of an activation pass on no gradient, for any sample.
    DeadUnits,
    /// Most inputs of an activation that is flat at both ends lie at those ends.
    Saturated,
    /// A layer's outputs are almost 0.
    VanishingActivations,
    /// The gradient grows by orders of magnitude on its way back.
    ExplodingGradients,
    /// The gradient shrinks by orders of magnitude before it reaches the first layers.
    VanishingGradients,
    /// The first loss is far above that of a guess.
    LossAboveChance,
    /// The loss of a model that has not been trained is far below that of a guess.
    LossBelowChance,
    /// The loss diverges or stays high at the session's rate, and falls at a lower one.
    RateTooHigh,
    /// The loss hardly moves at the session's rate, and falls at a far higher one.
    RateTooLow,
    /// One update changes a weight by several times its own size.
    LargeUpdate,
    /// A weight that is not frozen does not change, though others do.
    NoUpdate,
    /// No rate lets the model learn even a few samples by heart.
    CannotOverfit,
}

/// One thing that is wrong. `Display` gives the user's line, the layer and the message.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub symptom: Symptom,
    /// The [layer](crate::session::Layer::name) or the weight at which it shows first, unless it is about the whole model.
    pub layer: Option<String>,
    /// Where the user's code made that layer. A graph that was loaded has no lines.
    pub location: Option<&'static Location<'static>>,
    /// What was measured, and what to try.
    pub message: String,
}

impl Finding {
    /// A finding about the whole model.
    pub(super) fn general(symptom: Symptom, message: String) -> Self {
        Self { symptom, layer: None, location: None, message }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.iter().try_for_each(|location| write!(f, "{location}: "))?;
        self.layer.iter().try_for_each(|layer| write!(f, "{}: ", visible(layer)))?;
        f.write_str(&visible(&self.message))
    }
}
