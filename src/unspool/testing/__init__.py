"""Checks for the authors of back ends and constraints."""

from unspool.testing.backend import check_backend
from unspool.testing.constraint import check_constraint

__all__ = ["check_backend", "check_constraint"]
