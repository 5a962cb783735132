"""Estimate from a model's shape what a step costs, and so how many tokens it should take."""

from unspool.backends.native.model import Attention, Experts, Matrix, Model, PerLayerInput, Recurrence, walk

# Products a second on one thread, for integers and for floats, with room to spare on an ordinary CPU of each family.
_PACE = {"portable": (3e9, 3e9), "avx512": (8e10, 4e10), "avx512_vnni": (2e11, 5e10)}
_USUAL_PACE = (6e10, 2e10)
_STEP_SECONDS = 0.4
_ENOUGH_TOKENS = 384
"""A longer step of a dense model is hardly more efficient, and a new request must wait for its end."""


class Cost:
    def __init__(self, model: Model, precision: str, instruction_set: str, threads: int) -> None:
        nodes = list(walk((model.layers, model.head)))
        tables = {node.table.name for node in nodes if isinstance(node, PerLayerInput)}
        matrices = [node for node in nodes if isinstance(node, Matrix) and node.name not in tables]
        mixtures = [node for node in nodes if isinstance(node, Experts)]
        self._expert_weights = sum(weight_count(node.experts.up) + weight_count(node.experts.down) for node in mixtures)
        self.weights = sum(map(weight_count, matrices))
        self._dense_weights = self.weights - self._expert_weights
        self._chosen_share = mixtures[0].router.chosen / mixtures[0].router.experts if mixtures else 0.0

        integer_pace, float_pace = (pace * threads for pace in _PACE.get(instruction_set, _USUAL_PACE))
        states = sum(node.heads * node.key_size * node.value_size for node in nodes if isinstance(node, Recurrence))
        self._token_seconds = self.weights_read(1) / (float_pace if precision == "exact" else integer_pace)
        self._token_seconds += 4 * states / float_pace
        self._position_seconds: dict[int, float] = {}
        """By window, the time that a token spends on each position that it attends to."""
        for node in nodes:
            if isinstance(node, Attention):
                window = node.window or model.context
                seconds = 2 * node.heads * node.head_size / float_pace
                self._position_seconds[window] = self._position_seconds.get(window, 0) + seconds

    def weights_read(self, tokens: int) -> float:
        """How many weights one step reads, if each token chooses its experts at random."""
        return self._dense_weights + self._expert_weights * (1 - (1 - self._chosen_share) ** tokens)

    def step_tokens(self, depth: int) -> int:
        """Keep a step short, so that cancellation is prompt. Attention costs more at a greater `depth`."""
        attention = sum(min(depth, window) * seconds for window, seconds in self._position_seconds.items())
        affordable = min(_ENOUGH_TOKENS, int(_STEP_SECONDS / (self._token_seconds + attention)))
        # A step that wakes every expert for a few tokens each would spend its time reading them.
        least = 16 if not self._chosen_share else int(16 / self._chosen_share)
        return min(512, max(least, affordable) // 16 * 16)


def weight_count(matrix: Matrix) -> int:
    return matrix.stack * sum(len(part.rows) * part.shape[-2 if part.transposed else -1] for part in matrix.parts)
