//! Sessions, the planner, devices and data, through the public interface.

mod accumulation;
mod common;
mod data;
mod devices;
mod memory;
mod optimizers;
mod random_graphs;
mod sessions;
