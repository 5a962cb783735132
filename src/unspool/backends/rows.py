"""The names for rows of logits, which `protocol` defines."""

from unspool.backends.protocol import NOT_FINITE, NOTHING_LEFT, RowOps, Sampling

__all__ = ["NOTHING_LEFT", "NOT_FINITE", "RowOps", "Sampling"]
