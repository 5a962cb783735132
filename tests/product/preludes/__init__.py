"""What the reader of a page already has: data, and tiny stand-ins for their own models.

A module is named after its page. Its `prepare()` writes files into the current folder and returns names by a cue. The
first Python example that holds the cue gets those names.
"""
