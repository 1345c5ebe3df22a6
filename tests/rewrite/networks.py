"""Generates small networks whose values have several users, in any order."""

import ast
import re

import torch
import torch.nn.functional as F  # noqa: F401 (the generated code calls it)
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

# x and y have one shape, and z has their pixels. The convolution C keeps the shape, K changes it, P gives x's channels
# and S has one tap. N is a norm, A an activation and D a pool. Those in lower case may be left out.
BLOCKS = """
a(n(K(x))); A(N(C(x))); C(a(N(x))); K(A(x)); A(x); N(x); D(a(n(x))); D(S(A(N(x)))); x * 2 + 1; x + y; x - y * 0.5; x * y
x.add_(y); a(x + n(C(x))); a(iadd(n(C(x)), y)); a(N(C(x)) + n(C(x))); C(x) + a(N(x)); a(C(x)) * 0.2 + y; a(C(x) + y)
C(a(N(C(a(N(x)))))) + x; cat(x, z); P(a(n(cat(x, z)))); cat(x, a(C(x))); cat(a(C(x)), a(C(z))); cat(x, P(a(N(x))))
P(cat(x, t := a(C(x)), a(P(cat(x, t))))); cat(x, t := P(a(N(cat(x, z)))), P(a(N(cat(x, z, t))))); x * G(x) + y
x.chunk(2, 1)[1]; cat((t := C(x).chunk(2, 1))[0], u := t[1], a(C(u))); (t := x.split(8, 1))[0] * A(t[1])
F.interpolate(x, scale_factor=2.0); cat(F.interpolate(D(x), x.shape[2:], mode="bilinear"), z); A(t := C(x)) + C(t)
x * S(x.mean((2, 3), keepdim=True)).sigmoid(); x * S(A(S(F.adaptive_avg_pool2d(y, 1)))).sigmoid(); attend(C(x), x, y)
a(N(x + S(y.mean((2, 3), keepdim=True)))); a(N(x) * (t := y.mean((2, 3), keepdim=True)) + t)
x + L(x.transpose(1, -1)).transpose(1, -1); x.detach() * y; x.mul_(y.mean((2, 3), keepdim=True).sigmoid()); x.clone()
a(N(C(x)).mul_(y.mean((2, 3), keepdim=True))); a(N(S(x)) + y); D(a(N(C(x)))); x.contiguous(); a(C(x) + C(y))
A(x[:, :8]); C(x) + A(N(x)); cat(C(x), N(x), y); a(N(t := C(x))) + t; cat(F.interpolate(D(x), x.shape[2:]), a(C(x)))
"""
STEPS = "C(x); C(x); a(C(x)); N(x); A(N(x)); A(x); x + y; x.add_(y); cat(x, z); P(cat(x, z)); D(x); x * 0.5"
ACTIVATIONS = """
F.relu({}); F.relu({}, True); F.silu({}); F.silu({}, True); F.gelu({}); F.leaky_relu({}, 0.2); F.leaky_relu_({}, 0.2)
F.relu6({}); F.hardswish({}, True); {}.sigmoid()
"""
POOLS = "F.max_pool2d({}, 2); F.max_pool2d({}, 3, 2, 1); F.avg_pool2d({}, 2); F.max_pool2d({}, 3, 1, 1)"
MAX_ELEMENTS = 5000


def attend(q, k, v):
    weights = (q.flatten(2).transpose(1, 2) @ k.flatten(2) * 0.1).softmax(-1)
    return (v.flatten(2) @ weights.transpose(1, 2)).reshape(v.shape)


def iadd(x, y):
    x += y
    return x


class _Writer(ast.NodeTransformer):
    """Gives each call of a block a line, and runs it to learn its shape."""

    def __init__(self, rng, x):
        self.rng, self.lines, self.layers, self.latest = rng, {}, nn.ModuleList(), {}
        self.names = {"x": "v0"}
        self.values, self.rank = {"v0": x}, x.dim() - 2
        # With few kinds in each network, they meet often.
        self.blocks = [self.pick(BLOCKS) for _ in range(rng.choice([1, 2, 4]))]
        self.blocks += [self.pick(STEPS) for _ in range(rng.choice([0, 4, 8]))]
        self.norms, self.grouping = rng.sample(range(8), 2), rng.choice([0, 0, 0.2, 0.6])

    def pick(self, options):
        text = self.rng.choice(re.split("; |\n", options.strip())).replace("2d", f"{self.rank}d")
        text = text.replace("bilinear", ["linear", "bilinear", "trilinear"][self.rank - 1])
        return text.replace("(2, 3)", str(tuple(range(2, 2 + self.rank))))

    def line(self, text):
        name = f"v{len(self.values)}"
        value = eval(text, globals() | {"m": self.layers}, self.values)
        if torch.is_tensor(value) and not 16 <= value.numel() <= MAX_ELEMENTS:
            raise ValueError(text)
        self.lines[name], self.values[name] = text, value
        return name

    def block(self):
        images = [name for name, value in self.values.items() if torch.is_tensor(value) and value.dim() > 2]
        images = [name for name in images if min(self.values[name].shape[2:]) > 1]
        x = self.rng.choice([self.rng.choice(images), self.names["x"], images[-1], images[-1]])
        shape = self.values[x].shape
        self.names = {
            "x": x,
            "y": self.rng.choice([each for each in images if self.values[each].shape == shape]),
            "z": self.rng.choice([each for each in images if self.values[each].shape[2:] == shape[2:]]),
        }
        self.visit(ast.parse(self.rng.choice(self.blocks), mode="eval").body)

    def visit(self, node):
        if isinstance(node, ast.Name):
            return ast.Name(self.names.get(node.id, node.id))
        if isinstance(node, ast.NamedExpr):
            self.names[node.target.id] = self.visit(node.value).id
            return self.visit(node.target)
        text = ast.unparse(self.generic_visit(node)) if isinstance(node, ast.expr) else self.generic_visit(node)
        if not isinstance(node, ast.Call | ast.BinOp | ast.Subscript) or text.endswith("shape[2:]"):
            return node
        kind, _, inside = text[:-1].partition("(")
        if kind in ("a", "n") and self.rng.random() < 0.35:
            return ast.Name(inside)
        if kind in ("a", "A", "D"):
            text = self.pick(POOLS if kind == "D" else ACTIVATIONS).format(inside)
        elif kind == "cat":
            text = f"torch.cat([{inside}], 1)"
        elif len(kind) == 1:
            key = kind.upper(), self.values[inside].shape
            if key not in self.latest or self.rng.random() < 0.93:
                self.latest[key] = f"m[{len(self.layers)}]"
                self.layers.append(self.layer(*key))
            text = self.latest[key] + (f".weight.view(-1{', 1' * self.rank})" if kind == "G" else f"({inside})")
        return ast.Name(self.line(text))

    def of_rank(self, name):
        return getattr(nn, f"{name}{self.rank}d")

    def layer(self, kind, shape):
        choice, width = self.rng.choice, shape[1]
        if kind == "L":
            return nn.Sequential(nn.LayerNorm(shape[-1]), *choice([[], [nn.Linear(shape[-1], shape[-1]), nn.GELU()]]))
        if kind == "G":
            return nn.PReLU(width)
        if kind == "N":
            batch, group = self.of_rank("BatchNorm")(width), nn.GroupNorm(2 - width % 2, width)
            instance = self.of_rank("InstanceNorm")(width, 1e-5, 0.1, choice([True, False]), choice([True, False]))
            frozen = FrozenBatchNorm2d(width) if self.rank == 2 else instance
            return [*[batch] * 4, frozen, instance, group, group][choice(self.norms)]
        outputs = {"K": choice([8, 16, 32]), "P": self.values[self.names["x"]].shape[1]}.get(kind, width)
        taps, stride = 1 if kind == "S" else choice([1, 3]), choice([1, 1, 2]) if kind == "K" else 1
        groups = choice([2, width]) if outputs % width == width % 2 == 0 and self.rng.random() < self.grouping else 1
        make = self.of_rank("ConvTranspose" if groups == 1 and self.rng.random() < 0.12 else "Conv")
        return make(width, outputs, taps, stride, taps // 2, groups=groups, bias=choice([True, False]))


def _reads(text):
    return set(re.findall(r"\bv\d+", text))


def _shuffled(lines, rng):
    waiting, disorder = dict(lines), rng.choice([0, 0.2, 0.6])
    while waiting:
        ready = [name for name, text in waiting.items() if _reads(text).isdisjoint(waiting)]
        name = rng.choice(ready) if rng.random() < disorder else ready[0]
        yield "with torch.no_grad(): " * (rng.random() < 0.015) + f"{name} = {waiting.pop(name)}"


def network(rng, calls):
    """A model, its source, and its input's shape. It may raise, as may the model's backward."""
    shape = 2, rng.choice([3, 8, 8, 16]), *rng.choice([(4, 4), (4, 5), (4, 6)] * 2 + [(12,), (2, 4, 4)])
    writer = _Writer(rng, torch.randn(shape))
    with torch.no_grad():
        writer.visit(
            ast.parse("a(n(K(x)))" if shape[1] == 3 else writer.pick("x * 2 + 1; x.clone(); a(n(C(x))); x * 2; x"))
            .body[0]
            .value
        )
        writer.names["x"] = [*writer.values][-1]
        while len(writer.lines) < calls:
            writer.block()
    read = _reads(" ".join(writer.lines.values()))
    tensors = [name for name in writer.lines if torch.is_tensor(writer.values[name])]
    outputs = [name for name in tensors if name not in read or rng.random() < 0.04]
    body = "m = self.layers", *_shuffled(writer.lines, rng), f"return {', '.join(outputs)},"
    source, scope = "\n    ".join(["def forward(self, v0):", *body]), globals() | {"__name__": "generated"}
    exec(source, scope)
    model = type("Network", (nn.Module,), {"forward": scope["forward"]})()
    model.layers = writer.layers
    for each in model.state_dict().values():
        if each.dim() == 1:
            each.uniform_(0.5, 1.5)
    return model, source, shape
