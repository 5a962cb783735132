"""Dialects that cannot be derived in full from their templates. Each is one module here, and is found by being here.

A module has `recognises(source)`, which is given the template's text, and `dialect(derived)`, which mends or replaces
what was derived.
"""

import importlib
import pkgutil
import weakref

from unspool.conversation.derivation import derive
from unspool.conversation.dialect import Dialect
from unspool.text.chat import ChatTemplate

_known: "weakref.WeakKeyDictionary[ChatTemplate, Dialect]" = weakref.WeakKeyDictionary()


def dialect_of(template: ChatTemplate) -> Dialect:
    if template not in _known:
        modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
        own = next((module for module in modules if module.recognises(template.source)), None)
        _known[template] = own.dialect(derive(template)) if own else derive(template)
    return _known[template]
