"""Rules that an output must follow."""
