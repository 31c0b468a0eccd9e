//! Gradients inside a model, and gradients of those.

use serde::{Deserialize, Serialize};
use slotgrad::prelude::*;
use slotgrad::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Setup};
use slotgrad::{Change, Define, Derive, ErrorKind, Registry, Results, Slots, operator};

use crate::common::*;

/// Declares `x³` with kernels, and with these further options.
macro_rules! cube {
    ($operator:ident $call:ident $name:literal $($option:ident)?) => {
        #[derive(Serialize, Deserialize)]
        struct $operator;

        #[operator($operator, name = $name, kernel = $operator, $($option)?)]
        struct $call<S: Shape> {
            #[input(saved)]
            x: Tensor<S>,
            #[output]
            y: Tensor<S>,
        }

        impl Kernel for $operator {
            type Op = Self;
            type Device = Cpu;

            fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
                Ok(Self)
            }

            fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
                t.y.write().iter_mut().zip(t.x.read()).for_each(|(y, x)| *y = x * x * x);
                Ok(())
            }
        }

        impl BackwardKernel for $operator {
            fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
                let terms = t.x.read().iter().zip(t.y.grad()).map(|(x, dy)| 3.0 * x * x * dy);
                t.x.grad_mut().into_iter().flatten().zip(terms).for_each(|(dx, term)| *dx += term);
                Ok(())
            }
        }
    };
}

cube!(Opaque OpaqueCall "test.opaque");
cube!(Defined DefinedCall "test.defined" defined);
cube!(Derived DerivedCall "test.derived" derived);

impl Define for Defined {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x * t.x * t.x
    }
}

impl Derive for Derived {
    fn derive<'g>(&self, Change { t, dt, .. }: Change<'g, Self>) -> Results<'g, Self> {
        t.x * t.x * dt.x * 3.0
    }
}

type Function = for<'g> fn(Tensor<'g, ()>) -> Tensor<'g, ()>;

/// Ways to write `x³`.
const CUBES: [Function; 6] = [
    |x| x * x * x,
    |x| Defined.call(x.graph()).x(x).finish(),
    |x| Derived.call(x.graph()).x(x).finish(),
    |x| Opaque.call(x.graph()).x(x).finish().with_gradient(x, |dy| dy * (x * x * 3.0)),
    |x| x.graph().scan(Seq, x.broadcast((Seq.of(2),)), x, |product, x| (product * x, ())).0,
    |x| x.graph().recompute(|| (x * x * x * x * 0.25).gradient(x).unwrap()),
];

/// `x⁶` and its first four derivatives at 1.5.
const SIXTH_POWER: [f32; 5] = [11.390625, 45.5625, 151.875, 405.0, 810.0];

/// The graph of `x⁶` with `cube` in it, and its outputs: the value and three derivatives.
fn sixth_power(cube: Function) -> Result<(Graph, Vec<Output>)> {
    let g = GraphBuilder::new();
    let x = g.weight("x", (), Init::constant(1.5));
    let mut orders = vec![cube(x * x)];
    for order in 0..3 {
        orders.push(orders[order].gradient(x)?);
    }
    let outputs = orders.iter().map(|order| order.output()).collect();
    Ok((g.build()?, outputs))
}

/// Those outputs, and the gradient of the last.
fn derivatives(mut session: Session, outputs: &[Output]) -> Result<Vec<f32>> {
    let step = session.forward(&Feed::new())?.backward()?;
    let found = outputs.iter().map(|&output| step.scalar(output)).collect::<Result<Vec<_>>>()?;
    Ok([found, step.gradient("x")?].concat())
}

#[test]
fn a_gradient_can_be_differentiated_to_any_order() -> Result<()> {
    for (way, cube) in CUBES.into_iter().enumerate() {
        let (graph, outputs) = sixth_power(cube)?;
        for settings in each_way(|| Session::builder(graph.clone()).loss(outputs[3]).optimizer(Sgd::new(0.1))) {
            assert_close(&derivatives(settings.build()?, &outputs)?, &SIXTH_POWER, 1e-6, &format!("way {way}"));
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU, or what `.ci/cuda` or `.ci/wgpu` sets up"]
fn an_operator_with_a_definition_needs_no_kernel_on_a_gpu() -> Result<()> {
    for (way, cube) in CUBES.into_iter().enumerate() {
        let (graph, outputs) = sixth_power(cube)?;
        let session =
            Session::builder(graph).loss(outputs[3]).optimizer(Sgd::new(0.1)).device(crate::test_gpu::gpu()).build();
        match way {
            2 | 3 => assert_fails(session, ErrorKind::Device, &["no kernel"]),
            _ => assert_close(&derivatives(session?, &outputs)?, &SIXTH_POWER, 1e-6, &format!("way {way}")),
        }
    }
    Ok(())
}

#[test]
fn a_trace_gives_the_same_derivatives_whatever_it_has_read() -> Result<()> {
    for (way, cube) in CUBES.into_iter().enumerate() {
        for reads in [false, true] {
            let mut session = Session::traced().optimizer(Sgd::new(0.1)).build()?;
            let step = session.trace()?;
            let x = step.graph().weight("x", (), Init::constant(1.5));
            let mut y = cube(x * x);
            for expected in &SIXTH_POWER[..3] {
                reads.then(|| y.scalar()).transpose()?.inspect(|found| assert_eq!(found, expected, "way {way}"));
                y = y.gradient(x)?;
            }
            let found = [vec![y.scalar()?], step.backward(y)?.gradient("x")?.unwrap()].concat();
            assert_close(&found, &SIXTH_POWER[3..], 1e-6, &format!("way {way}"));
        }
    }
    Ok(())
}

#[test]
fn an_operator_with_kernels_alone_has_a_first_derivative_and_says_that_it_lacks_a_second() -> Result<()> {
    for detaches in [false, true] {
        let g = GraphBuilder::new();
        let x = g.weight("x", (), Init::constant(2.0));
        let slope = Opaque.call(&g).x(x).finish().gradient(x)?;
        let loss = (x * if detaches { slope.detach() } else { slope }).output();
        let session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build();
        match detaches {
            true => assert_eq!(gradient_of(&mut session?, &Feed::new(), "x")?, [12.0]),
            false => assert_fails(session, ErrorKind::Graph, &["derivatives.rs", "test.opaque", "`defined`", "detach"]),
        }
    }
    Ok(())
}

#[test]
fn the_gradient_by_a_value_leaves_out_an_equal_one() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, a) = g.input("a", ());
    let (x, twin) = (a * a, a * a);
    let [by_x, by_twin] = [x, twin].map(|by| (x * x - twin * 3.0).gradient(by).unwrap().output());
    let mut session = Session::inference(g.build()?).build()?;
    let step = session.evaluate(&Feed::new().with(input, &[2.0]), (by_x, by_twin))?;
    assert_eq!((step.scalar(by_x)?, step.scalar(by_twin)?), (8.0, -3.0));
    Ok(())
}

#[test]
fn products_with_the_jacobian_and_the_hessian_match_their_formulas() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.constant((Feature.of(2), Hidden.of(1)), &[1.0, 2.0]);
    let matrix = g.constant((Class.of(3), Feature.of(2)), &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let direction = g.constant((Feature.of(2), Hidden.of(1)), &[1.0, -1.0]);
    // `A x` is (5, 11, 17), and `A v` is -1 in each row.
    let y = Defined.call(&g).x(matrix.matmul(x)).finish();
    let (jacobian, hessian) =
        (y.jacobian_product(x, direction)?.output(), y.sum_all().hessian_product(x, direction)?.output());
    let graph = g.build()?;
    for settings in each_way(|| Session::inference(graph.clone())) {
        let mut session = settings.build()?;
        let step = session.evaluate(&Feed::new(), (jacobian, hessian))?;
        assert_eq!(*step.get(jacobian)?, [-75.0, -363.0, -867.0]);
        assert_eq!(*step.get(hessian)?, [-6.0 * (5.0 + 33.0 + 85.0), -6.0 * (10.0 + 44.0 + 102.0)]);
    }
    Ok(())
}

/// A loss with a penalty on the gradient by the samples of their `total`.
fn penalised(total: for<'g> fn(Tensor<'g, (Batch,)>) -> Tensor<'g, ()>) -> Result<(Graph, Input, Output)> {
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (Batch.up_to(8), Feature.of(3)));
    let hidden = x.matmul(g.weight("w", (Feature.of(3), Hidden.of(4)), Init::normal(0.0, 1.0)));
    let score = (hidden * hidden).sum(Hidden);
    let loss = (score + total(score).gradient(x)?.square().sum(Feature)).mean_all().output_named("loss");
    Ok((g.build()?, input, loss))
}

#[test]
fn a_gradient_penalty_accumulates_unless_it_has_the_batch_size_in_it() -> Result<()> {
    let data = noise(0, 21);
    let (graph, input, loss) = penalised(|score| score.sum_all())?;
    let mut session = Session::builder(graph).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let whole = gradient_of(&mut session, &Feed::new().with(input, &data), "w")?;
    let first = session.forward(&Feed::new().with(input, &data[..6]))?.backward()?;
    let parts = first.accumulate(&Feed::new().with(input, &data[6..]))?.backward()?.gradient("w")?;
    assert_close(&parts, &whole, 1e-5, "two micro-batches");

    let (graph, input, loss) = penalised(|score| score.mean_all())?;
    let mut session = Session::builder(graph).loss(loss).optimizer(Sgd::new(0.1)).build()?;
    let feed = Feed::new().with(input, &data);
    assert_fails(
        session.forward(&feed)?.backward()?.accumulate(&feed),
        ErrorKind::Graph,
        &["gradient", "average_losses"],
    );
    Ok(())
}

#[test]
fn a_graph_with_a_gradient_is_saved_and_loaded() -> Result<()> {
    let (graph, ..) = penalised(|score| score.sum_all())?;
    let losses = [graph.clone(), Graph::from_json(&graph.to_json()?, &Registry::builtin())?].map(|graph| {
        let (input, loss) = (graph.input::<f32>("x")?, graph.output::<f32>("loss")?);
        Ok(Session::inference(graph).seed(0).build()?.predict(&Feed::new().with(input, &noise(0, 6)), loss)?[0])
    });
    let [built, loaded]: [Result<f32>; 2] = losses;
    assert_eq!(built?, loaded?);
    Ok(())
}

#[test]
fn every_tool_takes_a_model_with_a_definition_a_scan_and_a_gradient() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (Batch.up_to(64), Seq.of(3), Feature.of(16)));
    let deep = (0..6).fold(x, |x, layer| x.linear(format!("fc{layer}"), Feature.of(16)).tanh());
    let (last, ()) =
        g.scan(Seq, deep, deep.mean(Seq), |state, x| ((state.linear("cell", Feature.of(16)) + x).tanh(), ()));
    let score = crate::definitions::SCALED_TANH.call(&g).x(last).finish().sum_all();
    let loss = (score.gradient(x)?.square().sum_all() + score).output();
    let (graph, data) = (g.build()?, noise(0, 2 * 48));
    let feed = Feed::new().with(input, &data);
    let settings = Session::builder(graph.clone()).loss(loss).optimizer(Sgd::new(0.1));
    let mut session = settings.clone().build()?;
    let expected = gradient_of(&mut session, &feed, "fc0.weight")?;

    assert!(slotgrad::check::graph(&graph, &feed)?.agreed > 100);
    assert!(session.html_report(&feed)?.contains("scan_end") && session.diagram().to_dot().contains("gradient"));
    let mut walk = session.walk(&feed)?.backward()?;
    while walk.next_layer()?.is_some() {}
    assert_close(&walk.gradient("fc0.weight")?, &expected, 1e-5, "layer by layer");
    drop(walk);

    let (mut costs, report) = (slotgrad::cost::CostModel::new(), settings.clone().memory_report()?);
    let device =
        |name: &str| Device::builder().name(name).threads(1).memory_limit(report.by_device[0] * 9 / 10).build();
    let least = settings.clone().memory_budget(0).build().unwrap_err().shortage().unwrap().needed;
    let others = [
        settings.clone().locate_nan(),
        settings.clone().memory_budget(least),
        costs.partition(settings.clone(), &[device("a")?, device("b")?, device("c")?])?,
    ];
    for (way, settings) in others.into_iter().enumerate() {
        assert_close(
            &gradient_of(&mut settings.build()?, &feed, "fc0.weight")?,
            &expected,
            1e-5,
            &format!("way {way}"),
        );
    }
    Ok(())
}
