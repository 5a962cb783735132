"""Dialects that cannot be derived in full from their templates. Each is one module here, and is found by being here.

A module serves the templates that hold all the texts in its `RECOGNISED_BY`. Its `dialect(derived)` mends or replaces
what was derived.
"""

import importlib
import pkgutil
from functools import lru_cache

from unspool.conversation.derivation import derive
from unspool.conversation.dialect import Dialect
from unspool.text.chat import ChatTemplate


@lru_cache(maxsize=16)
def dialect_of(template: ChatTemplate) -> Dialect:
    derived = derive(template)
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if all(text in template.source for text in module.RECOGNISED_BY):
            dialect: Dialect = module.dialect(derived)
            return dialect
    return derived
