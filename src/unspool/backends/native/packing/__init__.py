"""From a source's tensors to the file that the kernels read."""
