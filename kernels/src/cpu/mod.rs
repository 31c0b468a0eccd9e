//! Tuned kernels: vectorised, threaded, and free of allocation.
