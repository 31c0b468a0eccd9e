//! Plain loops with f64 accumulation: the specification of each tuned kernel.
