"""ggml: the devices of any build of real ggml, run in worker processes."""

from .discovery import GgmlBackend

backend = GgmlBackend()
supports_op = backend.supports_op
