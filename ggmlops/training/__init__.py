"""Gradients of whole graphs, and the steps of optimisers. Each op's rule is in ops/."""
