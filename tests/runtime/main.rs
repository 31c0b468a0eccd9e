//! Sessions, the planner, devices and data, through the public interface.

mod accumulation;
mod backing;
mod commits;
mod common;
mod costs;
mod custom_gradients;
mod data;
mod defaults;
mod definitions;
mod derivatives;
mod devices;
mod growth;
mod kernel_structure;
mod kernels;
mod layers;
mod losses;
mod manager;
mod memory;
mod nan;
mod optimizers;
mod packing;
mod parallel;
mod precision;
mod probe;
mod random_graphs;
mod running_ahead;
mod scans;
mod search;
mod sessions;
mod shortcuts;
mod structure;
mod tables;
#[path = "../gpu/device.rs"]
mod test_gpu;
mod traced;
