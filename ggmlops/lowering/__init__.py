"""How each op becomes tasks, for every backend. The files have the names of those in `ops`.

Importing this package fills the shared table, by the `lowers` that stands above each lowering.
"""

from . import (
    attention,
    binary,
    conv,
    conv_transpose,
    copy,
    cumsum,
    dsv4_hc,
    fill,
    glu,
    im2col,
    indexer,
    linear_attention,
    matmul,
    moe,
    norm,
    pad,
    pool,
    reduce,
    repeat,
    rope,
    rows,
    set,
    softmax,
    sort,
    ssm,
    train,
    tri,
    unary,
    upscale,
    window,
)
