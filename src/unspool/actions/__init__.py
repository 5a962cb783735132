"""Robot actions as tokens: codecs, and the constraint under which every chunk decodes."""

from unspool.actions.bins import BinCodec
from unspool.actions.chunk import ActionChunk
from unspool.actions.decoders import Segment
from unspool.actions.fast import FastCodec
from unspool.actions.moves import ActionCodec

__all__ = ["ActionChunk", "ActionCodec", "BinCodec", "FastCodec", "Segment"]
