"""The model side of the loop."""
