"""Checks for the authors of back ends and constraints."""

from unspool.testing.backend import check_backend

__all__ = ["check_backend"]
