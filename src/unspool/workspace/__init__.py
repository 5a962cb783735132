"""Adaptive compute: a small trained workspace that edits a frozen model's hidden states, token by token."""

from unspool.workspace.backend import attach
from unspool.workspace.evaluation import evaluate
from unspool.workspace.report import Report
from unspool.workspace.routing import Routing
from unspool.workspace.training import train

__all__ = ["Report", "Routing", "attach", "evaluate", "train"]
