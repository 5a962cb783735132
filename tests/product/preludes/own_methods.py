"""The reader's weaker model. This one has no preferences, so it leaves the choice to the stronger one."""

import numpy as np

import unspool
from unspool.backends import from_function

VOCAB = 49152


def prepare():
    return {"contrast(": {"amateur": unspool.load(from_function(lambda tokens: np.zeros(VOCAB), VOCAB))}}
