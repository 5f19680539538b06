"""Each kind of bug, in its usual spellings: the patch is the one expected, and it cures the run."""

import pytest
import torch

from tests.diagnosis.repairs.scripts import added, git_apply, load, script, train, write

NO_INPUT, HUGE_INPUT = "x[row] = 0", "x[row] *= 300"
NO_MASK, NO_MASKS, ONE_MASKED = "mask[row] = False", "mask[rows] = False", "mask[row, 0] = False"
ZERO, ONE, MISSING = (f"y[row, 1] = {value}" for value in ("0", "1", "math.nan"))
SATURATING = {"lr": 60, "steps": 12}
FP16 = {"precision": "16-mixed"}
CTC = "self.net(x).log_softmax(1).expand(3, 8, 4), torch.ones(8, 1).long(), mask.sum(1) // 2, label * 0 + 1"


def fits(prediction):
    return f"return F.mse_loss({prediction}, y)"


def case(name, step, spoil, expected, **options):
    return pytest.param(step, spoil, expected, options, id=name)


CASES = [
    # Stable forms
    case(
        "softmax then log",
        "probs = F.softmax(self.net(x), dim=1)\nreturn F.nll_loss(torch.log(probs), label)",
        "",
        "logits = self.net(x)\nreturn F.nll_loss(logits.log_softmax(1), label)",
        **SATURATING,
    ),
    case(
        "softmax in the same variable",
        "x = self.net(x)\nx = x.softmax(-1)\nreturn -x[range(8), label].log().mean()",
        "",
        "logits = x\nreturn -logits.log_softmax(-1)[range(8), label].mean()",
        **SATURATING,
    ),
    case(
        "softmax by hand",
        "z = self.net(x)\ne = torch.exp(z)\np = e / e.sum(dim=1, keepdim=True)\nreturn F.nll_loss(p.log(), label)",
        "",
        "return F.nll_loss(z.log_softmax(1), label)",
        **SATURATING,
    ),
    case(
        "softmax in a helper",
        "return F.nll_loss(spread(self.net(x)).log(), label)",
        "",
        "return F.nll_loss(self.net(x).log_softmax(-1), label)",
        top="def spread(z, dim=-1):\n    e = (z - z.max(dim, True).values).exp()\n    return e / e.sum(dim, True)",
        **SATURATING,
    ),
    case(
        "cross-entropy by hand behind a Sequential",
        "p = self.head(x)\nreturn -(y * torch.log(p) + (1 - y) * torch.log(1 - p)).mean()",
        "y = (y > 0.5).float()",
        "logits = self.head[:-1](x)\nreturn F.binary_cross_entropy_with_logits(logits, y)",
        members="self.head = nn.Sequential(nn.Dropout(0.1), self.net, nn.Sigmoid())",
        **SATURATING,
    ),
    case(
        "both logs of a sigmoid",
        "p = self.net(x).sigmoid()\npos = y * p.log()\nneg = (1 - y) * (1 - p).log()\nreturn -(2 * pos + neg).mean()",
        "y = (y > 0.5).float()",
        "logits = self.net(x)\npos = y * F.logsigmoid(logits)\nneg = (1 - y) * F.logsigmoid(-logits)",
        **SATURATING,
    ),
    case(
        "logsumexp",
        "z = self.net(x)\nreturn (z.exp().sum(1).log() - z[range(8), label]).mean()",
        "",
        "(z.logsumexp(1) - z",
        **SATURATING,
    ),
    case("softplus", fits("torch.log(1 + self.net(x).exp()).clamp(max=2)"), HUGE_INPUT, "F.softplus(self.net(x))"),
    case("sigmoid", fits("1 / (1 + torch.exp(-self.net(x)))"), HUGE_INPUT, "(self.net(x).sigmoid(), y)"),
    case("norm", fits("(self.net(x) ** 2).sum(1, keepdim=True) ** 0.5 + y"), NO_INPUT, ".norm(dim=1, keepdim=True)"),
    # Masks
    case(
        "double where",
        "h = self.net(x)\n" + fits("torch.where(h < 0, h, torch.sqrt(h))"),
        "",
        "torch.sqrt(torch.where(~(h < 0), h, 1.0))",
    ),
    case("nanmean", "return ((self.net(x) - y) ** 2).nanmean()", MISSING, "self.net(x)[~y.isnan()] - y[~y.isnan()]"),
    case("0 log 0", "return (y * (y / self.net(x).softmax(1)).log()).mean()", ZERO, "y.masked_fill(y == 0, 1) / "),
    case(
        "kl_div",
        "q = self.net(x).masked_fill(~mask, -torch.inf).log_softmax(1)\nreturn F.kl_div(q, y, reduction='sum')",
        f"{ONE_MASKED}; y[row, 0] = 0",
        "F.kl_div(q.masked_fill(y == 0, 0), y, reduction='sum')",
    ),
    case(
        "masked softmax",
        fits("self.net(x).masked_fill(~mask, float('-inf')).softmax(-1)"),
        NO_MASK,
        "scores = self.net(x)\nreturn F.mse_loss(scores.masked_fill(~mask, torch.finfo(scores.dtype).min)",
    ),
    case(
        "mask by assignment",
        "s = self.net(x)\ns[~mask] = -math.inf\nreturn torch.distributions.Categorical(logits=s).entropy().mean()",
        NO_MASK,
        "s[~mask] = torch.finfo(s.dtype).min",
    ),
    case(
        "masked maximum",
        fits("self.net(x).masked_fill(~mask, -torch.inf).max(1, True).values + y"),
        NO_MASK,
        ".values.nan_to_num(neginf=0.0)",
    ),
    # Means of nothing
    case("empty mean", "return (self.net(x) - y).abs()[mask].mean()", NO_MASKS, ".sum() / max(selected.numel(), 1)"),
    case("empty loss", "return F.l1_loss(self.net(x)[mask], y[mask])", NO_MASKS, "if selected.numel() else"),
    case("len", "e = (self.net(x) - y)[mask]\nreturn e.abs().sum() / len(e)", NO_MASKS, "/ max(len(e), 1)"),
    case(
        "ignore_index",
        "return F.cross_entropy(self.net(x), label, ignore_index=9)",
        "label[rows] = 9",
        'ignore_index=9, reduction="sum") / (label != 9).sum().clamp(min=1)',
    ),
    case(
        "std of one value",
        "a = y[mask]\n" + fits("self.net(x) + a.std()"),
        f"{NO_MASKS}; mask[row, 0] = True",
        "a.std(correction=int(a.numel() > 1))",
    ),
    # Divisors
    case("in place", "s = self.net(x) * mask\ns /= mask.sum(1, True)\n" + fits("s"), NO_MASK, "True).clamp(min=1)"),
    case("div", fits("torch.div(self.net(x) * mask, other=mask.sum(1, True))"), NO_MASK, "True).clamp(min=1))"),
    case("relative error", "return ((self.net(x) - y).abs() / y).mean()", ZERO, "/ y.masked_fill(y == 0, 1)"),
    case(
        "cosine",
        "h = self.net(x)\nreturn -((h * y).sum(1) / (h.norm(dim=1) * y.norm(dim=1))).mean()",
        "y[row] = 0",
        "/ (h.norm(dim=1) * y.norm(dim=1)).clamp(min=1e-8))",
    ),
    case("degree", fits("self.net(x) * mask.sum(1, True) ** -0.5"), NO_MASK, "masked_fill(divisor == 0, 1) ** -0.5"),
    case(
        "NumPy",
        fits("self.net(x) * torch.from_numpy(1 / mask.numpy().sum(1, keepdims=True)).float()"),
        NO_MASK,
        "1 / np.where(divisor == 0, 1, divisor)",
    ),
    case(
        "two ops",
        "n = mask.sum(1, True)\nh = self.net(x) * mask / n\n" + fits("h + 0.1 * n.log()"),
        NO_MASK,
        "/ n.clamp(min=1)\nreturn F.mse_loss(h + 0.1 * n.clamp(min=1).log(), y)",
    ),
    # Domains
    case("log1p", "return F.l1_loss(self.net(x), torch.log1p(-y))", ONE, "torch.log1p((-y).clamp(min=-1 + 1e-6))"),
    case("log-odds", "return F.l1_loss(self.net(x), torch.log(y / (1 - y)))", ONE, "y.logit(1e-6)"),
    case("atanh", "return F.l1_loss(self.net(x), y.arctanh())", ONE, "y.clamp(-1 + 1e-6, 1 - 1e-6).arctanh()"),
    case("power", fits("self.net(x).abs() ** 0.3"), NO_INPUT, ".abs().clamp(min=1e-12) ** 0.3"),
    case("clipped ratio", fits("self.net(x).exp().clamp(0.2, 1.2)"), HUGE_INPUT, ".clamp(max=20).exp()"),
    case(
        "several lines",
        "h = (\n    self.net(x)\n    .abs()  # größer als 0\n    .sqrt()\n)\n" + fits("h"),
        NO_INPUT,
        ".abs().clamp(min=1e-12)  # größer als 0",
    ),
    case(
        "comprehension",
        "return sum([(self.net(a) - b.log()).abs().mean() for a, b in zip(x, y)]) / 8",
        ZERO,
        "b.clamp(min=1e-8).log()",
    ),
    case("logdet", fits("self.net(x) + 0.1 * y.diag_embed().logdet()[:, None]"), ZERO, "+ 1e-6 * torch.eye("),
    # Calls into a library
    case("ctc", f"return F.ctc_loss({CTC})", NO_MASK, "zero_infinity=True"),
    case(
        "distribution",
        "return -torch.distributions.Beta(F.softplus(self.net(x)) + 1, 2.0).log_prob(y).mean()",
        ZERO,
        ".log_prob(y.clamp(min=1e-6))",
    ),
    # Half precision
    case("eps of normalize", fits("F.normalize(self.net(x))"), NO_INPUT, "eps=1e-4", **FP16),
    case("lost epsilon", "y = y.half()\n" + fits("self.net(x) + y / (y + 1e-8)"), ZERO, ".float() + 1e-8", **FP16),
    case(
        "cap that rounds to 1",
        "p = self.net(x).sigmoid().clamp(max=1 - 1e-6)\n" + fits("(-p).log1p().exp()"),
        "x[row] *= 30",
        "probs.clamp(max=1 - torch.finfo(probs.dtype).eps)",
        guard={"min_loss_scale": 256},  # One overflow would be left to the scaler.
        **FP16,
    ),
    case("-1e9", fits("(self.net(x) + (~mask).half() * -1e9).softmax(1)"), NO_MASK, "(torch.float16).min", **FP16),
]


@pytest.mark.parametrize(("step", "spoil", "expected", "options"), CASES)
def test_the_patch_cures_the_run(step, spoil, expected, options):
    if "clamp(max=1 - 1e-6)" in step and torch.__version__ >= "2.14":
        pytest.skip("there `clamp` passes no gradient at its bound, so nothing fails")
    running = {key: value for key, value in options.items() if key in ("precision", "guard")}
    path = write(script(step, spoil, **{key: value for key, value in options.items() if key not in running}))
    incident = train(load(path), **running)[0].incidents[0]
    assert expected in added(incident.cause.patch or ""), str(incident)

    git_apply(incident)
    assert not train(load(path), **running)[0].incidents
