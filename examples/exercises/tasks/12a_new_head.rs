// The saved model knows ten classes, and the new one three. Load all of the old model that is still of use.

use slotgrad::checkpoint::WeightFile;
use slotgrad::prelude::*;

axes!(Batch, Feature, Hidden, Class);

fn model(classes: usize, seed: u64) -> Result<Session<Inference>> {
    let g = GraphBuilder::new();
    let (_, x) = g.input("x", (Batch.up_to(4), Feature.of(2)));
    x.linear("body", Hidden.of(8)).relu().linear("head", Class.of(classes)).output();
    Session::inference(g.build()?).seed(seed).build()
}

fn main() -> Result<()> {
    let (old, mut new) = (model(10, 1)?, model(3, 2)?);
    let path = std::env::temp_dir().join(format!("slotgrad-exercise-{}.safetensors", std::process::id()));
    old.save(&path)?;
    let file = WeightFile::from_bytes(std::fs::read(&path)?)?;
    std::fs::remove_file(path)?;

    new.load_weights(&file)?;
    assert!(new.weights().get("body.weight")? == old.weights().get("body.weight")?, "the body should be loaded");
    Ok(())
}
