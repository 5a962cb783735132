from unspool.text.tokenizer import check_length

__all__ = ["check_length"]
