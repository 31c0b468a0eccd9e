"""Writes the reference cases: `generate.py FOLDER [SEED]`. Another seed draws other sizes, attributes and graphs."""

import math
import random
import sys
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from methods import methods
from oracle import Case, write

SMOOTH = ["sigmoid", "tanh", "gelu", "silu", "elu", "softplus", "sin", "cos", "neg", "identity"]


def sizes(r, count, low=2, high=7):
    """Draws sizes that all differ, so that a swapped axis cannot pass."""
    return r.sample(range(low, max(high, low + count) + 1), count)


def dense(c, x, cin, cout, bias=True):
    return c.op("linear", x, c.normal(cout, cin, scale=cin ** -0.5), c.normal(cout, scale=0.1) if bias else None)


def conv(c, x, cin, cout, size=3, stride=1, bias=False):
    kernel = c.normal(cout, cin, size, size, scale=(cin * size * size) ** -0.5)
    return c.op("conv2d", x, kernel, c.normal(cout, scale=0.1) if bias else None,
                stride=[stride] * 2, padding=[size // 2] * 2, dilation=[1, 1], groups=1)


def normed(c, x, width, training=True, **attrs):
    return c.op("batch_norm", x, c.positive(width), c.normal(width, scale=0.1), c.normal(width, role="state"),
                c.positive(width, role="state"), training=training, **attrs)


def elementwise(r, new):
    for op, attrs in [(op, {}) for op in [*SMOOTH, "relu", "abs", "exp"]] + [
        ("gelu", {"approximate": "tanh"}), ("elu", {"alpha": 0.7}), ("leaky_relu", {"negative_slope": 0.2}),
        ("clamp", {"min": -0.5, "max": 0.8}), ("pow_scalar", {"value": 3}),
        *((f"{op}_scalar", {"value": -1.5}) for op in ("add", "sub", "mul", "div")),
    ]:
        (c := new(op)).op(op, c.normal(*sizes(r, 2, 5, 19), scale=2), **attrs)
    for op, attrs in [("log", {}), ("sqrt", {}), ("rsqrt", {}), ("pow_scalar", {"value": -0.7})]:
        (c := new(op)).op(op, c.positive(r.randint(17, 70)), **attrs)
    for op in ["sigmoid", "tanh", "gelu", "silu", "elu", "softplus", "relu", "abs"]:
        (c := new(f"{op}-extreme")).op(op, c.given([-100.0, -90, -20, -1e-4, 0, 1e-4, 20, 90, 100]))
    for op in ["add", "sub", "mul", "div", "maximum", "minimum"]:
        a, b, d = sizes(r, 3)
        for left, right in [((a, b, d), (a, b, d)), ((a, b, d), (d,)), ((a, 1, d), (1, b, 1)), ((), (a, b))]:
            (c := new(op)).op(op, c.normal(*left), c.positive(*right))
        (c := new(f"{op}-same-operand")).op(op, x := c.positive(a, b), x)
        (c := new(f"{op}-constant-operand")).op(op, c.normal(a, b, role="constant"), c.positive(a, 1))
    for op in ["gt", "lt", "eq"]:
        c = new(f"where-{op}")
        left, right = (c.given(torch.randint(3, s, generator=c.rng).float(), "constant") for s in ((4, 9), (9,)))
        c.op("where", c.op(op, left, right), c.normal(4, 9), c.normal(4, 1))
    (c := new("detach")).op("mul", x := c.normal(3, 5), c.op("detach", x))


def matrix(r, new):
    for m, k, n in [(1, 1, 1), (1, 37, 19), (23, 41, 1), (13, 1, 33), *(sizes(r, 3, 3, 70) for _ in range(4))]:
        dense(c := new("linear"), c.normal(m, k), k, n, bias=r.random() < 0.7)
    a, b, m, k, n = sizes(r, 5)
    dense(c := new("linear-rank-4"), c.normal(a, b, m, k), k, n)
    dense(c := new("linear-constant-input"), c.normal(m, k, role="constant"), k, n)
    (c := new("linear-frozen")).op("linear", c.normal(m, k), c.normal(n, k, role="constant"), c.normal(n))
    for left, right in [((m, k), (k, n)), ((a, b, m, k), (a, b, k, n)), ((a, m, k), (k, n)), ((a, 1, m, k), (b, k, n))]:
        (c := new("matmul")).op("matmul", c.normal(*left), c.normal(*right))
    (c := new("matmul-own-transpose")).op("matmul", x := c.normal(m, k), c.op("permute", x, dims=[1, 0]))


def spatial(r, new):
    def pair(low, high):
        return [r.randint(low, high), r.randint(low, high)]

    for _ in range(16):
        groups, cin, cout = r.choice([1, 1, 2, 3]), r.randint(1, 4), r.randint(1, 5)
        (c := new("conv2d")).op(
            "conv2d", c.normal(r.randint(1, 2), cin * groups, *sizes(r, 2, 7, 11)),
            c.normal(cout * groups, cin, *pair(1, 4)), c.normal(cout * groups) if r.random() < 0.6 else None,
            stride=pair(1, 4), padding=pair(0, 2), dilation=pair(1, 2), groups=groups)
    for cin, cout, size, stride in [(16, 32, 3, 1), (17, 19, 3, 1), (16, 16, 3, 2), (32, 16, 1, 2), (3, 16, 7, 2)]:
        conv(c := new("conv2d-wide"), c.normal(2, cin, *sizes(r, 2, 5, 8)), cin, cout, size, stride, bias=True)
    (c := new("conv2d-depthwise")).op("conv2d", c.normal(2, 18, 5, 6), c.normal(18, 1, 3, 3), None,
                                      stride=[2, 2], padding=[1, 1], dilation=[1, 1], groups=18)
    for _ in range(5):
        groups, stride = r.choice([1, 2]), pair(1, 3)
        (c := new("conv_transpose2d")).op(
            "conv_transpose2d", c.normal(2, 2 * groups, *sizes(r, 2, 3, 6)), c.normal(2 * groups, 3, *pair(2, 4)),
            c.normal(3 * groups), stride=stride, padding=pair(0, 1), output_padding=[r.randrange(s) for s in stride],
            dilation=pair(1, 2), groups=groups)
    for index in range(8):
        kernel = pair(2, 3)
        window = {"kernel_size": kernel, "stride": pair(1, 3), "padding": pair(0, 1), "ceil_mode": index % 2 == 1}
        shape = (2, r.choice([3, 17]), *sizes(r, 2, 5, 8))
        (c := new("max_pool2d")).op("max_pool2d", c.normal(*shape, mean=-3), dilation=pair(1, 2), **window)
        (c := new("avg_pool2d")).op("avg_pool2d", c.normal(*shape), count_include_pad=index % 4 < 2, **window)
    (c := new("max_pool2d-ties")).op("max_pool2d", c.given(torch.ones(1, 2, 4, 6)), kernel_size=[2, 2], stride=[2, 2],
                                     padding=[0, 0], dilation=[1, 1], ceil_mode=False)
    (c := new("upsample")).op("upsample_nearest2d", c.normal(2, 3, 4, 5), scale=[2, 3])


def norms(r, new):
    for shape in [sizes(r, 2, 3, 20), sizes(r, 3), sizes(r, 4), (3, 18, 4, 5)]:
        for training in (True, False):
            normed(c := new("batch_norm"), c.normal(*shape, mean=1), shape[1], training, momentum=0.3, eps=1e-3)
        (c := new("layer_norm")).op("layer_norm", c.normal(*shape), c.normal(shape[-1]), c.normal(shape[-1]), axes=1)
        (c := new("layer_norm-bare")).op("layer_norm", c.normal(*shape), None, None, axes=2, eps=1e-3)
        (c := new("rms_norm")).op("rms_norm", c.normal(*shape), c.normal(shape[-1]), eps=1e-6)
        for op in ("softmax", "log_softmax"):
            (c := new(op)).op(op, c.normal(*shape, scale=r.choice([1, 40])), dim=r.randrange(len(shape)))
    (c := new("layer_norm-far-from-zero")).op("layer_norm", c.normal(3, 40, mean=1000), None, None, axes=1)
    normed(c := new("batch_norm-far-from-zero"), c.normal(8, 3, 5, 4, mean=300), 3)
    normed(c := new("batch_norm-one-sample"), c.normal(1, 3, 2, 2), 3)
    (c := new("group_norm")).op("group_norm", c.normal(2, 6, 3, 5), c.normal(6), c.normal(6), groups=3)
    (c := new("softmax-minus-infinity")).op("softmax", c.given([[0.5, -math.inf, 1], [-math.inf, -math.inf, 2]]), dim=1)


def shapes(r, new):
    for _ in range(3):
        shape, dim = sizes(r, 4, 2, 6), r.randrange(4)
        dims = sorted(r.sample(range(4), r.randint(1, 4)))
        for op, attrs in [
            ("reshape", {"shape": [shape[0] * shape[3], shape[1], shape[2]]}), ("flatten", {"start": 1, "end": 2}),
            ("permute", {"dims": r.sample(range(4), 4)}), ("flip", {"dims": dims}), ("argmax", {"dim": dim}),
            ("narrow", {"dim": dim, "start": 1, "length": shape[dim] - 1}),
            ("split", {"dim": dim, "sizes": [1, shape[dim] - 1], "count": 2}), ("topk", {"dim": dim, "k": 2, "count": 2}),
            *((op, {"dims": dims, "keepdim": r.random() < 0.5}) for op in ("sum", "mean", "amax")),
        ]:
            (c := new(op)).op(op, c.normal(*shape), **attrs)
        (c := new("broadcast_to")).op("broadcast_to", c.normal(shape[1], 1, shape[3]), shape=shape)
        (c := new("concat")).op("concat", c.normal(*shape, role="constant"), x := c.normal(*shape), x, dim=dim)
        picked = [size + 3 * (axis == dim) for axis, size in enumerate(shape)]
        (c := new("gather")).op("gather", c.normal(*shape), c.indices(shape[dim], *picked), dim=dim)
        (c := new("embedding")).op("embedding", c.indices(6, *shape[:2]), c.normal(7, r.randint(3, 35)))
    for mode in ("sum", "mean"):
        (c := new("embedding_bag")).op("embedding_bag", c.indices(6, 5, 4), c.normal(7, 18), mode=mode)
    (c := new("split-one-part-used")).op("tanh", c.op("split", c.normal(3, 9), dim=1, sizes=[2, 3, 4], count=3)[1])
    (c := new("amax-ties")).op("amax", c.given([[1.0, 3, 3], [2, 2, 2]]), dims=[1], keepdim=False)


def attentions(r, new):
    for causal, kv_heads, width in [(False, 4, 8), (True, 4, 5), (True, 2, 16), (False, 1, 7)]:
        rows, cols = [r.randint(9, 20)] * 2 if causal else sizes(r, 2, 3, 20)
        (c := new("attention")).op("attention", c.normal(2, 4, rows, width), c.normal(2, kv_heads, cols, width),
                                   c.normal(2, kv_heads, cols, width), None, causal=causal)
    (c := new("attention-long")).op("attention", *(c.normal(1, 1, 133, 8) for _ in range(3)), None, causal=True)
    c = new("attention-mask-with-an-empty-row")
    keep = torch.rand(2, 1, 5, 7, generator=c.rng) < 0.6
    keep[0, 0, 2] = False
    c.op("attention", c.normal(2, 3, 5, 4), c.normal(2, 3, 7, 4), c.normal(2, 3, 7, 6), c.given(keep, "constant"))
    (c := new("attention-learned-bias")).op("attention", *(c.normal(2, 3, 5, 4) for _ in range(3)),
                                            c.normal(1, 3, 5, 5), scale=0.3)
    for bias, bias_kv, zero in [(True, False, False), (False, False, False), (True, True, False), (True, True, True)]:
        c = new("multi_head_attention")
        c.op("multi_head_attention", c.normal(2, 5, 12), c.normal(2, 7, 9), c.normal(2, 7, 10),
             *(c.normal(12, width, scale=0.3) for width in (12, 9, 10, 12)),
             *(c.normal(width) if bias else None for width in (36, 12)),
             *(c.normal(1, 1, 12) if bias_kv else None for _ in range(2)), heads=3, add_zero_attn=zero)


def losses(r, new):
    for reduction in ("mean", "sum", "none"):
        n, classes = sizes(r, 2, 3, 21)
        for attrs in ({}, {"label_smoothing": 0.1}, {"ignore_index": 1}):
            (c := new("cross_entropy")).op("cross_entropy", c.normal(n, classes, scale=3), c.indices(classes, n),
                                           reduction=reduction, **attrs)
        c = new("cross_entropy-soft")
        c.op("cross_entropy", c.normal(n, classes),
             c.given(torch.randn(n, classes, generator=c.rng).softmax(1), "constant"), reduction=reduction)
        for op in ("mse_loss", "l1_loss", "huber_loss"):
            (c := new(op)).op(op, c.normal(n, classes), c.normal(n, classes, role="constant"), reduction=reduction)
    (c := new("cross_entropy-class-weights")).op("cross_entropy", c.normal(9, 4), c.indices(4, 9),
                                                 c.positive(4, role="constant"), reduction="mean")
    (c := new("cross_entropy-extreme")).op("cross_entropy", c.given([[1e3, -1e3, 0]] * 2), c.given([1, 0], "constant"),
                                           reduction="mean")
    (c := new("bce-extreme")).op("binary_cross_entropy_with_logits", c.given([100.0, -100, 100, 0.3]),
                                 c.given([0.0, 1, 1, 0.25], "constant"), reduction="mean")


def random_graph(r, c, shape, length):
    """Values are reused, viewed and joined at random: what a memory planner or a fusion pass gets wrong."""
    _, width, _, cols = shape
    pool = [c.normal(*shape), c.normal(*shape), c.normal(*shape, role="constant")]
    tied = c.normal(cols, cols, scale=cols ** -0.5)
    moves = [
        lambda x: c.op(r.choice(SMOOTH), x),
        lambda x: c.op("relu", conv(c, x, width, width, r.choice([1, 3]), bias=True)),
        lambda x: c.op(r.choice(["add", "sub", "mul"]), x, r.choice(pool)),
        lambda x: c.op("add", x, r.choice(pool)),
        lambda x: c.op("mul", c.normal(width, 1, 1), x),
        lambda x: c.op("gelu", dense(c, x, cols, cols)),
        lambda x: c.op("linear", x, tied, None),
        lambda x: normed(c, x, width),
        lambda x: c.op("layer_norm", x, c.positive(cols), c.normal(cols), axes=1),
        lambda x: c.op("softmax", x, dim=r.randrange(4)),
        lambda x: c.op("reshape", c.op("permute", x, dims=r.sample(range(4), 4)), shape=list(shape)),
        lambda x: c.op("sub", x, c.op("mean", r.choice(pool), dims=[r.randrange(4)], keepdim=True)),
        lambda x: c.op("concat", *reversed(c.op("split", x, dim=1, sizes=[1, width - 1], count=2)), dim=1),
        lambda x: c.op("attention", x, r.choice(pool), r.choice(pool), None, causal=True),
    ]
    for _ in range(length):
        pool.append(r.choice(moves)(r.choice(pool[-3:])))
    c.outputs = list(dict.fromkeys([pool[-1], r.choice(pool[3:])]))


def graphs(r, new):
    for _ in range(40):
        random_graph(r, new("graph"), sizes(r, 4, 2, 5), r.randint(6, 28))


def training(r, new):
    def start(name, optimizer, accumulate=1, clip_norm=None, **options):
        c = new(name)
        c.train = {"optimizer": optimizer, "options": options, "batches": 6, "accumulate": accumulate,
                   "clip_norm": clip_norm}
        return c

    def classify(c, x, width, rows, classes=5):
        c.op("cross_entropy", dense(c, x, width, classes), c.indices(classes, 6, rows, role="batch"), reduction="mean")

    for optimizer, options in [
        ("sgd", {"lr": 0.1}), ("sgd", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        ("sgd", {"lr": 0.1, "momentum": 0.8, "nesterov": True}), ("adam", {"lr": 0.01}),
        ("adam", {"lr": 0.01, "betas": [0.8, 0.95], "eps": 1e-3, "weight_decay": 0.1}),
        ("adamw", {"lr": 0.01, "weight_decay": 0.1}), ("sgd", {"lr": 0.1, "accumulate": 3}),
        ("adamw", {"lr": 0.01, "weight_decay": 0.01, "accumulate": 2, "clip_norm": 0.2}),
    ]:
        c = start(f"mlp-{optimizer}", optimizer, **options)
        rows, cin, hidden = sizes(r, 3, 5, 24)
        classify(c, c.op("relu", dense(c, c.normal(6, rows, cin, role="batch"), cin, hidden)), hidden, rows)

    c = start("resnet", "sgd", lr=0.05, momentum=0.9)
    x = c.op("relu", normed(c, conv(c, c.normal(6, 4, 3, 8, 6, role="batch"), 3, 8), 8))
    body = normed(c, conv(c, c.op("relu", normed(c, conv(c, x, 8, 16, 3, 2), 16)), 16, 16), 16)
    x = c.op("relu", c.op("add", body, normed(c, conv(c, x, 8, 16, 1, 2), 16)))
    classify(c, c.op("mean", x, dims=[2, 3], keepdim=False), 16, 4)

    c = start("gpt-tied", "adamw", lr=0.01, eps=1e-4, weight_decay=0.1, clip_norm=1.0)
    table = c.normal(11, 16, scale=0.3)
    x = c.op("add", c.op("embedding", c.indices(11, 6, 3, 7, role="batch"), table), c.normal(7, 16, scale=0.1))
    for _ in range(2):
        qkv = dense(c, c.op("layer_norm", x, c.positive(16), c.normal(16, scale=0.1), axes=1), 16, 48)
        heads = [c.op("permute", c.op("reshape", part, shape=[3, 7, 2, 8]), dims=[0, 2, 1, 3])
                 for part in c.op("split", qkv, dim=2, sizes=[16] * 3, count=3)]
        mixed = c.op("permute", c.op("attention", *heads, None, causal=True), dims=[0, 2, 1, 3])
        x = c.op("add", x, dense(c, c.op("reshape", mixed, shape=[3, 7, 16]), 16, 16))
        x = c.op("add", x, dense(c, c.op("gelu", dense(c, x, 16, 40), approximate="tanh"), 40, 16))
    logits = c.op("reshape", c.op("linear", x, table, None), shape=[21, 11])
    c.op("cross_entropy", logits, c.indices(11, 6, 21, role="batch"), reduction="mean")

    c = start("recommender", "sgd", lr=0.2)
    bags = [c.op("embedding_bag", c.indices(30, 6, 5, 3, role="batch"), c.normal(30, 6), mode="sum") for _ in range(2)]
    x = dense(c, c.op("concat", c.normal(6, 5, 4, role="batch"), *bags, dim=1), 16, 1)
    c.op("mse_loss", c.op("sigmoid", x), c.positive(6, 5, 1, role="batch"), reduction="mean")


def refusals(_, new):
    def bad(name):
        c = new(name)
        c.refused = True
        return c

    window = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]}
    (c := bad("linear-width")).op("linear", c.normal(2, 3), c.normal(4, 5), None)
    (c := bad("matmul-inner")).op("matmul", c.normal(2, 3), c.normal(4, 5))
    (c := bad("add-shapes")).op("add", c.normal(2, 3), c.normal(2, 4))
    (c := bad("conv2d-kernel-too-large")).op("conv2d", c.normal(1, 1, 2, 2), c.normal(1, 1, 3, 3), None, groups=1, **window)
    (c := bad("conv2d-groups")).op("conv2d", c.normal(1, 5, 4, 4), c.normal(4, 2, 3, 3), None, groups=2, **window)
    (c := bad("conv2d-stride-zero")).op("conv2d", c.normal(1, 1, 4, 4), c.normal(1, 1, 3, 3), None, groups=1,
                                        **{**window, "stride": [0, 1]})
    (c := bad("reshape-count")).op("reshape", c.normal(2, 3), shape=[4, 2])
    (c := bad("permute-repeats")).op("permute", c.normal(2, 3), dims=[0, 0])
    (c := bad("split-sizes")).op("split", c.normal(2, 5), dim=1, sizes=[2, 2], count=2)
    (c := bad("concat-shapes")).op("concat", c.normal(2, 3), c.normal(3, 4), dim=0)
    (c := bad("narrow-past-the-end")).op("narrow", c.normal(2, 5), dim=1, start=3, length=3)
    (c := bad("topk-too-many")).op("topk", c.normal(2, 3), dim=1, k=4, count=2)
    (c := bad("softmax-axis")).op("softmax", c.normal(2, 3), dim=2)
    (c := bad("embedding-id")).op("embedding", c.given([0, 7], "constant"), c.normal(7, 3))
    (c := bad("embedding-negative-id")).op("embedding", c.given([0, -1], "constant"), c.normal(7, 3))
    (c := bad("gather-index")).op("gather", c.normal(3), c.given([3], "constant"), dim=0)
    (c := bad("label")).op("cross_entropy", c.normal(2, 3), c.given([0, 3], "constant"), reduction="mean")
    normed(c := bad("batch_norm-one-value"), c.normal(1, 3, 1, 1), 3)


def selections(r, new):
    a, b, d = sizes(r, 3)
    (c := new("pow")).op("pow", c.positive(a, b), c.normal(b))
    for first, second, logic in [("ge", "ne", "logical_and"), ("le", "eq", "logical_or")]:
        c = new(logic)
        x, y, z = (c.indices(3, *shape) for shape in ((a, d), (d,), (a, 1)))
        c.op("logical_not", c.op(logic, c.op(first, x, y), c.op(second, x, z)))
    for through in ("bf16", "f16", "i64", "i32", "bool"):
        (c := new(f"cast-{through}")).op("cast", c.op("relu", c.normal(37, scale=9, role="constant")), through=through)
    for _ in range(2):
        shape, dim = sizes(r, 3, 2, 6), r.randrange(3)
        for op, attrs in [
            ("amin", {"dims": sorted(r.sample(range(3), 2)), "keepdim": False}), ("argmin", {"dim": dim}),
            ("topk", {"dim": dim, "k": 2, "largest": False, "count": 2}), ("cumsum", {"dim": dim}),
        ]:
            (c := new(op)).op(op, c.normal(*shape), **attrs)
        picked = [size + 3 if axis == dim else r.randint(1, size) for axis, size in enumerate(shape)]
        (c := new("scatter_add")).op("scatter_add", c.normal(*shape), c.indices(shape[dim], *picked), c.normal(*picked), dim=dim)
        (c := new("gather-part")).op("gather", c.normal(*shape), c.indices(shape[dim], *picked), dim=dim)
    (c := new("one_hot")).op("one_hot", c.indices(d, a, b), classes=d)
    new("arange").op("arange", end=r.randint(1, 40))
    (c := new("numel")).op("numel", c.normal(a, b, role="constant"))


def resampling(r, new):
    def image(c):
        return c.normal(2, r.choice([1, 3]), *sizes(r, 2, 4, 7))

    for attrs in ({"value": -1.5}, {"mode": "reflect"}, {"mode": "replicate"}):
        (c := new("pad")).op("pad", image(c), pad=[r.randint(0, 3) for _ in range(4)], **attrs)
    for _ in range(2):
        for op in ("adaptive_max_pool2d", "adaptive_avg_pool2d"):
            (c := new(op)).op(op, image(c), output_size=sizes(r, 2, 1, 8))
        for attrs in ({"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}):
            (c := new("interpolate")).op("interpolate", image(c), size=sizes(r, 2, 1, 11), **attrs)


def divergences(r, new):
    for reduction in ("mean", "sum", "none"):
        n, classes = sizes(r, 2)
        c = new("binary_cross_entropy")
        c.op("binary_cross_entropy", *(c.op("sigmoid", c.normal(n, classes)) for _ in range(2)), reduction=reduction)
        c = new("binary_cross_entropy_with_logits")
        c.op("binary_cross_entropy_with_logits", c.normal(n, scale=3), c.op("sigmoid", c.normal(n)), reduction=reduction)
        c = new("kl_div")
        c.op("kl_div", *(c.op(op, c.normal(n, classes), dim=1) for op in ("log_softmax", "softmax")), reduction=reduction)
        (c := new("huber_loss")).op("huber_loss", c.normal(n, classes), c.normal(n, classes), delta=0.4, reduction=reduction)
        c = new("cross_entropy-every-option")
        c.op("cross_entropy", c.normal(9, classes), c.given([0, 1, *r.choices(range(classes), k=7)], "constant"),
             c.positive(classes, role="constant"), ignore_index=1, label_smoothing=0.2, reduction=reduction)
        c = new("cross_entropy-learned-target")
        c.op("cross_entropy", c.normal(n, classes), c.op("softmax", c.normal(n, classes), dim=1),
             c.positive(classes, role="constant"), label_smoothing=0.2, reduction=reduction)


def layers(r, new):
    for activation in ("relu", "sigmoid", "tanh", "gelu", "silu"):
        n, cin, cout = sizes(r, 3)
        (c := new("dense")).op("dense", c.normal(n, cin), c.normal(cout, cin), c.normal(cout), count=2,
                               activation=activation, l1=r.choice([0, 0.3]), l2=0.2)
    for groups in (1, 1, 2):
        (c := new("conv1d")).op(
            "conv1d", c.normal(2, 3 * groups, r.randint(9, 15)), c.normal(4 * groups, 3, r.randint(1, 4)),
            c.normal(4 * groups) if r.random() < 0.6 else None,
            stride=r.randint(1, 3), padding=r.randint(0, 2), dilation=r.randint(1, 2), groups=groups)
    a, b, d = sizes(r, 3, 2, 5)
    (c := new("layer_norm_over")).op("layer_norm_over", c.normal(2, a, b, d), c.normal(b, a), c.normal(b, a))
    (c := new("rotary")).op("rotary", c.normal(2, 3, 4, 2 * a), c.indices(50, 2, 4), base=10000.0)
    for op, gates, states in [("lstm", 4, 2), ("gru", 3, 1)]:
        for bias, ragged, start, reverse in [(True, False, False, False), (False, True, True, False), (True, True, True, True)]:
            c, (n, steps, cin, units) = new(op), sizes(r, 4, 2, 6)
            c.op(op, c.normal(n, steps, cin), *(c.normal(gates * units, width, scale=0.5) for width in (cin, units)),
                 *(c.normal(gates * units) if bias else None for _ in range(2)),
                 c.given(r.choices(range(1, steps + 1), k=n), "constant") if ragged else None,
                 *(c.normal(n, units) if start else None for _ in range(states)), count=1 + states, reverse=reverse)

    def sequences(c, widths):
        return [c.normal(2, length, width) for length, width in zip((4, 5, 5), widths, strict=True)]

    for mask, bias, causal, extra in [(1, 0, 0, 0), (0, 1, 1, 0), (1, 1, 0, 1), (1, 0, 1, 1), (0, 0, 1, 1)]:
        c = new("multi_head_attention")
        keep = torch.rand(2, 5, generator=c.rng) < 0.6
        keep[:, 0] = True
        c.op("multi_head_attention", *sequences(c, (6, 3, 7)), *(c.normal(6, width, scale=0.4) for width in (6, 3, 7, 6)),
             c.normal(18), c.normal(6), *(c.normal(1, 1, 6) if extra else None for _ in range(2)),
             c.given(keep, "constant") if mask else None, c.normal(4, 5) if bias else None,
             heads=2, add_zero_attn=bool(extra), causal=bool(causal))
    for kv_heads, base, causal in [(2, None, False), (1, 100.0, True)]:
        c = new("grouped_attention")
        weights = [c.normal(*shape, scale=0.3) for shape in ((16, 16), (4 * kv_heads, 3), (4 * kv_heads, 7), (16, 16))]
        c.op("grouped_attention", *sequences(c, (16, 3, 7)), *weights, heads=4, kv_heads=kv_heads, base=base, causal=causal)


def optimizers(r, new):
    for optimizer, options in [
        ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}), ("rmsprop", {"lr": 0.01}),
        ("rmsprop", {"lr": 0.01, "alpha": 0.9, "eps": 1e-3, "momentum": 0.8, "centered": True, "weight_decay": 0.1}),
        ("adagrad", {"lr": 0.05}), ("adagrad", {"lr": 0.05, "lr_decay": 0.2, "eps": 1e-3, "weight_decay": 0.1}),
    ]:
        c, (rows, cin, hidden) = new(optimizer), sizes(r, 3, 3, 9)
        c.train = {"optimizer": optimizer, "options": options, "batches": 6, "accumulate": 1, "clip_norm": None}
        x = c.op("tanh", dense(c, c.normal(6, rows, cin, role="batch"), cin, hidden))
        c.op("mse_loss", dense(c, x, hidden, 2), c.normal(6, rows, 2, role="batch"), reduction="mean")


def rarities(r, new):
    """Operators and points that only the second-order family has."""
    (c := new("erf")).op("erf", c.given(torch.linspace(-6, 6, 121) + r.random() / 10))
    for op in ("maximum", "minimum"):
        (c := new(f"{op}-ties")).op(op, c.op("exp", c.given([0.0, 1, 2])), c.op("exp", c.given([1.0, 1, 1])))
    (c := new("leaky_relu-kink")).op("exp", c.op("leaky_relu", c.given([-1.0, 0, 1]), negative_slope=0.2))
    (c := new("gelu_tanh-extreme")).op("gelu", c.given([-100.0, -11, -9, 0, 9, 11, 100]), approximate="tanh")
    for power in (0, 1, 2):
        (c := new(f"pow_scalar-{power}-at-zero")).op("pow_scalar", c.given([-1.5, 0, 2]), value=power)
    (c := new("cross_entropy-ruled-out")).op("cross_entropy", c.given([[0.5, -math.inf, 1], [-math.inf, 0, 2]]),
                                             c.given([0, 2], "constant"), reduction="none")
    (c := new("unflatten")).op("sin", c.op("unflatten", c.normal(3, 8), dim=1, outer=2))
    (c := new("cast")).op("sin", c.op("cast", c.normal(5), through="f32"))
    (c := new("dropout")).op("sin", c.op("dropout", c.normal(5)))
    c = new("parallel")
    whole = c.op("combine", c.op("sin", c.op("repartition", c.normal(3, 4), dim=1)))
    c.op("reduction", dense(c, c.op("tanh", dense(c, c.op("replicate", whole), 4, 6)), 6, 2))
    for op, gates, states in [("lstm_recurrence", 4, 2), ("gru_recurrence", 3, 1)]:
        c, (n, steps, units) = new(op), sizes(r, 3, 2, 5)
        c.op(op, c.normal(n, steps, gates * units), c.normal(gates * units, units, scale=0.5), c.normal(gates * units),
             *(c.normal(n, units) for _ in range(states)), c.given(r.choices(range(1, steps + 1), k=n), "constant"),
             count=1 + states, reverse=r.random() < 0.5)
    for activation in ("tanh", "relu", "gelu"):
        c = new(f"fused-{activation}")
        x = c.op(activation, c.op("add", conv(c, x := c.normal(2, 3, 4, 6), 3, 3, bias=True), x))
        x = c.op("max_pool2d", c.op("relu", conv(c, x, 3, 4)), kernel_size=[2, 2], stride=[2, 2])
        x = c.op(activation, c.op("group_norm", x, c.normal(4), c.normal(4), groups=2))
        x = c.op("relu", c.op("add", normed(c, c.op("relu", normed(c, x, 4, False)), 4, False), x))
        c.op(activation, c.op("layer_norm", c.op(activation, dense(c, x, 3, 5)), c.normal(5), c.normal(5), axes=1))
    (c := new("trim")).op("sin", c.op("trim", c.normal(3, 7), dim=1, start=r.choice([1, -4]), end=r.randint(0, 2)))
    (c := new("cached_attention")).op("cached_attention", c.normal(2, 4, 3, 5), c.normal(2, 2, 3, 5), c.normal(2, 2, 3, 6))


def second_order(r, new):
    for family in [elementwise, matrix, spatial, norms, shapes, attentions, losses, graphs, selections, resampling,
                   divergences, layers, rarities, methods]:
        family(r, new)


def collect(family, seed):
    cases = []

    def new(name):
        cases.append(Case(f"{family.__name__}.{name}.{seed}-{len(cases)}"))
        return cases[-1]

    family(random.Random(f"{family.__name__}{seed}"), new)
    return cases


def smallest(cases):
    """Keeps the committed file small: of the small cases, ten graphs, and one case for each name and choice of options."""
    def size(case):
        return sum(value.numel() for value in case.values.values())

    kinds = {}
    for case in sorted(cases, key=size):
        name = case.name.split(".")[1]
        words = {key: value for key, value in case.nodes[-2]["attrs"].items() if isinstance(value, bool | str)}
        kinds.setdefault(name if name == "graph" else f"{name}{words}", []).append(case)
    kept = {case.name for kind, alike in kinds.items() for case in alike[:10 if kind == "graph" else 1]}
    return [case for case in cases if case.name in kept and size(case) < 2000]


FAMILIES = [elementwise, matrix, spatial, norms, shapes, attentions, losses, graphs, training, refusals,
            selections, resampling, divergences, layers, optimizers, methods]

if __name__ == "__main__":
    folder, seed = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    folder.mkdir(parents=True, exist_ok=True)
    for family in FAMILIES:
        write(folder / f"{family.__name__}.safetensors", collect(family, seed))
    # PyTorch's fused attention has no second derivative.
    with sdpa_kernel(SDPBackend.MATH):
        twice = [case for case in collect(second_order, seed) if case.differentiate()]
        write(folder / "second_order.safetensors", twice if seed else smallest(twice))
