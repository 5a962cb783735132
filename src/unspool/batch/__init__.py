"""Jobs that answer a file of prompts, row by row, and can be resumed. `unspool batch` is their interface."""
