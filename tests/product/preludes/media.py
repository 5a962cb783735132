"""The reader of media.md has a Janus model, and a prompt for it."""

from tests.media.tiny import tiny_janus


def prepare():
    return {"janus(": {"model": tiny_janus(), "ids": [1, 5]}}
