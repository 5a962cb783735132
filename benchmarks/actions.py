"""Action codecs on real Franka episodes: tokens at equal error, and the cost of a mask.

    python -m benchmarks.actions compression lila_franka.npz --fast FOLDER
    python -m benchmarks.actions masks lila_franka.npz --fast FOLDER

The episodes are LILA's (github.com/siddk/lila); every fifth is held out. FOLDER holds physical-intelligence/fast.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import alternate, hardware, table
from unspool.actions import ActionChunk, ActionCodec, BinCodec, FastCodec, decoders
from unspool.constraints.protocol import Setup
from unspool.errors import InputError

JOINTS = 7
GRIPPER_TOLERANCE = 0.5


def read(path):
    with np.load(path) as data:
        frames = np.column_stack([data["q"], data["gripper_open"]]).astype(np.float64)
        episodes = np.split(frames, data["episode_offsets"][1:-1])
        return [e for index, e in enumerate(episodes) if index % 5 != 4], episodes[4::5], float(data["fps"])


def fit(training, fps, tolerance, vocab_size=4096):
    tolerances = [tolerance] * JOINTS + [GRIPPER_TOLERANCE]
    return ActionCodec.fit(training, fps=fps, tolerance=tolerances, absolute=[JOINTS], vocab_size=vocab_size)


def cut(episodes, horizon):
    """(start, actions) pairs that hold every frame but an episode's first."""
    lengths = [horizon or len(episode) for episode in episodes]
    return [(e[i - 1], e[i : i + n]) for e, n in zip(episodes, lengths, strict=True) for i in range(1, len(e), n)]


def measure(codec, chunks, fps, relative=False):
    """Cells a token, and the joints' largest and RMS errors. `relative` subtracts the start, as openpi does."""
    tokens, errors = 0, []
    for start, actions in chunks:
        actions = actions - np.append(start[:JOINTS], 0) if relative else actions
        ids = codec.encode(actions, fps=fps, start=start)
        errors.append(codec.decode(ids, fps=fps, start=start, horizon=len(actions)) - actions)
        tokens += len(ids)
    errors = np.abs(np.concatenate(errors))
    if errors[:, JOINTS].max() >= GRIPPER_TOLERANCE:
        raise InputError("a gripper command is lost")
    return errors.size / tokens, float(errors[:, :JOINTS].max()), float(np.sqrt((errors[:, :JOINTS] ** 2).mean()))


def fast_bounds(half_range):
    """FAST rounds coefficients to a tenth of the half range. The gripper gets a range that only just keeps it."""
    half = np.array([half_range] * JOINTS + [3.0])
    middle = np.array([0.0] * JOINTS + [0.5])
    return {"low": middle - half, "high": middle + half}


def refit_fast(folder, chunks, bounds, vocab_size, output):
    """FAST's own recipe for a new vocabulary: byte-level BPE over the training chunks' coefficients."""
    from scipy.fft import dct
    from tokenizers import ByteLevelBPETokenizer

    config = json.loads((folder / "processor_config.json").read_text())
    texts = []
    for start, actions in chunks:
        scaled = 2 * (actions - np.append(start[:JOINTS], 0) - bounds["low"]) / (bounds["high"] - bounds["low"]) - 1
        numbers = np.around(dct(scaled, axis=0, norm="ortho") * config["scale"]) - config["min_token"]
        texts.append("".join(map(chr, np.maximum(numbers, 0).astype(int).ravel())))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=vocab_size, show_progress=False)
    tokenizer.save(str(output / "tokenizer.json"))
    (output / "processor_config.json").write_text(json.dumps(config))
    return FastCodec.load(output, **bounds)


def match_fast(folder, chunks, fps, target, measure_index):
    """The widest range, and so the fewest tokens, at which one of FAST's errors is at most `target`."""
    narrow, wide = 2 * target, 100 * target
    for _ in range(9):
        half = (narrow * wide) ** 0.5
        try:
            codec = FastCodec.load(folder, **fast_bounds(half))
            is_fine = measure(codec, chunks, fps, relative=True)[measure_index] <= target
        except InputError:  # A coefficient is past FAST's limit, so the range is too narrow.
            is_fine = True
        narrow, wide = (half, wide) if is_fine else (narrow, half)
    return fast_bounds(narrow)


def compression(training, held_out, fps, fast):
    rows = []
    chunks = cut(held_out, 10)
    moving = [(start, a) for start, a in chunks if np.abs(a - start)[:, :JOINTS].max() > 0.02]
    dense = [(e[i - 1], e[i : i + 10]) for e in training for i in range(1, len(e) - 10, 2)]
    everything = np.concatenate(training + held_out)
    low, high = everything.min(axis=0), everything.max(axis=0)

    def add(tolerance, name, codec, relative=False):
        try:
            ratio, worst, rms = measure(codec, chunks, fps, relative)
        except InputError as error:
            rows.append([str(tolerance), name, codec.vocab_size, None, None, None, str(error).partition(":")[0]])
            return None
        in_motion = measure(codec, moving, fps, relative)[0]
        rows.append([str(tolerance), name, codec.vocab_size, ratio, in_motion, f"{worst:.4f}", f"{rms:.4f}"])
        return rms

    whole = []
    for tolerance in (0.004, 0.01, 0.02):
        codec = fit(training, fps, tolerance)
        ratio, worst, _ = measure(codec, cut(held_out, None), fps)
        whole.append([str(tolerance), ratio, f"{worst:.6f}"])
        rms = add(tolerance, "ActionCodec", codec)
        for name, target, index in [("equal largest", tolerance, 1), ("equal RMS", rms, 2)] if fast else []:
            bounds = match_fast(fast, chunks, fps, target, index)
            add(tolerance, f"FAST, {name}", FastCodec.load(fast, **bounds), relative=True)
            with tempfile.TemporaryDirectory() as folder:
                refitted = refit_fast(fast, dense, bounds, 4096, Path(folder))
                add(tolerance, f"FAST refitted, {name}", refitted, relative=True)
        bins = int(np.ceil((high - low)[:JOINTS].max() / (2 * tolerance))) + 1
        add(tolerance, "Bins", BinCodec(bins, low=low, high=high))
    print(f"{len(held_out)} whole held-out episodes, {sum(map(len, held_out)):,} frames")
    print(table(["Tolerance", "Cells a token", "Largest error"], whole))
    print(f"\n{len(chunks)} chunks of 10 frames, {len(moving)} of them in motion")
    print(table(["Tolerance", "Codec", "Ids", "Cells a token", "In motion", "Largest error", "RMS error"], rows))


def step_time(chunk, setup, rng, cold):
    """Microseconds for a mask and the step after it, along random walks."""
    spent, steps = 0, 0
    while steps < 2000:
        state = chunk.start(setup)
        while not state.complete:
            if cold:
                decoders._shared_mask.cache_clear()
            began = time.perf_counter_ns()
            allowed = state.allowed()
            spent += time.perf_counter_ns() - began
            token = int(allowed.ids[rng.integers(len(allowed))])
            began = time.perf_counter_ns()
            state.advance(token)
            spent += time.perf_counter_ns() - began
            steps += 1
    return spent / steps / 1e3


def masks(training, held_out, fps, fast):
    own = fit(training, fps, 0.01)
    cases = [("ActionCodec", own, own.vocab_size), ("ActionCodec", own, 257_152)]
    cases += [("FAST", FastCodec.load(fast), 257_152)] if fast else []
    horizons, rng, rows = (10, 100, 1000), np.random.default_rng(0), []
    for name, codec, model_ids in cases:
        for cache, tight in [("warm", False), ("warm", True), ("emptied", False)]:
            contenders = {}
            for horizon in horizons:
                chunk = ActionChunk(codec, horizon, fps=fps, dims=JOINTS + 1, start=held_out[0][0], token_offset=0)
                grammar = codec.grammar(horizon, fps=fps, dims=JOINTS + 1)
                setup = Setup((), None, (), grammar.min_tokens + horizon if tight else grammar.max_tokens, model_ids)
                contenders[str(horizon)] = lambda c=chunk, s=setup, cold=cache != "warm": step_time(c, s, rng, cold)
            times = [str(measured) for measured in alternate(contenders, repeats=5).values()]
            rows.append([name, codec.vocab_size, model_ids, cache, "tight" if tight else "ample", *times])
    print(f"Microseconds for a mask and a step, on {hardware()}")
    print(table(["Codec", "Ids", "Model's ids", "Cache", "Budget", *(f"{h} frames" for h in horizons)], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["compression", "masks"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--fast", type=Path)
    arguments = parser.parse_args()
    {"compression": compression, "masks": masks}[arguments.what](*read(arguments.data), arguments.fast)


if __name__ == "__main__":
    main()
