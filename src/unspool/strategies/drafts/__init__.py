"""Speculation: guess the next tokens, so that one model call can confirm several.

A guess counts only where it equals the token that the sampler draws anyway, so drafts never change the output.
"""
