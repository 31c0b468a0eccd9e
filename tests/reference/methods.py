"""The family `methods`: typed methods that are composed of other operators. `methods.rs` calls each by its name here."""

import math

import torch
import torch.nn.functional as F

from oracle import LAYER_WEIGHTS, OPS, functions


def flat(function):
    """A function whose slope is 0 everywhere. Its product with the operand has a gradient to compare."""
    return lambda x, *others: function(x.detach(), *(other.detach() for other in others)) * x


def ctc(logits, targets, steps, labels, *, blank, mean):
    """PyTorch's loss has no second derivative. So it is written out here, and must give PyTorch's values."""
    logs, losses = logits.log_softmax(2), []
    for own, target, count, length in zip(logs, targets.tolist(), steps, labels, strict=True):
        states = [blank] + [state for label in target[:length] for state in (label, blank)]
        reached = own.new_tensor([1.0] + [0.0] * (len(states) - 1))
        skips = own.new_tensor([at > 1 and state != states[at - 2] for at, state in enumerate(states)])
        for step in own[:count]:
            reached = (reached + F.pad(reached, (1, 0))[:-1] + skips * F.pad(reached, (2, 0))[:-2]) * step[states].exp()
        losses.append(-reached[-2:].sum().log())
    loss = (torch.stack(losses) / labels.clamp(min=1)).mean() if mean else torch.stack(losses)
    theirs = F.ctc_loss(logs.transpose(0, 1), targets, steps, labels, blank, "mean" if mean else "none")
    assert torch.allclose(loss, theirs, rtol=1e-4)
    return loss


def grid_sample(x, grid, **options):
    """The same holds for this one, which is PyTorch's own decomposition."""
    mode = ["bilinear", "nearest", "bicubic"].index(options["mode"])
    outside = ["zeros", "border", "reflection"].index(options["padding_mode"])
    y = torch._decomp.decompositions.grid_sampler_2d(x, grid, mode, outside, options["align_corners"])
    assert torch.allclose(y, F.grid_sample(x, grid, **options), atol=1e-4)
    return y


def focal(logits, labels, weights, *, gamma, mean):
    each = F.cross_entropy(logits, labels, weights, ignore_index=1, reduction="none")
    each = each * (1 - logits.softmax(1).gather(1, labels[:, None])[:, 0]) ** gamma
    return each.sum() / weights[labels[labels != 1]].sum() if mean else each


def binary_focal(x, target, *, alpha, gamma):
    right = x.sigmoid() * target + (1 - x.sigmoid()) * (1 - target)
    each = F.binary_cross_entropy_with_logits(x, target, reduction="none") * (1 - right) ** gamma
    return (each * (alpha * target + (1 - alpha) * (1 - target))).mean()


def parts(spectrum):
    return spectrum.real, spectrum.imag


def scatter(x, index, values):
    """One position after the other, since PyTorch leaves open which of several values wins."""
    for at in range(index.shape[1]):
        x = x.scatter(1, index[:, at:at + 1], values[:, at:at + 1])
    return x


def integers(a, b):
    """Every method that takes integers."""
    return (a // b, a % b, a.fmod(b), a & b, a | b, a ^ b, a.maximum(b), a.minimum(b), a.abs(), -a, a.sign(), a.sum((0, 2)),
            a.prod(1), a.amax(1), a.amin((0, 1)), a.cumsum(1), a.cumprod(1), a.argmax(1), a.argmin(2),
            *a.sort(dim=1, stable=True), *a.sort(dim=2, descending=True, stable=True), (a > b).any(1), (a > b).all(2))


POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for rank in (1, 3)]
OPS.update({
    **functions(torch, "log1p expm1 tan asin acos atan sinh cosh asinh acosh atanh atan2 log2 log10 remainder fmod"),
    **functions(F, "selu celu mish hardswish softsign logsigmoid hardshrink softshrink threshold prelu "
                   "conv3d conv_transpose1d conv_transpose3d pixel_shuffle pixel_unshuffle " + " ".join(POOLS)),
    **{name: flat(getattr(torch, name)) for name in ("floor", "ceil", "round", "trunc", "sign", "floor_divide")},
    **{function.__name__: function for function in (ctc, grid_sample, focal, binary_focal, scatter, integers)},
    # PyTorch's own has no second derivative.
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
    "glu": lambda x: F.glu(x, 1),
    "prod": lambda x: x.prod(2).prod(0),
    "cumprod": lambda x: x.cumprod(1),
    "var": lambda x, correction: x.var((0, 2), correction=correction),
    "std": lambda x, correction: x.std(1, correction=correction),
    "logsumexp": lambda x: x.logsumexp((0, 2)),
    "norm": lambda x, p: torch.linalg.vector_norm(x, float(p), 1),
    "normalize": lambda x: F.normalize(x, dim=1),
    "cosine_similarity": F.cosine_similarity,
    "sort": lambda x, descending: tuple(x.sort(dim=1, descending=descending, stable=True)),
    "stack": lambda *xs: torch.stack(xs, -1),
    "tile": lambda x, times: x.repeat(1, times, 1),
    "repeat_each": lambda x, times: x.repeat_interleave(times, 1),
    "assume": torch.clone,
    "roll": lambda x, shift: x.roll(shift, 1),
    "step_by": lambda x, step: x[:, 1::step],
    "tril": lambda x, offset: x.movedim(1, 0).tril(offset).movedim(0, 1),
    "triu": lambda x, offset: x.triu(offset),
    "diagonal": lambda x, offset: x.diagonal(offset, 2, 0),
    "diag_embed": lambda x: x.mT.diag_embed().movedim(1, 2),
    "index_select": lambda x, index: x.index_select(1, index),
    "scatter_reduce": lambda x, index, values, reduce: x.scatter_reduce(1, index, values, reduce),
    "contract": lambda a, b, result: torch.einsum(f"abc,dca->{result}", a, b),
    "instance_norm": lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias),
    "rfft": lambda x: parts(torch.fft.rfft(x, dim=1)),
    "irfft": lambda real, imaginary, n: torch.fft.irfft(torch.complex(real, imaginary), n, 1),
    "stft": lambda x, window, hop: parts(torch.stft(x, len(window), hop, window=window, center=False, return_complex=True).mT),
    "nll": lambda x, labels, weights, mean: F.nll_loss(x, labels, weights, ignore_index=1, reduction="mean" if mean else "none"),
    "cholesky": lambda x: torch.linalg.cholesky((x + x.mT) / 2),
    "solve_triangular": torch.linalg.solve_triangular,
})
LAYER_WEIGHTS.update(dict.fromkeys(["prelu", "instance_norm", "conv3d", "conv_transpose1d", "conv_transpose3d"], slice(1, 3)))


def cube(r, low=2, high=6):
    return r.sample(range(low, high + 1), 3)


def elementwise(r, new):
    def within(c, low, high):
        return c.given(low + (high - low) * torch.rand(cube(r), generator=c.rng))

    for op, low, high in [("log1p", -0.9, 1), ("expm1", -2, 2), ("tan", -1.3, 1.3), ("asin", -0.95, 0.95), ("acos", -0.95, 0.95),
                          ("atan", -4, 4), ("sinh", -3, 3), ("cosh", -3, 3), ("asinh", -4, 4), ("acosh", 1.1, 5),
                          ("atanh", -0.9, 0.9), ("log2", 0.2, 9), ("log10", 0.2, 9)]:
        (c := new(op)).op(op, within(c, low, high))
    for op in ["log1p", "expm1", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh", "logsigmoid", "mish"]:
        (c := new(f"{op}-at-zero")).op(op, c.given([[[0.0, -0.1, 0.2]]]))
    for op, attrs in [("selu", {}), ("celu", {"alpha": 0.7}), ("mish", {}), ("hardsigmoid", {}), ("hardswish", {}), ("softsign", {}),
                      ("logsigmoid", {}), ("hardshrink", {"lambd": 0.8}), ("softshrink", {"lambd": 0.8}),
                      ("threshold", {"threshold": 0.3, "value": -2.0}), *((op, {}) for op in ("floor", "ceil", "round", "trunc", "sign"))]:
        c = new(op)
        x = c.normal(*cube(r), scale=3)
        c.op("mul", c.op(op, x, **attrs), x)
    (c := new("round-ties")).op("round", c.given([[[-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.0]]]))
    for op in ["atan2", "remainder", "fmod", "floor_divide"]:
        c, shape = new(op), cube(r)
        c.op("sin", c.op(op, c.normal(*shape, scale=3), c.given(torch.randn(shape, generator=c.rng).sign() * 0.7 + 0.1)))
    (c := new("glu")).op("glu", c.normal(2, 2 * r.randint(1, 4), 3))
    (c := new("prelu")).op("sin", c.op("prelu", c.normal(*(shape := cube(r))), c.normal(shape[1])))


def along_axes(r, new):
    for op, attrs in [("prod", {}), ("cumprod", {}), ("logsumexp", {}), ("normalize", {}), ("diag_embed", {}),
                      *((op, {"correction": own}) for op in ("var", "std") for own in (0, 1)),
                      *(("norm", {"p": p}) for p in ("1", "2", "3", "inf")),
                      ("tile", {"times": 3}), ("assume", {}),
                      ("repeat_each", {"times": 2}), ("roll", {"shift": r.randint(-9, 9)}),
                      ("step_by", {"step": r.randint(1, 3)}), *((op, {"offset": own}) for op in ("tril", "triu", "diagonal") for own in (-1, 0, 1))]:
        (c := new(op + attrs.get("p", ""))).op("sin", c.op(op, c.normal(*cube(r)), **attrs))
    (c := new("prod-with-zeros")).op("prod", c.given([[[0.0, 2, 3], [0, 0, 4], [1, 2, 3]]]))
    for descending in (False, True):
        (c := new("sort")).op("sort", c.op("sin", c.normal(*cube(r))), descending=descending, count=2)
    (c := new("cosine_similarity")).op("cosine_similarity", c.normal(*(shape := cube(r))), c.normal(*shape))
    (c := new("stack")).op("sin", c.op("stack", *(c.normal(*shape) for _ in range(3))))
    (c := new("index_select")).op("sin", c.op("index_select", c.normal(*shape), c.indices(shape[1], 7)))
    picks = (shape[0], r.randint(1, 9), shape[2] - r.randint(0, 1))
    (c := new("scatter")).op("sin", c.op("scatter", c.normal(*shape), c.indices(shape[1], *picks), c.normal(*picks)))
    for reduce in ("sum", "mean", "prod", "amax", "amin"):
        c = new(f"scatter_{reduce}")
        c.op("sin", c.op("scatter_reduce", c.normal(*shape), c.indices(shape[1], *picks), c.normal(*picks), reduce=reduce))
    c = new("scatter_amax-ties")
    c.op("scatter_reduce", c.given([[[1.0], [0.0]]]), c.given([[[0], [0], [1], [1]]], "constant"),
         c.given([[[1.0], [0.5], [2.0], [2.0]]]), reduce="amax")
    for result in ("abd", "db", "cb", "", "dcba"):
        (c := new(f"contract-{result}")).op("contract", c.normal(*shape), c.normal(7, shape[2], shape[0]), result=result)
    for bound in (5, 1 << 61):
        c = new("integers")
        a, b = (torch.randint(-bound, bound, shape, generator=c.rng) for _ in range(2))
        c.op("integers", c.given(a, "constant"), c.given((b >> r.randint(0, 50)) | 1, "constant"), count=25)


def spatial(r, new):
    def numbers(rank, low, high):
        return [r.randint(low, high) for _ in range(rank)]

    for op, rank, groups in [("conv3d", 3, 1), ("conv3d", 3, 2), ("conv_transpose3d", 3, 1), ("conv_transpose3d", 3, 2),
                             ("conv_transpose1d", 1, 1), ("conv_transpose1d", 1, 2)]:
        c, stride = new(op), numbers(rank, 1, 2)
        weight = (3 * groups, 2) if op == "conv3d" else (2 * groups, 3)
        extra = {} if op == "conv3d" else {"output_padding": [r.randrange(own) for own in stride]}
        c.op("sin", c.op(op, c.normal(2, 2 * groups, *numbers(rank, 3, 5)), c.normal(*weight, *numbers(rank, 1, 2), scale=0.3),
                         c.normal(3 * groups) if r.random() < 0.7 else None, stride=stride, padding=numbers(rank, 0, 1),
                         dilation=numbers(rank, 1, 2), groups=groups, **extra))
    for op in POOLS * 2:
        c, rank = new(op), int(op[-2])
        size = numbers(rank, 2, 3)
        attrs = {"kernel_size": size, "stride": numbers(rank, 1, 3), "padding": numbers(rank, 0, 1), "ceil_mode": r.random() < 0.5}
        attrs |= {"dilation": numbers(rank, 1, 2)} if "max" in op else {"count_include_pad": r.random() < 0.5}
        c.op("sin", c.op(op, c.normal(2, 3, *numbers(rank, 5, 6)), **({"output_size": size} if "adaptive" in op else attrs)))
    (c := new("instance_norm")).op("instance_norm", c.normal(*(shape := cube(r, 3))), c.normal(shape[1]), c.normal(shape[1]))
    (c := new("pixel_shuffle")).op("sin", c.op("pixel_shuffle", c.normal(2, 8, 3, 5), upscale_factor=2))
    (c := new("pixel_unshuffle")).op("sin", c.op("pixel_unshuffle", c.normal(2, 2, 3, 6), downscale_factor=3))
    for mode in ("nearest", "bilinear", "bicubic"):
        for outside in ("zeros", "border", "reflection"):
            (c := new(f"grid_sample-{mode}-{outside}")).op(
                "grid_sample", c.op("sin", c.normal(2, 3, 4, 5)), c.normal(2, 3, 2, 2, role="constant" if mode == "nearest" else "weight"),
                mode=mode, padding_mode=outside, align_corners=r.random() < 0.5)


def spectra(r, new):
    # One product, several steps, and a prime length.
    for kind, n in [("short", r.randint(1, 20)), ("composite", r.choice([66, 96, 128, 134])), ("prime", r.choice([67, 71, 101]))]:
        (c := new(f"rfft-{kind}")).op("rfft", c.op("sin", c.normal(2, n, 1)), count=2)
        shape = (1, n // 2 + r.randint(1, 2), 2)
        (c := new(f"irfft-{kind}")).op("sin", c.op("irfft", c.normal(*shape), c.normal(*shape), n=n + r.randint(0, 2)))
    (c := new("stft")).op("stft", c.normal(2, r.randint(20, 30)), c.normal(r.randint(4, 9)), hop=r.randint(1, 5), count=2)


def losses(r, new):
    for mean in (False, True):
        classes = r.randint(3, 6)
        for op, attrs in [("nll", {}), ("focal", {"gamma": r.choice([0.5, 2.0])})]:
            c = new(op)
            x = c.op("log_softmax", c.normal(9, classes), dim=1) if op == "nll" else c.normal(9, classes)
            labels = c.given([0, 1, *r.choices(range(classes), k=7)], "constant")
            c.op(op, x, labels, c.positive(classes, role="constant"), mean=mean, **attrs)
        c, blank = new("ctc"), r.randrange(classes)
        labels = [label for label in range(classes) if label != blank]
        targets = [[labels[0]] * 3, *(r.choices(labels, k=3) for _ in range(3))]
        c.op("ctc", c.normal(4, 7, classes), c.given(targets, "constant"), c.given([7, 6, 5, 2], "constant"),
             c.given([3, 3, 1, 0], "constant"), blank=blank, mean=mean)
    c = new("binary_focal")
    c.op("binary_focal", c.normal(*(shape := cube(r)), scale=2), c.op("sigmoid", c.normal(*shape)), alpha=0.25, gamma=2.0)


def matrices(r, new):
    for n in (1, r.randint(2, 9)):
        c = new(f"cholesky-{min(n, 2)}")
        root = torch.randn(2, n, n, generator=c.rng)
        c.op("cholesky", c.given(root @ root.mT + torch.eye(n)))
        for upper in (False, True):
            c = new(f"solve_triangular-{'upper' if upper else 'lower'}-{min(n, 2)}")
            c.op("solve_triangular", c.given(root / math.sqrt(n) + 4 * torch.eye(n)), c.normal(2, n, 3), upper=upper)


def methods(r, new):
    for group in [elementwise, along_axes, spatial, spectra, losses, matrices]:
        group(r, new)
