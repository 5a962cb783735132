"""Back ends made from a few callables, for NumPy or torch. They use torch only where the caller has imported it."""
