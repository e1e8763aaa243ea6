"""The reference for a whole graph, with a bound on how far rounding can take a right result from it.

The graph is worked out node by node, once as it is and then in several shadows. In a shadow each node's
sources and result are disturbed by more than a right kernel loses. The shadows' spread then follows every
amplification and cancellation, and bounds the error. Where nothing rounds it is 0, and the result must be
exact.
"""

import numpy as np

from ggmlops.core.reference import stored_results
from ggmlops.core.types import FLOATS, QUANTISED
from ggmlops.quants import decode, encode

SHADOWS = 5
MARGIN = 3
F32_LOSS = 1e-5
ROUNDING = {"f16": 2**-10, "bf16": 2**-7}  # a step between neighbours, at most, relative to their size
JUMPS = {"STEP", "SGN", "FLOOR", "CEIL", "ROUND", "TRUNC"}  # as does whatever gives integers or blocks
JUMP_TRIALS = 16
WIDEST_SPREAD = 0.03  # of a tensor's size: beyond it a fault could hide
LARGEST = 1e4


class UnsoundError(Exception):
    """Rounding could change this node's result too much for it to be judged."""


def rms(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0


def loss_of(node):
    """What a right kernel may lose, relative to its terms. Products may round to a source's type."""
    if node.op.tolerance < 1e-5:
        return F32_LOSS if node.op.tolerance else 0
    losses = (2**-8 if each.type in QUANTISED else ROUNDING.get(each.type, 0) / 2 for each in node.parents)
    return max(F32_LOSS, *losses)


class Shadows:
    def __init__(self, random):
        self.random = random
        self.memory = {}  # for each root, a row of bytes for the reference and then one for each shadow

    def copy(self):
        other = Shadows(self.random)
        other.memory = dict(self.memory)
        return other

    def start(self, leaf, raw):
        self.memory[leaf] = np.tile(raw, (1 + SHADOWS, 1))

    def items(self, tensor, which=0):
        return tensor.layout.array(self.memory[tensor.root][which], tensor.view_offs)

    def values(self, tensor, which=0):
        return decode(self.items(tensor, which).copy(), tensor.type).astype(np.float64)

    def spread(self, tensor):
        right = self.values(tensor)
        with np.errstate(invalid="ignore"):  # a mask's infinities
            gaps = [np.abs(self.values(tensor, 1 + which) - right) for which in range(SHADOWS)]
        return np.where(np.isinf(right), 0, np.max(gaps, axis=0))

    def bound(self, tensor):
        """Few shadows can all be near by chance in one element, but not in all."""
        spread = self.spread(tensor)
        return MARGIN * (spread + rms(spread))

    @np.errstate(all="ignore")
    def run(self, node):
        if node.root is node:
            self.start(node, np.zeros(node.layout.nbytes, np.uint8))
        is_exact = not node.op.tolerance and not any(self.spread(each).any() for each in node.parents)
        right = stored_results(node, [each and self.items(each) for each in node.src])
        if is_exact or node.op.name in JUMPS or node.type not in FLOATS:
            if not is_exact:
                self._require_far_from_a_jump(node, right[0])
            results = [right] * (1 + SHADOWS)
        else:
            results = [right, *(self._shadow(node, 1 + which) for which in range(SHADOWS))]
        for slot, target in enumerate((node, *node.updated)):
            self.memory[target.root] = self.memory[target.root].copy()
            for which, result in enumerate(results):
                self.items(target, which)[...] = result[slot]
            values = self.values(target)
            if not np.abs(values).max() < LARGEST:
                raise UnsoundError
            if not rms(self.spread(target)) <= WIDEST_SPREAD * max(rms(values), 0.01):
                raise UnsoundError

    def _noise(self, like):
        """Never near 0, so that it always shows."""
        drawn = self.random.random(like.shape) - 0.5
        return drawn + np.copysign(0.5, drawn)

    def _shadow(self, node, which):
        loss = loss_of(node)
        in_groups = node.op.name.startswith("MUL_MAT") and node.src[0].type in QUANTISED

        def disturbed(source):
            if not loss or source.type not in FLOATS:
                return self.items(source, which)
            values = self.values(source, which)
            sizes = np.where(np.isinf(values), 0, np.abs(values))
            return values + loss * self._noise(values) * (
                sizes.max(-1, keepdims=True) if in_groups else sizes
            )

        results = []
        written = stored_results(node, [each and disturbed(each) for each in node.src])
        for target, result in zip((node, *node.updated), written, strict=True):
            values = result.astype(np.float64)
            size = loss * (np.abs(values) + max(rms(values), 0.1))
            if target.type in ROUNDING and (loss or any(each.type != target.type for each in node.parents)):
                size += ROUNDING[target.type] * (np.abs(values) + 2**-14)
            results.append(encode(values + size * self._noise(values), target.type))
        return results

    def _require_far_from_a_jump(self, node, right):
        bounds = {each: self.bound(each) for each in node.parents if each.type in FLOATS}

        def moved(source):
            if source not in bounds:
                return self.items(source)
            return self.values(source) + bounds[source] * 2 * self._noise(bounds[source])

        for _ in range(JUMP_TRIALS):
            result = stored_results(node, [each and moved(each) for each in node.src])[0]
            if result.tobytes() != right.tobytes():
                raise UnsoundError
