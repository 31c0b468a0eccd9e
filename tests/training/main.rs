//! From users' files to a trained and saved model, through the public interface.

mod adapters;
mod arrays;
mod batching;
mod checkpoints;
mod common;
mod compression;
#[cfg(unix)]
mod crashes;
mod diagnosis;
mod encoding;
mod generation;
mod gguf;
mod loading;
mod onnx;
mod pickles;
mod pictures;
mod published;
mod recipes;
mod resuming;
mod stored;
mod tables;
mod traced;
mod trainer;
mod weights;
