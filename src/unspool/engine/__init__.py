"""The public engine and its one decode loop."""
