"""Train a small robot policy on action tokens, then decode with and without `ActionChunk`.

    python examples/robot_policy.py lila_franka.npz --folder policy

The data is LILA's Franka demonstrations (Karamcheti et al., github.com/siddk/lila), as an .npz with `q`,
`gripper_open`, `episode_offsets` and `fps`. A policy that is already in the folder is not trained again.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import unspool
from unspool.actions import ActionChunk, ActionCodec, BinCodec

HORIZON = 10
HISTORY = 3
STATE_BINS = 32
JOINTS = 7
# The model's vocabulary: three markers, a range of bins for each axis of the state, then the codec's ids.
PAD, OPEN, END, FIRST_STATE_ID = 0, 1, 2, 3
FIRST_ACTION_ID = FIRST_STATE_ID + (JOINTS + 1) * STATE_BINS


class Task:
    """From where the arm is and how it has just moved, to its next second of motion."""

    def __init__(self, codec, fps):
        self.codec, self.fps = codec, fps
        self.state_bins = BinCodec(STATE_BINS, low=[-4] * JOINTS + [0], high=[4] * JOINTS + [1])

    def prompt(self, episode, now):
        state = np.array(self.state_bins.encode(episode[now : now + 1])) + STATE_BINS * np.arange(JOINTS + 1)
        past = self.codec.encode(episode[now - HISTORY + 1 : now + 1], fps=self.fps, start=episode[now - HISTORY])
        return [*(FIRST_STATE_ID + state).tolist(), *(FIRST_ACTION_ID + token for token in past), OPEN]

    def chunk(self, start):
        return ActionChunk(self.codec, HORIZON, fps=self.fps, start=start, token_offset=FIRST_ACTION_ID, closing=[END])


def moments(episodes, stride):
    return [(episode, now) for episode in episodes for now in range(HISTORY, len(episode) - HORIZON, stride)]


def future(episode, now):
    return episode[now + 1 : now + 1 + HORIZON]


def train(task, episodes, steps, folder, batch_size=32):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=FIRST_ACTION_ID + task.codec.vocab_size,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        pad_token_id=PAD,
        bos_token_id=None,
        eos_token_id=END,
    )
    model = LlamaForCausalLM(config)
    samples = [(task.prompt(e, now), task.chunk(e[now]).encode(future(e, now))) for e, now in moments(episodes, 1)]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    rng = np.random.default_rng(0)
    batches, losses = [], []
    for step in range(steps):
        if not batches:
            # Samples of about one length share a batch, so that little time goes to padding.
            lengths = [len(prompt) + len(answer) + 6 * rng.random() for prompt, answer in samples]
            batches = np.array_split(np.argsort(lengths), max(1, len(samples) // batch_size))
        batch = [samples[index] for index in batches.pop(rng.integers(len(batches)))]
        tokens = torch.full((len(batch), max(len(prompt) + len(answer) for prompt, answer in batch)), PAD)
        is_answer = torch.zeros_like(tokens, dtype=torch.bool)
        for row, (prompt, answer) in enumerate(batch):
            tokens[row, : len(prompt) + len(answer)] = torch.tensor(prompt + answer)
            is_answer[row, len(prompt) : len(prompt) + len(answer)] = True
        hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state[is_answer[:, 1:]]
        # Summed, or the tokens of short answers would weigh more than those of long ones.
        loss = torch.nn.functional.cross_entropy(model.lm_head(hidden), tokens[is_answer], reduction="sum") / len(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 20.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if (step + 1) % 250 == 0:
            print(f"step {step + 1}: {np.mean(losses[-250:]):.1f} nats a chunk", flush=True)
    model.save_pretrained(folder)


def joint_error(chunks, cases):
    """The mean absolute error in radians, where a missing chunk leaves the arm where it is."""
    guesses = [e[now] if chunk is None else chunk for chunk, (e, now) in zip(chunks, cases, strict=True)]
    return np.mean([np.abs(guess - future(*case))[:, :JOINTS] for guess, case in zip(guesses, cases, strict=True)])


def parse_or_none(chunk, tokens):
    try:
        return chunk.parse(tokens)
    except unspool.InputError:
        return None


def compare(engine, task, cases):
    prompts = [task.prompt(*case) for case in cases]
    chunks = [task.chunk(episode[now]) for episode, now in cases]
    limit = task.codec.max_tokens_for_horizon(HORIZON, fps=task.fps) + 1
    print(f"\n{len(cases)} held-out chunks    undecodable   joint error (rad)")
    for name, options in [("greedy", {}), ("sampled", {"temperature": 1.0, "seed": 0}), ("4 beams", {"beams": 4})]:
        for constrained in (False, True):
            pairs = zip(prompts, chunks, strict=True)
            requests = [unspool.Request(prompt, constraint=chunk if constrained else None) for prompt, chunk in pairs]
            results = engine.generate_batch(requests, max_tokens=limit, **options)
            values = [parse_or_none(chunk, result.tokens) for chunk, result in zip(chunks, results, strict=True)]
            failed = np.mean([value is None for value in values])
            label = f"{name}, {'constrained' if constrained else 'free'}"
            print(f"{label:<24} {failed:>10.1%}   {joint_error(values, cases):.4f}")
    ahead = np.arange(1, HORIZON + 1)[:, None]
    coasting = [episode[now] + ahead * (episode[now] - episode[now - 1]) for episode, now in cases]
    print(f"{'no policy: stand still':<24} {'':>10}   {joint_error([None] * len(cases), cases):.4f}")
    print(f"{'no policy: keep speed':<24} {'':>10}   {joint_error(coasting, cases):.4f}")


def time_streams(engine, task, cases):
    first, whole = [], []
    for episode, now in cases:
        engine.clear_cache()
        began = time.perf_counter()
        stream = engine.stream(task.prompt(episode, now), constraint=task.chunk(episode[now]))
        arrivals = [time.perf_counter() - began for piece in stream if piece.value is not None and len(piece.value)]
        first.append(arrivals[0])
        whole.append(arrivals[-1])
    print(f"\nfirst frame after {1e3 * np.mean(first):.2f} ms, last after {1e3 * np.mean(whole):.2f} ms (means)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("policy"), help="where the codec and the policy are kept")
    parser.add_argument("--steps", type=int, default=3000, help="training steps")
    parser.add_argument("--stride", type=int, default=20, help="frames between the held-out chunks")
    arguments = parser.parse_args()

    with np.load(arguments.data) as data:
        frames = np.column_stack([data["q"], data["gripper_open"]])
        episodes, fps = np.split(frames, data["episode_offsets"][1:-1]), float(data["fps"])
    held_out = episodes[4::5]
    training = [episode for index, episode in enumerate(episodes) if index % 5 != 4]

    if not (arguments.folder / "model.safetensors").exists():
        began = time.process_time()
        tolerance = [0.01] * JOINTS + [0.5]
        codec = ActionCodec.fit(training, fps=fps, tolerance=tolerance, absolute=[JOINTS], vocab_size=1024)
        codec.save(arguments.folder / "action_codec.json")
        train(Task(codec, fps), training, arguments.steps, arguments.folder)
        print(f"trained in {time.process_time() - began:.0f} CPU seconds")

    task = Task(ActionCodec.load(arguments.folder), fps)
    cases = moments(held_out, arguments.stride)
    with unspool.load(arguments.folder) as engine:
        print(f"back end: {engine.info.backend}, {engine.info.precision}")
        compare(engine, task, cases)
        time_streams(engine, task, cases)


if __name__ == "__main__":
    main()
