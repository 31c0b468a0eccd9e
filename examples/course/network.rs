//! Lesson 2: tells three spiral arms apart, which a network can do and a linear layer cannot.

use slotgrad::prelude::*;

use crate::claim;
use crate::plot::{self, Chart};

axes!(Batch, Coordinate, Hidden, Class);

const POINTS: usize = 240;

type Points<'g> = Tensor<'g, (Batch, Coordinate)>;
type Logits<'g> = Tensor<'g, (Batch, Class)>;

/// The two coordinates of each point, and the number of the arm that it lies on.
fn spirals() -> (Vec<f32>, Vec<i64>) {
    let (mut coordinates, mut arms) = (Vec::new(), Vec::new());
    for index in 0..POINTS {
        let (arm, radius) = (index % 3, 0.2 + 2.0 * index as f32 / POINTS as f32);
        let angle = 2.2 * radius + 2.1 * arm as f32 + 0.3 * (index as f32 * 12.9).sin();
        coordinates.extend([radius * angle.cos(), radius * angle.sin()]);
        arms.push(arm as i64);
    }
    (coordinates, arms)
}

fn one_layer(points: Points) -> Logits {
    points.linear("out", Class.of(3))
}

fn network(points: Points) -> Logits {
    let hidden: Tensor<(Batch, Hidden)> = points.linear("hidden", Hidden.of(32)).relu();
    hidden.linear("out", Class.of(3))
}

/// Trains the model, and returns the arm that it then guesses for each point.
fn train(model: fn(Points) -> Logits, coordinates: &[f32], arms: &[i64]) -> Result<Vec<i64>> {
    let g = GraphBuilder::new();
    let (points_key, points) = g.input("points", (Batch.of(POINTS), Coordinate.of(2)));
    let (labels_key, labels) = g.index_input("labels", (Batch.of(POINTS),));
    let logits = model(points);
    let loss = logits.cross_entropy(Class, labels).output();
    let guesses = logits.argmax(Class).output();

    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.5)).build()?;
    let feed = Feed::new().with(points_key, coordinates).with(labels_key, arms);
    for _ in 0..600 {
        session.forward(&feed)?.backward()?.update()?;
    }
    Ok(session.predict(&feed, guesses)?.to_vec())
}

pub fn run() -> Result<String> {
    let (coordinates, arms) = spirals();
    let straight = train(one_layer, &coordinates, &arms)?;
    let curved = train(network, &coordinates, &arms)?;
    let accuracy = |guesses: &[i64]| (0..POINTS).filter(|&i| guesses[i] == arms[i]).count() as f32 / POINTS as f32;
    println!("accuracy of one layer:   {:.2}", accuracy(&straight));
    println!("accuracy of the network: {:.2}", accuracy(&curved));

    claim(accuracy(&straight) < 0.6 && accuracy(&curved) > 0.95, "only the network follows the arms");
    Ok(plot::picture([("What one layer guesses", straight), ("What the network guesses", curved)].map(
        |(title, guesses)| {
            let mut chart = Chart::new(title, "first coordinate", "second coordinate");
            for arm in 0..3 {
                let chosen = (0..POINTS).filter(|&i| guesses[i] == arm);
                chart.dots(
                    &format!("arm {arm}"),
                    chosen.map(|i| [coordinates[2 * i], coordinates[2 * i + 1]]).collect(),
                );
            }
            chart.draw()
        },
    )))
}
