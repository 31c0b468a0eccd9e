"""Evaluates small graphs with PyTorch in float64 and writes them as reference cases (see README.md)."""

import json
import operator
import zlib
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def attention(q, k, v, mask=None, causal=False, scale=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)


def multi_head_attention(q, k, v, wq, wk, wv, wo, b_in=None, b_out=None, bias_k=None, bias_v=None, keep=None, bias=None,
                         *, heads, add_zero_attn=False, causal=False):
    def additive(seen):
        return torch.zeros(seen.shape, dtype=q.dtype).masked_fill(~seen, -torch.inf)

    if causal:
        bias = additive(torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril()) + (0 if bias is None else bias)
    out, _ = F.multi_head_attention_forward(
        *(t.transpose(0, 1) for t in (q, k, v)), q.shape[-1], heads, None, b_in, bias_k, bias_v, add_zero_attn,
        0.0, wo, b_out, need_weights=False, use_separate_proj_weight=True,
        q_proj_weight=wq, k_proj_weight=wk, v_proj_weight=wv,
        key_padding_mask=None if keep is None else additive(keep), attn_mask=bias,
    )
    return out.transpose(0, 1)


def rotary(x, positions, base):
    """Turns each pair of features, `i` and `i + half`, as a complex number."""
    half = x.shape[-1] // 2
    angles = positions[:, None, :, None] * base ** (-torch.arange(half, dtype=x.dtype) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def grouped_attention(q, k, v, wq, wk, wv, wo, *, heads, kv_heads, base, causal):
    q, k, v = (F.linear(x, w).unflatten(2, (count, -1)).transpose(1, 2)
               for x, w, count in ((q, wq, heads), (k, wk, kv_heads), (v, wv, kv_heads)))
    if base:
        q, k = (rotary(x, torch.arange(x.shape[2])[None], base) for x in (q, k))
    return F.linear(attention(q, k, v, causal=causal).transpose(1, 2).flatten(2), wo)


def recurrent(kind, x, w_ih, w_hh, b_ih, b_hh, lengths, *initial, reverse):
    """Runs both directions of one of PyTorch's layers with the same weights, and keeps one."""
    layer = kind(x.shape[2], w_hh.shape[1], bias=b_ih is not None, batch_first=True, bidirectional=True, dtype=x.dtype)
    given = {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
    weights = {name: given[name.split("_l0")[0]] for name, _ in layer.named_parameters()}
    packed = pack_padded_sequence(x, [x.shape[1]] * len(x) if lengths is None else lengths, True, enforce_sorted=False)
    state = tuple(torch.stack([x.new_zeros(len(x), w_hh.shape[1]) if s is None else s] * 2) for s in initial)
    y, last = torch.func.functional_call(layer, weights, (packed, state if len(state) > 1 else state[0]))
    y = pad_packed_sequence(y, True, total_length=x.shape[1])[0].chunk(2, 2)[reverse]
    return (y, *(s[int(reverse)] for s in (last if len(state) > 1 else (last,))))


def dense(x, weight, bias, *, activation, l1, l2):
    return OPS[activation](F.linear(x, weight, bias)), l1 * weight.abs().sum() + l2 * weight.square().sum()


def layer_norm_over(x, weight, bias):
    """Normalises over axes that are neither last nor in their order."""
    return F.layer_norm(x.permute(0, 3, 2, 1), weight.shape, weight, bias).permute(0, 3, 2, 1)


def batch_norm(x, weight, bias, mean, var, *, training, momentum=0.1, eps=1e-5):
    return F.batch_norm(x, mean, var, weight, bias, training, momentum, eps)


def functions(module, names):
    return {name: getattr(module, name) for name in names.split()}


def kl_div(x, target, reduction):
    """The mean is over all elements. PyTorch's own warns that it will change."""
    each = F.kl_div(x, target, reduction="none")
    return each if reduction == "none" else getattr(each, reduction)()


def gradients(*tensors, outputs):
    """Takes so many outputs, a seed for each, and then the tensors to differentiate their seeded sum by."""
    ys, seeds, xs = tensors[:outputs], tensors[outputs:2 * outputs], tensors[2 * outputs:]
    # The term that is 0 has PyTorch report a second derivative of 0, and not none at all.
    found = torch.autograd.grad(ys, xs, seeds, create_graph=True)
    return tuple(gradient + 0 * x.nan_to_num(0, 0, 0) for gradient, x in zip(found, xs, strict=True))


def recurrence(kind, gates, weight, bias, *rest, reverse):
    """A recurrent layer after its projection of the inputs. `rest` has the first states, and then the lengths."""
    identity = torch.eye(gates.shape[2], dtype=gates.dtype)
    return recurrent(kind, gates, identity, weight, 0 * identity[0], bias, rest[-1], *rest[:-1], reverse=reverse)


OPS = {
    **functions(torch, "relu sigmoid tanh erf exp log sqrt rsqrt sin cos abs neg add sub mul div maximum minimum pow clamp "
                       "gt lt ge le eq ne logical_and logical_or logical_not where matmul cumsum argmin"),
    **functions(F, "gelu silu elu leaky_relu softplus linear conv1d conv2d conv_transpose2d max_pool2d avg_pool2d "
                   "adaptive_max_pool2d adaptive_avg_pool2d interpolate pad softmax log_softmax cross_entropy "
                   "mse_loss l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"),
    **{f"{name}_scalar": (lambda x, value, f=f: f(x, value)) for name, f in (
        ("add", operator.add), ("sub", operator.sub), ("mul", operator.mul), ("div", operator.truediv),
        ("pow", operator.pow))},
    **{name: lambda x, **_: x.clone() for name in ("identity", "repartition", "combine", "replicate", "reduction")},
    # PyTorch draws other numbers, so nothing is dropped here.
    "dropout": lambda x: F.dropout(x, 0.0),
    "unflatten": lambda x, dim, outer: x.unflatten(dim, (outer, -1)),
    "detach": lambda x: x.detach().clone(),
    "reshape": lambda x, shape: x.reshape(shape),
    "flatten": lambda x, start, end: x.flatten(start, end),
    "permute": lambda x, dims: x.permute(dims),
    "flip": lambda x, dims: x.flip(dims),
    "trim": lambda x, dim, start, end: x.movedim(dim, 0)[start:x.shape[dim] - end].movedim(0, dim),
    "narrow": lambda x, dim, start, length: x.narrow(dim, start, length),
    "broadcast_to": lambda x, shape: x.broadcast_to(shape),
    "concat": lambda *xs, dim: torch.cat(xs, dim),
    "split": lambda x, sizes, dim: x.split(sizes, dim),
    "gather": lambda x, index, dim: x.gather(dim, index),
    "topk": lambda x, k, dim, largest=True: tuple(x.topk(k, dim, largest)),
    "argmax": lambda x, dim: x.argmax(dim),
    "sum": lambda x, dims, keepdim=False: x.sum(dims, keepdim),
    "mean": lambda x, dims, keepdim=False: x.mean(dims, keepdim),
    "amax": lambda x, dims, keepdim=False: x.amax(dims, keepdim),
    "upsample_nearest2d": lambda x, scale: F.interpolate(x, scale_factor=scale),
    "embedding": lambda ids, table: F.embedding(ids, table),
    "embedding_bag": lambda ids, table, mode: getattr(F.embedding(ids, table), mode)(-2),
    "layer_norm": lambda x, w=None, b=None, *, axes=1, eps=1e-5: F.layer_norm(x, x.shape[-axes:], w, b, eps),
    "rms_norm": lambda x, w=None, *, eps=1e-6: F.rms_norm(x, x.shape[-1:], w, eps),
    "group_norm": lambda x, w=None, b=None, *, groups, eps=1e-5: F.group_norm(x, groups, w, b, eps),
    "batch_norm": batch_norm,
    "attention": attention,
    "cached_attention": partial(attention, causal=True),
    "multi_head_attention": multi_head_attention,
    "amin": lambda x, dims, keepdim=False: x.amin(dims, keepdim),
    "scatter_add": lambda x, index, values, dim: x.scatter_add(dim, index, values),
    "one_hot": lambda x, classes: F.one_hot(x, classes).float(),
    "arange": lambda end: torch.arange(end),
    "numel": lambda x: torch.tensor(x.numel()),
    "cast": lambda x, through: x.to(ELEMENTS.get(through, x.dtype)).to(x.dtype),
    "lstm": partial(recurrent, torch.nn.LSTM),
    "gru": partial(recurrent, torch.nn.GRU),
    "lstm_recurrence": partial(recurrence, torch.nn.LSTM),
    "gru_recurrence": partial(recurrence, torch.nn.GRU),
    **{function.__name__: function
       for function in (rotary, grouped_attention, dense, layer_norm_over, kl_div, gradients)},
}
ELEMENTS = {"bf16": torch.bfloat16, "f16": torch.float16, "i64": torch.int64, "i32": torch.int32, "bool": torch.bool}
# The inputs that are weights of a typed layer, which a model cannot name to differentiate by.
LAYER_WEIGHTS = {"dense": slice(1, 3), "conv1d": slice(1, 3), "layer_norm_over": slice(1, 3), "lstm": slice(1, 5),
                 "gru": slice(1, 5), "multi_head_attention": slice(3, 11), "grouped_attention": slice(3, 7)}
OPTIMIZERS = {name.lower(): getattr(torch.optim, name) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")}


@dataclass
class Case:
    """A graph under construction. Its methods return the names of the values that they add."""

    name: str
    nodes: list = field(default_factory=list)
    values: dict = field(default_factory=dict)
    roles: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)
    train: dict | None = None
    refused: bool = False

    def __post_init__(self):
        self.rng = torch.Generator().manual_seed(zlib.crc32(self.name.encode()))

    def given(self, value, role="weight"):
        name = f"{role[0]}{len(self.values)}"
        self.values[name], self.roles[name] = torch.as_tensor(value), role
        return name

    def normal(self, *shape, scale=1.0, mean=0.0, role="weight"):
        return self.given(mean + scale * torch.randn(shape, generator=self.rng), role)

    def positive(self, *shape, role="weight"):
        return self.given(0.5 + torch.rand(shape, generator=self.rng), role)

    def indices(self, bound, *shape, role="constant"):
        return self.given(torch.randint(bound, shape, generator=self.rng), role)

    def op(self, op, *inputs, count=1, **attrs):
        out = [f"n{len(self.nodes)}_{i}" for i in range(count)]
        self.nodes.append({"op": op, "in": list(inputs), "out": out, "attrs": attrs})
        self.outputs = out
        return out[0] if count == 1 else out

    def forward(self, env):
        env = {None: None, **env}
        for node in self.nodes:
            result = OPS[node["op"]](*(env[name] for name in node["in"]), **node["attrs"])
            env.update(zip(node["out"], result if isinstance(result, tuple) else (result,), strict=True))
        return [env[name] for name in self.outputs]

    def named(self, role):
        return [name for name, its in self.roles.items() if its == role]

    def start(self, dtype):
        """Returns copies of the given values, and the weights among them."""
        env = {name: v.to(dtype, copy=True) if v.is_floating_point() else v for name, v in self.values.items()}
        return env, {name: env[name].requires_grad_() for name in self.named("weight")}

    def differentiate(self):
        """Makes gradients the outputs, so that the case's gradients are second derivatives. False if there are none.

        The seeds are weights too, so their gradients are the products of the Jacobian with a vector."""
        env, weights = self.start(torch.float64)
        ys = {name: y for name, y in zip(self.outputs, self.forward(env), strict=True) if y.requires_grad}
        held = {name for node in self.nodes for name in node["in"][LAYER_WEIGHTS.get(node["op"], slice(0))]}
        if not ys:
            return False
        sum(y.sum() for y in ys.values()).backward()
        xs = [name for name, weight in weights.items() if weight.grad is not None and name not in held]
        self.op("gradients", *ys, *[self.normal(*y.shape) for y in ys.values()], *xs, count=len(xs), outputs=len(ys))
        return True

    def evaluate(self, dtype):
        """Returns the expected tensors, and the seeds that the gradients were taken with."""
        env, weights = self.start(dtype)
        want, seeds = {}, {}
        if self.train:
            want["losses"] = self.fit(env, list(weights.values()))
            want.update({f"after/{name}": w for name, w in weights.items()})
        else:
            rng, total = torch.Generator().manual_seed(1), 0
            for name, out in zip(self.outputs, self.forward(env)):
                want[f"out/{name}"] = out
                if out.requires_grad:
                    seeds[f"seed/{name}"] = torch.randn(out.shape, generator=rng)
                    total = total + (out * seeds[f"seed/{name}"].to(dtype)).sum()
            if seeds:
                total.backward()
            want.update({f"grad/{name}": w.grad for name, w in weights.items() if w.grad is not None})
        want.update({f"after/{name}": env[name] for name in self.named("state")})
        return {key: value.detach() for key, value in want.items()}, seeds

    def fit(self, env, weights):
        optimizer = OPTIMIZERS[self.train["optimizer"]](weights, **self.train["options"])
        group, losses = self.train["accumulate"], []
        for index in range(self.train["batches"]):
            (loss,) = self.forward({**env, **{name: env[name][index] for name in self.named("batch")}})
            (loss / group).backward()
            losses.append(loss.detach())
            if (index + 1) % group == 0:
                if self.train["clip_norm"]:
                    torch.nn.utils.clip_grad_norm_(weights, self.train["clip_norm"])
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(losses)

    def prune(self):
        """Drops what no output depends on."""
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if live & set(node["out"]):
                live |= set(node["in"])
                kept.append(node)
        self.nodes = kept[::-1]
        self.values = {name: value for name, value in self.values.items() if name in live}
        self.roles = {name: self.roles[name] for name in self.values}

    def record(self):
        """Returns the case's description and tensors, or None if float32 cannot compute it stably."""
        self.prune()
        spec = {"name": self.name, "nodes": self.nodes, "roles": self.roles, "outputs": self.outputs}
        tensors = {f"in/{name}": value for name, value in self.values.items()}
        if self.refused:
            try:
                self.evaluate(torch.float64)
            except (RuntimeError, IndexError, ValueError):
                return {**spec, "refused": True}, tensors
            raise AssertionError(f"{self.name}: PyTorch accepts it")
        (want, seeds), (single, _) = self.evaluate(torch.float64), self.evaluate(torch.float32)
        tolerances = {}
        for key, value in want.items():
            if not value.is_floating_point():
                tolerances[key], tensors[key] = 0, value
                continue
            size, noise = value.abs().max().item(), (single[key] - value).abs().max().item()
            if not noise <= max(1e-3 * size, 1e-5):
                return None
            tolerances[key], tensors[key] = float(f"{max(1e-4 * size, 16 * noise, 2e-6):.2g}"), value.float()
        spec = {**spec, "tolerances": tolerances, **({"train": self.train} if self.train else {})}
        return spec, {**tensors, **seeds}


def write(path, cases):
    specs, tensors = [], {}
    for case in cases:
        if (record := case.record()) is None:
            print(f"  left out, unstable in float32: {case.name}")
            continue
        specs.append(record[0])
        tensors.update({f"{case.name}/{key}": t.contiguous().clone() for key, t in record[1].items()})
    assert len({spec["name"] for spec in specs}) == len(specs), "two cases share a name"
    path.write_bytes(save(tensors, {"cases": json.dumps(specs, separators=(",", ":"))}))
    print(f"{path}: {len(specs)} cases")
