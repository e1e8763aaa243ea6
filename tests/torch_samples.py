"""PyTorch's own samples of its operators, through `from_torch`: python tests/torch_samples.py [SAMPLES EACH].

The graphs run on the references, so that this judges the rules and compiles nothing.
"""

import sys
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ggmlops as gg
from ggmlops.checking.reference import evaluate
from ggmlops.interop.pytorch.operators import RULES

# By other names than their ATen operators', or views, which need no rule.
FURTHER = """interpolate upsample_bilinear upsample_nearest __getitem__ __rsub__ __rdiv__ __rpow__
logsigmoid normalize pixel_shuffle float long bool
einsum unfold diagonal split chunk unbind reshape permute expand narrow select slice flatten
logsumexp isinf lerp addcmul tile repeat_interleave var std norm multi_head_attention_forward"""
UNORDERED = ("topk", "sort")  # PyTorch leaves ties in any order


def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    ruled = {name.split(".")[1] for name in RULES} | set(FURTHER.split())
    return [info for info in op_db if {info.aten_name, info.name.rpartition(".")[2]} & ruled]


class Calling(torch.nn.Module):
    """Its inputs are the sample's tensors, or if the rest `are_weights`, only the first."""

    def __init__(self, info, sample, are_weights):
        super().__init__()
        self.function = info.op
        self.leaves, self.tree = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.places = [k for k, each in enumerate(self.leaves) if torch.is_tensor(each)][
            : 1 if are_weights else None
        ]

    def forward(self, *given):
        leaves = dict(enumerate(self.leaves)) | dict(zip(self.places, given, strict=True))
        first, args, kwargs = tree_unflatten(list(leaves.values()), self.tree)
        return self.function(first, *args, **kwargs)


def is_near(got, want):
    want = want.detach().double().numpy().ravel()
    size = np.abs(want[np.isfinite(want)]).max(initial=1)
    return got.size == want.size and np.allclose(got.ravel(), want, 1e-4, 2e-5 * size, equal_nan=True)


def outcome(info, sample, are_weights):
    module = Calling(info, sample, are_weights)
    given = [module.leaves[place].detach().clone() for place in module.places]
    try:
        graph = gg.from_torch(module, tuple(given))
    except gg.GraphError:
        return "refused"
    inputs = {graph.inputs[f"given_{k}"]: each for k, each in enumerate(given) if each.numel()}
    results = evaluate(graph.outputs, {node: each.reshape(node.shape) for node, each in inputs.items()})
    wanted = tree_leaves(module(*given))
    if info.name == "masked.softmax":  # a wholly masked row gives 0, as everywhere in ggmlops, and not NaN
        wanted = [each.nan_to_num() for each in wanted]
    pairs = list(zip(results, wanted, strict=True))[: 1 if info.name in UNORDERED else None]
    fits = all(got.shape == want.shape or want.ndim > 4 for got, want in pairs)
    return "right" if fits and all(is_near(*pair) for pair in pairs) else "wrong"


def outcomes(info, most):
    """A spread of the samples in each kind of type, with what became of each."""
    for dtype in (torch.float32, torch.int64, torch.bool):
        if info.supports_dtype(dtype, "cpu"):
            torch.manual_seed(0)
            samples = list(islice(info.sample_inputs("cpu", dtype), 400))
            count = most if dtype == torch.float32 else most // 4
            for turn, position in enumerate(np.random.default_rng(0).permutation(len(samples))[:count]):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    yield outcome(info, samples[position], turn % 2), samples[position]


if __name__ == "__main__":
    counts = Counter()
    for info in infos():
        if not sys.argv[2:] or info.name in sys.argv[2:]:
            try:
                found = list(outcomes(info, int(sys.argv[1]) if sys.argv[1:] else 400))
            except Exception as error:
                print(info.full_name, "CRASHED", repr(error)[:200], flush=True)
                counts["crashed"] += 1
                continue
            counts.update(status for status, _ in found)
            wrong = [sample.summary()[:300] for status, sample in found if status == "wrong"]
            print(info.full_name, dict(Counter(status for status, _ in found)), *wrong[:2], flush=True)
    print(dict(counts))
    sys.exit(counts["wrong"] + counts["crashed"] > 0)
