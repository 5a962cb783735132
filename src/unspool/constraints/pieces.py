"""Find the tokens that hold given bytes, without a pass over the vocabulary."""

from unspool.constraints.vocabulary import PieceIndex, Vocabulary

__all__ = ["PieceIndex", "index_for"]


def index_for(vocabulary: Vocabulary) -> Vocabulary:
    return vocabulary
