//! The procedural macros of slotgrad.
