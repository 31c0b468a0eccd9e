//! Branches, loops and sequences. A graph of ours has scans. The others are settled while the model is imported.

use super::reductions::reversed;
use super::support::*;
use crate::graph::construct::Scanned;
use crate::onnx::import::scope::{Item, Scope};

pub(super) const RULES: Rules = &[
    ("If", Items(branch)),
    ("Loop", Items(unroll)),
    ("Scan", Many(scan_node)),
    ("SequenceEmpty", Items(|n| n.kind("dtype").map(|_| vec![Item::Sequence(Vec::new())]))),
    ("SequenceConstruct", Items(|n| Ok(vec![Item::Sequence(n.all()?)]))),
    ("SplitToSequence", Items(split)),
    ("SequenceInsert", Items(insert)),
    ("SequenceLength", One(|n| Ok(n.context.integer(sequence(n)?.len() as i64)))),
    (
        "SequenceAt",
        One(|n| sequence(n).and_then(|all| Ok(all[position(n.input(1)?.scalar()?.known_integers()?[0], all.len())?]))),
    ),
    ("ConcatFromSequence", One(join)),
];

fn tensors<'g>(items: &[Item<'g>]) -> Result<Vec<Value<'g>>> {
    items.iter().map(Item::tensor).collect()
}

fn branch<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let (condition, branches) = (n.input(0)?.scalar()?, [n.graph("else_branch")?, n.graph("then_branch")?]);
    let run = |holds: bool| n.scope.call(branches[usize::from(holds)], Vec::new());
    let Some(truth) = condition.known().and_then(|own| own[0].whole().cloned()) else {
        // Both branches run, and the data chooses between their results.
        let (firsts, seconds) = (tensors(&run(true)?)?, tensors(&run(false)?)?);
        if firsts.len() != seconds.len() || firsts.iter().zip(&seconds).any(|(a, b)| a.shape() != b.shape()) {
            condition.must_be_known()?;
        }
        return Ok(firsts.into_iter().zip(seconds).map(|(a, b)| Item::Tensor(condition.choose(a, b))).collect());
    };
    let holds = !n.context.is_zero_at_limits(&truth)?;
    if truth.number().is_some() {
        return run(holds);
    }
    // The sizes choose. If the branches give different shapes, a graph can only have the one that the limits take.
    let taken = tensors(&run(holds)?)?;
    let other = n.context.builder.tentatively(|| tensors(&run(!holds)?));
    match other.filter(|other| other.iter().map(|own| own.shape()).eq(taken.iter().map(|own| own.shape()))) {
        Some(other) => Ok(taken
            .into_iter()
            .zip(other)
            .map(|(a, b)| Item::Tensor(if holds { condition } else { !condition }.choose(a, b)))
            .collect()),
        None => {
            let formula = if holds { truth } else { Formula::from(1) - truth };
            Ok(taken
                .into_iter()
                .map(|own| Item::Tensor(own.like(n.context.assuming(own.tensor(), &formula))))
                .collect())
        }
    }
}

/// A loop is written out, so the number of its rounds must be known.
fn unroll<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let (body, known) = (n.graph("body")?, |own: Value<'g>| Ok::<_, crate::Error>(own.scalar()?.known_integers()?[0]));
    let (most, mut goes_on) = (n.optional(0)?.map_or(Ok(i64::MAX), known)?, n.optional(1)?.map_or(Ok(1), known)? != 0);
    let mut carried = Vec::from_iter(n.inputs.iter().skip(2).flatten().cloned());
    let mut results = vec![Vec::new(); body.output.len().saturating_sub(1 + carried.len())];
    for round in 0..most {
        if !goes_on {
            break;
        }
        n.scope.count_step()?;
        let firsts = [n.context.integer(round), n.context.integer(1).cast(Kind::BOOL)].map(Item::Tensor);
        let outputs = n.scope.call(body, [&firsts[..], &carried].concat())?;
        ensure!(outputs.len() > carried.len(), Format, "its body has too few outputs");
        // A loop that only passes its condition on has all its rounds.
        if n.optional(1)?.is_none() || outputs[0].tensor()? == firsts[1].tensor()? {
            Scope::check_count(usize::try_from(most).unwrap_or(usize::MAX))?;
        }
        goes_on = n.optional(1)?.is_none() || known(outputs[0].tensor()?)? != 0;
        results
            .iter_mut()
            .zip(tensors(&outputs[1 + carried.len()..])?)
            .for_each(|(all, own)| all.push(own.with_axis(0)));
        carried = outputs[1..=carried.len()].to_vec();
    }
    ensure!(
        results.iter().all(|all| !all.is_empty()),
        Unsupported,
        "it has no round, so the shapes of its results are not known"
    );
    Ok(carried.into_iter().chain(results.iter().map(|all| Item::Tensor(Value::concat(all, 0)))).collect())
}

type Lists<'g> = (Vec<Value<'g>>, Vec<Value<'g>>);

/// The last states and the stacked results of a `cell`, which takes the states and the items of the `sequences` along their axes.
pub(super) fn scan<'g>(
    sequences: &[(Value<'g>, usize)],
    firsts: Vec<Value<'g>>,
    cell: impl FnOnce(Vec<Value<'g>>, Vec<Value<'g>>) -> Result<Lists<'g>>,
) -> Result<Lists<'g>> {
    let erased = |values: &[Value<'g>]| Vec::from_iter(values.iter().map(|own| own.tensor()));
    let like_firsts =
        |tensors: Vec<AnyTensor<'g>>| Vec::from_iter(firsts.iter().zip(tensors).map(|(first, own)| first.like(own)));
    let ((values, axes), mut round): ((Vec<_>, _), _) = (sequences.iter().copied().unzip(), Ok(Vec::new()));
    let (lasts, stacked) = values[0].context.builder.rounds(
        erased(&values),
        Scanned { axes, keeps_axis: false },
        erased(&firsts),
        |states, items| {
            let items = sequences
                .iter()
                .zip(items)
                .map(|(&(all, axis), item)| all.shaped(item, all.shape_with(axis..axis + 1, [])));
            match cell(like_firsts(states.clone()), items.collect()) {
                Ok((nexts, results)) => {
                    let lists = (erased(&nexts), erased(&results));
                    round = Ok(results);
                    lists
                }
                Err(error) => {
                    round = Err(error);
                    (states, vec![values[0].tensor()])
                }
            }
        },
    );
    let length = values[0].size(sequences[0].1);
    let stacked = round?
        .into_iter()
        .zip(stacked)
        .map(|(result, all)| result.shaped(all, result.shape_with(0..0, [length.clone()])));
    Ok((like_firsts(lasts), stacked.collect()))
}

fn scan_node<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    ensure!(n.opset > 8, Unsupported, "it scans a batch, as opset 8 did: export the model with a newer opset");
    let (inputs, body) = (n.all()?, n.graph("body")?);
    let Some(carried) = inputs.len().checked_sub(n.count("num_scan_inputs", None)?) else {
        bail!(Format, "it has too few inputs")
    };
    let setting = |name, index: usize| n.attribute(name).and_then(|own| own.ints.get(index).copied()).unwrap_or(0);
    n.ignore(&["scan_output_axes", "scan_output_directions"]);
    let sequences = inputs[carried..].iter().enumerate().map(|(index, &x)| {
        let axis = position(setting("scan_input_axes", index), x.rank())?;
        Ok((if setting("scan_input_directions", index) == 0 { x } else { reversed(x, axis) }, axis))
    });
    let (lasts, stacked) =
        scan(&sequences.collect::<Result<Vec<_>>>()?, inputs[..carried].to_vec(), |states, items| {
            let mut outputs =
                tensors(&n.scope.call(body, states.into_iter().chain(items).map(Item::Tensor).collect())?)?;
            ensure!(outputs.len() >= carried, Format, "its body has too few outputs");
            let results = outputs.split_off(carried);
            Ok((outputs, results))
        })?;
    let stacked = stacked.into_iter().enumerate().map(|(index, y)| {
        let y = if setting("scan_output_directions", index) == 0 { y } else { reversed(y, 0) };
        Ok(y.moved(0, position(setting("scan_output_axes", index), y.rank())?))
    });
    lasts.into_iter().map(Ok).chain(stacked).collect()
}

fn sequence<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    match n.inputs.first() {
        Some(Some(Item::Sequence(all))) => Ok(all.clone()),
        _ => bail!(Format, "its first input is no sequence"),
    }
}

fn split<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let (x, given) = (n.input(0)?, n.optional(1)?);
    let (axis, keeps_axis) = (n.axis(0, x.rank())?, n.int("keepdims", 1) != 0 || given.is_some());
    let lengths = match given.filter(|own| own.rank() > 0) {
        Some(lengths) => lengths.formulas()?,
        None => {
            let each = given.map_or(Ok(1), |own| bounded("split", own.known_integers()?[0], 1))?;
            let all = bounded("input", x.fixed(axis)? as i64, 0)?;
            fixed_shape(&Vec::from_iter((0..all).step_by(each).map(|start| each.min(all - start))))
        }
    };
    let parts =
        x.parts(axis, &lengths)?.into_iter().map(|part| if keeps_axis { part } else { part.without_axis(axis) });
    Ok(vec![Item::Sequence(parts.collect())])
}

fn insert<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let mut all = sequence(n)?;
    let place = n
        .optional(2)?
        .map(|own| own.scalar()?.known_integers())
        .transpose()?
        .map(|own| own[0])
        .filter(|&own| own != all.len() as i64);
    all.insert(place.map_or(Ok(all.len()), |own| position(own, all.len()))?, n.input(1)?);
    Ok(vec![Item::Sequence(all)])
}

fn join<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (all, is_stacked) = (sequence(n)?, n.flag("new_axis"));
    let is_alike = all.first().is_some_and(|first| all.iter().all(|own| own.rank() == first.rank()));
    ensure!(is_alike, Size, "its sequence is empty, or its tensors differ in their number of axes");
    let axis = n.axis(0, all[0].rank() + usize::from(is_stacked))?;
    Ok(Value::concat(
        &Vec::from_iter(all.into_iter().map(|own| if is_stacked { own.with_axis(axis) } else { own })),
        axis,
    ))
}
