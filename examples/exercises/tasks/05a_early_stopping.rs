// Here are the losses of a run after each epoch. Make `best_epoch` choose the epoch whose weights should be kept.

use slotgrad::prelude::*;

struct Losses {
    training: [f32; 6],
    validation: [f32; 6],
    test: [f32; 6],
}

fn best_epoch(run: &Losses) -> Option<usize> {
    let losses = run.training;
    (0..losses.len()).min_by(|&a, &b| losses[a].total_cmp(&losses[b]))
}

fn main() -> Result<()> {
    let run = Losses {
        training: [1.5, 0.9, 0.6, 0.4, 0.2, 0.1],
        validation: [1.6, 1.1, 0.8, 0.9, 1.0, 1.2],
        test: [1.6, 1.2, 0.9, 0.8, 1.1, 1.3],
    };
    assert!(best_epoch(&run) == Some(2), "that epoch was not chosen on the right data");
    Ok(())
}
