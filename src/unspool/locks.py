"""Keep two processes from writing to one place."""

from contextlib import suppress

from unspool.errors import InputError


def lock_or_refuse(descriptor: int, refusal: str) -> None:
    """Lock an open file or folder until it is closed. The system frees the lock however its holder ends."""
    with suppress(ImportError, OSError):  # Some systems and network folders have no locks.
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(refusal) from None
