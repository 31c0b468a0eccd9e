//! Train neural networks with programs that the compiler checks.
