//! Text from a language model, token by token.

use std::fmt;
use std::ops::Range;

use super::decoding::{Cached, Capacity, Model, Network, Rows};
use super::{Decoder, Sampler};
use crate::error::ensure;
use crate::session::phase::Kind;
use crate::{Result, Session};

/// The room of the smallest cache.
const LEAST_ROOM: usize = 64;

/// Continues texts with the weights of a session, and a key-value cache.
///
/// It shares the session's weights, adapters and device, so it sees what that learns later. The cache doubles as a text
/// grows, so time and memory follow the text and not the capacity.
pub struct Generator {
    model: Model,
    /// Those that texts have needed so far.
    caches: Vec<Cached>,
    capacity: usize,
    slides: bool,
    sampler: Sampler,
    ends: Vec<i64>,
}

/// Texts that are being continued.
struct Run {
    /// All have one length, with `None` for their padding: before a prompt, and after a text has ended.
    texts: Vec<Vec<Option<i64>>>,
    /// What an encoder has made of the prompts, if the model has one.
    memory: Rows<f32>,
    /// The cache in use, and the columns of the texts that it holds.
    cache: usize,
    held: Range<usize>,
}

macro_rules! sampling {
    ($($method:ident($value:ident: $type:ty);)*) => {$(
        #[doc = concat!("See [`Sampler::", stringify!($method), "`].")]
        #[must_use]
        pub fn $method(self, $value: $type) -> Self {
            Self { sampler: self.sampler.$method($value), ..self }
        }
    )*};
}

impl Generator {
    /// A generator for the `decoder` whose weights `session` has. A text that outgrows the decoder's context, or the
    /// [`capacity`](Self::capacity), is an error.
    #[track_caller]
    pub fn of<K: Kind>(session: &Session<K>, decoder: impl Decoder) -> Result<Self> {
        let capacity = decoder.context();
        Self::with(session, Network::Decoder(Box::new(decoder)), capacity)
    }

    /// A generator for texts of any length. It remembers `capacity` tokens, or the decoder's context if that is less. When a
    /// text outgrows them, it forgets the earlier half and goes on.
    #[track_caller]
    pub fn new<K: Kind>(session: &Session<K>, decoder: &(impl Decoder + Clone), capacity: usize) -> Result<Self> {
        let (capacity, network) = (capacity.min(decoder.context()), Network::Decoder(Box::new(decoder.clone())));
        Ok(Self { slides: true, ..Self::with(session, network, capacity)? })
    }

    #[track_caller]
    pub(super) fn with<K: Kind>(session: &Session<K>, network: Network, capacity: usize) -> Result<Self> {
        let (weights, device) = (session.weights().clone(), session.device().clone());
        let model = Model { network, weights, device, adaptation: session.adaptation()?.cloned() };
        let mut generator =
            Self { model, caches: Vec::new(), capacity, slides: false, sampler: Sampler::new(), ends: Vec::new() };
        // A decoder that does not fit the session is found here, and not at the first text.
        generator.cache_for(Capacity { texts: 1, tokens: 1, source: 1 }).map(|_| generator)
    }

    /// The most tokens that the cache may hold of each text, prompt included, if that is fewer than it would.
    #[must_use]
    pub fn capacity(self, tokens: usize) -> Self {
        Self { capacity: self.capacity.min(tokens), ..self }
    }

    sampling! {
        temperature(temperature: f32);
        top_k(k: usize);
        top_p(p: f32);
        repetition_penalty(penalty: f32);
        seed(seed: u64);
    }

    /// Ends a text where this token is drawn, and leaves it out. Several calls add up.
    #[must_use]
    pub fn end_token(mut self, token: i64) -> Self {
        self.ends.push(token);
        self
    }

    /// Up to `count` tokens that follow `prompt`. Each call draws anew.
    #[track_caller]
    pub fn generate(&mut self, prompt: &[i64], count: usize) -> Result<Vec<i64>> {
        self.generate_batch(&[prompt], count).map(|mut texts| texts.remove(0))
    }

    /// The same for several prompts of any lengths at once, which reads the weights only once for each step of them all.
    #[track_caller]
    pub fn generate_batch(&mut self, prompts: &[impl AsRef<[i64]>], count: usize) -> Result<Vec<Vec<i64>>> {
        let mut run = self.start(prompts)?;
        let first = run.texts[0].len();
        while run.texts[0].len() - first < count && self.step(&mut run)? {}
        Ok(run.texts.iter().map(|text| text[first..].iter().flatten().copied().collect()).collect())
    }

    /// Gives the tokens that follow `prompt` one by one, each as it is asked for, up to an end token or an error.
    pub fn stream(&mut self, prompt: &[i64]) -> impl Iterator<Item = Result<i64>> + use<'_> {
        let mut run = Some(self.start(&[prompt]));
        std::iter::from_fn(move || {
            let next = run.take()?.and_then(|mut own| {
                let token = self.step(&mut own)?.then(|| own.texts[0].last().copied().flatten()).flatten();
                run = token.map(|_| Ok(own));
                Ok(token)
            });
            next.transpose()
        })
    }

    fn start(&self, prompts: &[impl AsRef<[i64]>]) -> Result<Run> {
        let prompts = Vec::from_iter(prompts.iter().map(AsRef::as_ref));
        let has_tokens = !prompts.is_empty() && prompts.iter().all(|prompt| !prompt.is_empty());
        ensure!(has_tokens, Feed, "the prompt is empty: give at least one token");
        self.sampler.check()?;
        let longest = prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(0);
        let padded = |prompt: &&[i64]| {
            std::iter::repeat_n(None, longest - prompt.len()).chain(prompt.iter().copied().map(Some)).collect()
        };
        let mut run =
            Run { texts: prompts.iter().map(padded).collect(), memory: Rows::default(), cache: 0, held: 0..0 };
        if let Network::Translator(t5) = &self.model.network {
            run.memory = self.model.remember(t5, prompts.len(), Rows::of(run.texts.iter().flatten().copied()))?;
            run.texts.fill(vec![Some(t5.start)]);
        }
        Ok(run)
    }

    /// Adds a token to each text that has not ended, and says whether any goes on.
    #[track_caller]
    fn step(&mut self, run: &mut Run) -> Result<bool> {
        let (length, capacity, mut first) = (run.texts[0].len(), self.capacity, run.held.start);
        if length - first > capacity {
            let fix = "give a shorter prompt, or ask for fewer tokens";
            ensure!(
                self.slides,
                Index,
                "the cache is full: it has room for {capacity} tokens, and the text has {length}: {fix}"
            );
            first = length - if run.held.is_empty() { capacity } else { capacity.div_ceil(2) };
        }
        if run.held.is_empty() || run.held.start != first || length - first > self.caches[run.cache].room.tokens {
            let room = Capacity {
                texts: run.texts.len(),
                tokens: length - first,
                source: run.memory.mask.len() / run.texts.len(),
            };
            (run.cache, run.held) = (self.cache_for(room)?, first..first);
            self.caches[run.cache].session.reset_state();
        }
        let logits = self.caches[run.cache].take(&run.texts, run.held.end..length, &run.memory)?;
        run.held.end = length;
        let vocabulary = (logits.len() / run.texts.len()).max(1);
        for (row, text) in run.texts.iter_mut().enumerate() {
            let (logits, earlier) = (
                logits.chunks(vocabulary).nth(row).unwrap_or_default(),
                Vec::from_iter(text.iter().flatten().copied()),
            );
            let token = text[length - 1].map(|_| self.sampler.choose(logits, &earlier)).transpose()?;
            text.push(token.filter(|token| !self.ends.contains(token)));
        }
        Ok(run.texts.iter().any(|text| text[length].is_some()))
    }

    /// The position of a cache with at least this room, which is built if no text has needed it yet.
    #[track_caller]
    fn cache_for(&mut self, needed: Capacity) -> Result<usize> {
        ensure!(self.capacity > 0, Setting, "a generator must remember at least one token");
        let source = if matches!(self.model.network, Network::Translator(_)) { needed.source } else { 0 };
        let room =
            Capacity { tokens: needed.tokens.max(LEAST_ROOM).next_power_of_two().min(self.capacity), source, ..needed };
        self.caches.retain(|cache| Capacity { tokens: room.tokens, ..cache.room } == room);
        if let Some(position) = self.caches.iter().position(|cache| cache.room == room) {
            return Ok(position);
        }
        self.caches.push(self.model.cached(room)?);
        Ok(self.caches.len() - 1)
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator")
            .field("capacity", &self.capacity)
            .field("sampler", &self.sampler)
            .finish_non_exhaustive()
    }
}
