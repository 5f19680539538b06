"""A square root in Triton, which only a CUDA build of torch brings along."""

import torch
import triton
import triton.language as tl


@triton.jit
def _root(source, target, size):
    at = tl.arange(0, 8)
    tl.store(target + at, tl.sqrt(tl.load(source + at, at < size)), at < size)


@triton.jit
def _slope(above, root, target, size):
    at = tl.arange(0, 8)
    tl.store(target + at, tl.load(above + at, at < size) / (2 * tl.load(root + at, at < size)), at < size)


class Root(torch.autograd.Function):
    """Of up to eight values."""

    @staticmethod
    def forward(context, x):
        out = torch.empty_like(x)
        _root[(1,)](x, out, x.numel())
        context.save_for_backward(out)
        return out

    @staticmethod
    def backward(context, gradient):
        out = torch.empty_like(gradient)
        _slope[(1,)](gradient.contiguous(), *context.saved_tensors, out, out.numel())
        return out
