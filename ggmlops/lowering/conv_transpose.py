"""Transposed convolutions. Images, patches and kernels are laid out as in `im2col` and `conv`."""

from collections.abc import Sequence

from ..codegen.elementwise import zeros
from ..codegen.scratch import Steps
from ..codegen.sliding import Slide
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from ..runtime.task import Task
from .conv import for_each_image
from .im2col import first_axes, fold_back, patch_axes
from .matmul import product
from .table import lowers


def _stamp(dst: Strided, kernel: Strided, image: Strided, window: Sequence[Slide]) -> list[Task]:
    """A transposed convolution: a product makes each pixel's patch, and the patches are added up."""
    if 0 in image.sizes:
        return [zeros(dst)]
    tasks = Steps()
    batch = image.sizes[-1]
    space, channel, positions, which = patch_axes(len(window))
    pixels = tasks.joined(image, [channel], space, [channel + 1])
    filters = for_each_image(tasks.joined(kernel, [channel + 1], [*space, channel]), batch)
    sizes = [*kernel.sizes[:-1], *image.sizes[:channel], batch]
    patches = tasks.scratch("f32", sizes, [*positions, *space, channel, which])
    as_matrix = tasks.joined(patches, positions, [*space, channel], [which])
    tasks.append(product(as_matrix, pixels, filters, kernel.operand.type))
    return [*tasks, *fold_back(dst, patches, window)]


@lowers("CONV_TRANSPOSE_1D", FLOATS)
def conv_transpose_1d(node: Tensor) -> list[Task]:
    dst, kernel, signal = (first_axes(each, 3) for each in views(node))
    return _stamp(dst, kernel, signal, [Slide(kernel.sizes[0], *node.params.values())])


@lowers("CONV_TRANSPOSE_2D", FLOATS)
def conv_transpose_2d(node: Tensor) -> list[Task]:
    dst, kernel, image = views(node)
    return _stamp(dst, kernel, image, [Slide(taps, node.params.stride) for taps in kernel.sizes[:2]])
