"""The ways in and out: GGUF files, real ggml, and ops from outside the package."""
