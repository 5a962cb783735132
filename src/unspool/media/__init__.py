"""Well-formed images and video from token models."""

from unspool.media.blocks import ImageBlock, TextBlock, VideoBlock
from unspool.media.constraints import Image, Interleaved, Text, Video
from unspool.media.vocab import MediaVocab

__all__ = ["Image", "ImageBlock", "Interleaved", "MediaVocab", "Text", "TextBlock", "Video", "VideoBlock"]
