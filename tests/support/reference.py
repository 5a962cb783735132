"""A cache-free decoder, written from docs/api.md with sorts and whole rows, to compare the engine with."""

import hashlib
from array import array
from collections import Counter

import numpy as np

F = np.float32


def log_softmax(row):
    return row - F(np.logaddexp.reduce(row.astype(np.float64)))


def truncated(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The exact distribution that sampling draws from."""
    order = np.argsort(-row, kind="stable")[: top_k or None]
    weights = np.exp((row[order].astype(np.float64) - row.max()) / temperature)
    kept = (np.cumsum(weights) - weights < top_p * weights.sum()) | (top_p == 1)
    kept[0] = True
    probabilities = np.zeros(len(row))
    probabilities[order] = weights * (kept & (weights >= min_p))
    return probabilities / probabilities.sum()


def noise(seed, prompt, candidate, position, size):
    randomness = hashlib.blake2b(f"{seed}:".encode() + array("q", prompt).tobytes()).digest()[:32]
    key = hashlib.blake2b(randomness + f"{candidate}:{position}".encode(), digest_size=8).digest()
    low, high = np.frombuffer(key, dtype="<u4")

    def mix(bits):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        return bits ^ (bits >> 16)

    return -np.log(-np.log1p(-(mix(mix(np.arange(size, dtype=np.uint32) + low) ^ high) + 0.5) / 2**32))


class Reference:
    """`model` maps tokens to a row of logits. `language` lists the legal outputs, as tuples of ids.

    `ban`, `heal` and a prompt or prefix of text need the `tokenizer`, with its `pieces`.
    """

    def __init__(self, model, prompt, options, *, eos, decode, language=None, tokenizer=None):
        self.model, self.prompt, self.get, self.eos, self.decode = model, prompt, options.get, eos, decode
        self.tokenizer, self.prefix, self.lead = tokenizer, options.get("prefix", []), ""
        self.heals = isinstance(self.prefix, str)
        if self.heals:
            self.prefix = tokenizer.encode(self.prefix)
        if isinstance(prompt, str):
            self.prompt = tokens = tokenizer.encode(prompt)
            ends = range(max(1, len(tokens) - options["max_tokens"]), len(tokens))
            if options.get("heal") and not language and (cuts := [at for at in ends if self.spanning(tokens[at:])]):
                self.prompt, self.prefix, self.heals = tokens[: cuts[0]], tokens[cuts[0] :], True
                self.lead = decode(self.prefix)
        self.options, self.limit, self.language = options, options["max_tokens"], language
        self.ends = {*self.get("stop_tokens", ()), *(() if self.get("ignore_eos") else eos)}

    def logits(self, prompt, output):
        return self.model((prompt + output)[-self.get("window", 10**9) :])

    def following(self, output):
        """What the constraint allows next, among outputs that fit the limit."""
        fitting = [word for word in self.language if len(word) <= self.limit]
        return {word[len(output)] for word in fitting if word[: len(output)] == tuple(output) != word}

    def spanning(self, rest):
        return {t for t, piece in enumerate(self.tokenizer.pieces) if piece.startswith(self.decode(rest))} - {rest[0]}

    def text(self, output):
        return self.decode(output)[len(self.lead) :]

    def is_clean(self, output):
        return not any(string in self.text(output) for string in self.get("ban", ()))

    def in_prefix(self, output):
        return len(output) < len(self.prefix) and output == self.prefix[: len(output)]

    def prefix_choices(self, output):
        rest, has_room = self.prefix[len(output) :], self.lead or len(self.prefix) < self.limit
        others = self.spanning(rest) - self.ends if self.heals and has_room else ()
        return {rest[0], *(token for token in others if self.is_clean([*output, token]))}

    def forced(self, output):
        if self.in_prefix(output):
            return self.prefix[len(output)] if len(self.prefix_choices(output)) == 1 else None
        if self.language and tuple(output) not in self.language and len(self.following(output)) == 1:
            return self.following(output).pop()
        return None

    def scores(self, output):
        get, history = self.get, self.prompt + output
        row, penalty, guided = self.logits(self.prompt, output), F(get("repetition_penalty", 1)), get("guidance_scale")
        normalise = log_softmax if get("beams", 1) > 1 or (guided and penalty != 1) else np.copy
        row = normalise(row)
        if guided:
            negative = normalise(self.logits(get("negative_prompt"), output))
            row = negative + F(guided) * (row - negative)
        for token in set(history):
            row[token] = row[token] * penalty if row[token] < 0 else row[token] / penalty
        for token, count in Counter(output).items():
            row[token] -= F(count * get("frequency_penalty", 0) + get("presence_penalty", 0))
        for token, amount in get("logit_bias", {}).items():
            row[token] += F(amount)
        size, may_end = get("no_repeat_ngram", 0), len(output) + 1 >= get("min_tokens", 0)
        grams = [history[at : at + size] for at in range(len(history) - size + 1) if size]
        bans = {gram[-1] for gram in grams if gram[:-1] == history[len(history) - size + 1 :]}
        bans |= {history[-1]} if get("no_repeat_token") else set()
        if get("skip_best_first") and all(self.forced(output[:at]) is not None for at in range(len(output))):
            bans.add(int(row.argmax()))
        legal = set(range(len(row))) - (set() if may_end else self.ends)
        legal = {token for token in legal if token in self.ends or self.is_clean([*output, token])}
        if self.in_prefix(output):
            legal = self.prefix_choices(output)
            bans |= set() if may_end else self.ends
        elif self.language:
            legal = self.following(output) | (self.ends if may_end and tuple(output) in self.language else set())
        return np.where([token in (legal - bans or legal) for token in range(len(row))], row, -np.inf).astype(F)

    def ending(self, output):
        """The text of an output that is over, else None."""
        text, free = self.text(output), output != self.prefix[: len(output)]
        if self.language:
            if output and output[-1] in self.ends and tuple(output[:-1]) in self.language:
                return self.decode(output[:-1])
            goes_on = any(word[: len(output)] == tuple(output) != word for word in self.language)
            may_end = self.ends and self.get("min_tokens", 0) <= len(output) + 1 <= self.limit
            has_choice = self.following(output) or (goes_on and may_end)
            return text if tuple(output) in self.language and not has_choice else None
        if free and output[-1] in self.ends:
            return self.text(output[:-1])
        before, given = len(self.text(output[:-1])), len(self.text(self.prefix))
        cuts = [text.find(stop, max(given, before - len(stop) + 1)) for stop in self.get("stop", ())]
        if free and len(output) >= self.get("min_tokens", 0) and max(cuts, default=-1) >= 0:
            return text[: min(cut for cut in cuts if cut >= 0)]
        return text if len(output) >= self.limit else None

    def logprobs(self, output):
        return [float(log_softmax(self.logits(self.prompt, output[:at]))[token]) for at, token in enumerate(output)]

    def sample(self, candidate):
        output = []
        while self.ending(output) is None:
            if (token := self.forced(output)) is None:
                row = self.scores(output)
                if self.get("temperature"):
                    settings = {key: self.get(key) for key in ("top_k", "top_p", "min_p") if key in self.options}
                    with np.errstate(divide="ignore"):
                        row = np.log(truncated(row, self.get("temperature"), **settings))
                    row += noise(self.get("seed"), self.prompt, candidate, len(output), len(row))
                token = int(row.argmax())
            output.append(token)
        return output

    def search(self):
        width, power = self.get("beams"), self.get("length_penalty", 1)
        live, finished = [(0.0, [])], []
        while live:
            children = []
            for total, output in live:
                if (token := self.forced(output)) is None:
                    offers = enumerate(self.scores(output).tolist())
                else:
                    offers = [(token, self.logprobs([*output, token])[-1])]
                children += [(total + score, [*output, token]) for token, score in offers if score > -np.inf]
            children.sort(key=lambda child: -child[0])
            over = [child for child in children[:width] if self.ending(child[1]) is not None]
            finished += [(total / len(output) ** power, output) for total, output in over]
            finished = sorted(finished, key=lambda entry: -entry[0])[:width]
            live = [child for child in children[: 8 * width] if self.ending(child[1]) is None][:width]
            hopeless = live and finished and live[0][0] / len(live[0][1]) ** power <= finished[-1][0]
            if len(finished) == width and (self.get("early_stopping") or hopeless):
                break
        return [output for _, output in finished]

    def candidates(self):
        count = self.get("n", 1)
        return self.search()[:count] if self.get("beams", 1) > 1 else [self.sample(index) for index in range(count)]
