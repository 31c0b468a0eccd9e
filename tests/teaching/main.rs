//! The course, its exercises and the pictures.

#[path = "../../examples/exercises/compiler.rs"]
mod compiler;
mod course;
mod exercises;
mod page;
mod pictures;
mod programs;
