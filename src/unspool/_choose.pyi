import numpy as np
from numpy.typing import NDArray

def draw(
    row: NDArray[np.float32],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    key: int,
) -> int: ...
def top(row: NDArray[np.float32], count: int) -> tuple[list[int], list[float]]: ...
def log_normaliser(row: NDArray[np.float32]) -> float: ...
def keep(row: NDArray[np.float32], bits: NDArray[np.uint32]) -> None: ...
