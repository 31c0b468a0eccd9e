//! Lesson 14: writes an operator twice, by a definition and by a kernel, and checks each against the other.

use slotgrad::check::{self, Operand};
use slotgrad::prelude::*;
use slotgrad::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Operator, Setup};
use slotgrad::{Define, Results, Slots, operator};

use crate::claim;
use crate::plot::{self, Chart};

axes!(Point);

/// `y = x + sin²(frequency × x)`
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Snake {
    frequency: f32,
}

#[operator(Snake, name = "course.snake", defined, kernel = Snake)]
struct SnakeCall<S: Shape> {
    #[input(saved)]
    x: Tensor<S>,
    #[output]
    y: Tensor<S>,
}

impl Define for Snake {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x + (t.x * self.frequency).sin().square()
    }
}

impl Kernel for Snake {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        for (y, x) in t.y.write().iter_mut().zip(t.x.read()) {
            *y = x + (self.frequency * x).sin().powi(2);
        }
        Ok(())
    }
}

impl BackwardKernel for Snake {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let (x, dy) = (t.x.read(), t.y.grad());
        if let Some(dx) = t.x.grad_mut() {
            for i in 0..x.len() {
                dx[i] += dy[i] * (1.0 + self.frequency * (2.0 * self.frequency * x[i]).sin());
            }
        }
        Ok(())
    }
}

pub fn run() -> Result<String> {
    let snake = Snake { frequency: 1.5 };
    println!("{}", Snake::signature().backward().expect("x has a gradient"));
    check::operator(snake, &[("x", Operand::normal([2, 3]))])?;
    println!("the kernel's backward agrees with finite differences");
    check::definition(snake, &[("x", Operand::normal([2, 3]))])?;
    println!("the kernel agrees with the definition");

    let xs = Vec::from_iter((-60..=60).map(|index| index as f32 / 20.0));
    let g = GraphBuilder::new();
    let x = g.weight("x", (Point.of(xs.len()),), Init::zeros());
    let y = snake.call(&g).x(x).finish();
    let (loss, y) = (y.sum_all().output(), y.output());
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    session.set_weight("x", &xs)?;
    let step = session.forward(&Feed::new())?;
    let ys = step.get(y)?.to_vec();
    let slopes = step.backward()?.gradient("x")?;
    println!("at x = {:.1}, the value is {:.1} and the slope is {:.1}", xs[60], ys[60], slopes[60]);

    claim((ys[60], slopes[60]) == (0.0, 1.0), "the function passes through 0 with the slope 1");
    let mut chart = Chart::new("The snake function", "x", "y");
    chart.line("value, from forward", plot::paired(&xs, &ys));
    chart.line("slope, from backward", plot::paired(&xs, &slopes));
    Ok(plot::picture([chart.draw()]))
}
