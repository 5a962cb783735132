"""Small vocabularies in the layouts of real models, and a parser that shares no code with unspool.media."""

import re

from unspool.constraints.protocol import Setup
from unspool.media import MediaVocab

SIZE, EOS = 40, 0
_VIDEO = {"video_start": 13, "video_end": 14, "timestamps": range(20, 24)}
_FRAME = {"frame_start": 15, "frame_end": 16}
_BASE = {"text": range(1, 6), "codes": range(30, 36), "height": 2, "width": 2}
LAYOUTS = {
    "tagged": {**_BASE, "image_start": 10, "image_end": 11, **_VIDEO, **_FRAME},
    "rows": {**_BASE, "width": 3, "image_start": 10, "image_end": 11, "row_end": 12, **_VIDEO, **_FRAME},
    "scattered": {
        "text": [0, 1, 2, 37, 38],
        "codes": [35, 34, 33, 5, 9],
        "timestamps": [24, 23, 22, 19],
        "height": 1,
        "width": 2,
        "image_start": [10, 1],
        "image_end": [16, 11],
        "video_start": [13, 2, 2],
        "video_end": [14, 11],
    },
    "emu3": {**_BASE, "image_start": [10, 2, 3, 2, 17], "image_end": [16, 11], "row_end": 12},
    "janus": {**_BASE, "image_start": 10},
    "llamagen": _BASE,
    "untagged rows": {**_BASE, "row_end": 12},
}
VOCABS = {name: MediaVocab(**layout) for name, layout in LAYOUTS.items()}


def setup_for(prompt=(1,), budget=1000, size=SIZE, eos=(EOS,)):
    return Setup(tuple(prompt), None, tuple(eos), budget, size)


def parse(layout, tokens):
    """Blocks as ("text", ids), ("image", codes) and ("video", frames of codes, timestamps); None if malformed.

    Each id becomes a character, so that regular expressions can state the format.
    """

    def spell(ids):
        return "".join(chr(0x100 + token) for token in ([ids] if isinstance(ids, int) else ids))

    def tag(name):
        return spell(layout.get(name, ()))

    def numbers(characters, name):
        return [spell(layout[name]).index(c) for c in characters if c in spell(layout[name])]

    grid = f"(?:[{tag('codes')}]{{{layout['width']}}}{tag('row_end')}){{{layout['height']}}}"
    patterns = [f"(?P<image>{tag('image_start')}{grid}{tag('image_end')})"]
    if layout.get("text"):
        patterns.append(f"(?P<text>[{spell(token for token in layout['text'] if token != EOS)}]+)")
    if "video_start" in layout:
        frame = f"{tag('frame_start')}[{tag('timestamps')}]{grid}{tag('frame_end')}"
        patterns.append(f"(?P<video>{tag('video_start')}(?:{frame})+{tag('video_end')})")

    blocks, rest = [], spell(tokens)
    while rest:
        if not (match := re.match("|".join(patterns), rest)):
            return None
        rest = rest[match.end() :]
        if match.lastgroup == "text":
            blocks.append(("text", [ord(c) - 0x100 for c in match[0]]))
        elif match.lastgroup == "image":
            blocks.append(("image", numbers(match[0], "codes")))
        else:
            stamps = numbers(match[0], "timestamps")
            if stamps != list(range(stamps[0], stamps[0] + len(stamps))):
                return None
            blocks.append(("video", [numbers(frame, "codes") for frame in re.findall(frame, match[0])], stamps))
    return blocks


def plain(value):
    """A constraint's value in the form that `parse` gives."""
    forms = {
        "text": lambda block: (block.tokens,),
        "image": lambda block: (block.codes.ravel().tolist(),),
        "video": lambda block: ([frame.ravel().tolist() for frame in block.codes], block.timestamps),
    }
    return [(block.kind, *forms[block.kind](block)) for block in value]


def obeys(blocks, kind, settings):
    """Whether parsed blocks are what the constraint named `kind` asks for, given its keyword arguments."""
    kinds = [block[0] for block in blocks]
    if kind in ("Image", "Video"):
        after = ([], ["text"]) if settings.get("then") == "text" else ([],)
        if kinds[:1] != [kind.lower()] or kinds[1:] not in after:
            return False
    if settings.get("then") == "stop" and set(kinds[:-1]) - {"text"}:
        return False
    banned = {"image", "video"} if kind == "Text" else {k for k in kinds if settings.get(f"{k}s") is False}
    return not banned & set(kinds) and all(
        settings.get("frames") in (None, len(stamps))
        and settings.get("first_timestamp") in (None, stamps[0])
        and (settings.get("max_timestamp") is None or stamps[-1] <= settings["max_timestamp"])
        for *_, stamps in (block for block in blocks if block[0] == "video")
    )
