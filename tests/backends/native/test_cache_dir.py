"""The prefix cache on disk, against engines that have none."""

import errno
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import save_file

import unspool
from tests.backends.native import checkpoints
from tests.backends.native.checkpoints import random_tensors, random_tokens, write
from tests.backends.native.configs import CONFIGS, FAMILIES, GEMMA3, GRANITE_HYBRID, LLAMA, LONGROPE
from unspool.backends import from_function
from unspool.backends.protocol import Feed
from unspool.engine.disk import cache as disk_cache
from unspool.engine.disk import folder as disk_folder
from unspool.engine.disk.store import StateStore
from unspool.errors import InputError, UnspoolWarning

SETTINGS = {"max_tokens": 6, "ignore_eos": True, "logprobs": 3}
PROMPT = random_tokens(200)
KINDS = pytest.mark.parametrize("config", [LLAMA, GEMMA3, GRANITE_HYBRID], ids=["attention", "window", "hybrid"])


def bits(result):
    return result.tokens, result.logprobs, result.top_logprobs


class Restarts:
    """A tiny model and a folder. Each `run` is a new engine, whose answer is compared with that of one without."""

    def __init__(self, tmp_path, config=LLAMA):
        self.model, self.folder = write(tmp_path / "model", config), tmp_path / "kept"

    def load(self, **settings):
        return unspool.load(self.model, **{"threads": 1, "precision": "exact", "cache_dir": self.folder} | settings)

    def expected(self, prompt=PROMPT, precision="exact", **options):
        with self.load(cache_dir=None, precision=precision) as engine:
            return engine.generate(prompt, **SETTINGS | options)

    def run(self, prompt=PROMPT, options=None, **settings):
        """Return how many tokens came from the disk."""
        with self.load(**settings) as engine:
            result = engine.generate(prompt, **SETTINGS | (options or {}))
        assert bits(result) == bits(self.expected(prompt, settings.get("precision", "exact"), **options or {}))
        return result.stats.cached_tokens

    def files(self):
        return sorted(self.folder.glob("prefixes/*/*"))

    def size(self):
        return sum(file.stat().st_size for file in self.files())


@pytest.fixture
def restarts(tmp_path):
    return Restarts(tmp_path)


@contextmanager
def held(monkeypatch, method):
    """Make a method of the store wait, as on a slow disk."""
    entered, released, original = threading.Event(), threading.Event(), getattr(StateStore, method)

    def waiting(*arguments):
        entered.set()
        released.wait(60)
        return original(*arguments)

    monkeypatch.setattr(StateStore, method, waiting)
    try:
        yield entered
    finally:
        released.set()


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("config", [*FAMILIES.values(), CONFIGS["qwen3_5 no attention"], CONFIGS["qwen2 window"]])
def test_a_restart_computes_only_the_last_token(tmp_path, config, precision):
    restarts = Restarts(tmp_path, config)
    assert [restarts.run(precision=precision) for _ in range(2)] == [0, len(PROMPT) - 1]


@pytest.mark.parametrize("length", [65, 66, 80, 81, 128, 129, 130])
@KINDS
def test_lengths_at_the_edges_of_pages_and_parts(tmp_path, config, length):
    restarts = Restarts(tmp_path, config)
    assert [restarts.run(PROMPT[:length]) for _ in range(2)] == [0, length - 1]


def test_a_prompt_that_parts_from_a_saved_one_gets_their_whole_blocks(restarts):
    restarts.run()
    assert restarts.run(PROMPT[:150] + random_tokens(40, seed=1)) == 128
    assert restarts.run([5, *PROMPT[1:]]) == 0


def test_short_and_long_rotary_angles_do_not_mix(tmp_path):
    restarts = Restarts(tmp_path, LONGROPE | {"original_max_position_embeddings": 150})
    for length in 140, 200, 148, 151, 150, 152, 140:
        restarts.run(PROMPT[:length])
    assert [restarts.run(PROMPT[:length]) for length in (140, 200)] == [139, 199]


@KINDS
def test_a_conversation_writes_only_what_is_new(tmp_path, config):
    restarts, first = Restarts(tmp_path, config), random_tokens(600)
    restarts.run(first)
    before, size = {file: file.stat().st_ino for file in restarts.files()}, restarts.size()
    answer = restarts.expected(first).tokens
    assert restarts.run(first + answer + random_tokens(20, seed=1)) >= len(first) + len(answer) - 1
    assert {file: file.stat().st_ino for file in before} == before
    assert restarts.size() - size < size / 2


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "temperature": 1.0, "seed": 1},
        {"beams": 3},
        {"speculate": 4},
        {"negative_prompt": random_tokens(90, seed=3), "guidance_scale": 2.0},
    ],
    ids=lambda options: next(iter(options)),
)
@KINDS
def test_every_strategy_starts_from_the_disk(tmp_path, config, options):
    restarts = Restarts(tmp_path, config)
    assert [restarts.run(options=options) for _ in range(2)] == [0, len(PROMPT) - 1]


@KINDS
def test_scores_start_from_the_disk(tmp_path, config):
    restarts, scores = Restarts(tmp_path, config), []
    for _ in range(2):
        with restarts.load() as engine:
            scores.append(engine.score(PROMPT, [[1, 2, 3], [4]]))
    assert [each.logprobs for each in scores[0]] == [each.logprobs for each in scores[1]]
    assert scores[1][0].stats.cached_tokens == len(PROMPT) - 1


def test_a_batch_reads_its_common_beginning_once_and_in_slices(restarts, monkeypatch):
    restarts.run()
    reads, original = [], StateStore.read
    monkeypatch.setattr(StateStore, "read", lambda *arguments: reads.append(1) or original(*arguments))
    monkeypatch.setattr(disk_cache, "_BYTES_A_STEP", 1)
    prompts = [[*PROMPT, token] for token in range(6)]
    with restarts.load() as engine:
        results = engine.generate_batch(prompts, **SETTINGS)
        engine.clear_cache()
        assert engine.load_report().used_bytes == 0
    assert len(reads) == 1
    assert list(map(bits, results)) == [bits(restarts.expected(prompt)) for prompt in prompts]


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return changed


DAMAGE = {
    "first byte": lambda data, other: flipped(data, 0),
    "middle": lambda data, other: flipped(data, len(data) // 2),
    "last byte of the data": lambda data, other: flipped(data, -17),
    "digest": lambda data, other: flipped(data, -1),
    "cut": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "longer": lambda data, other: data + b"\0",
    "zeros": lambda data, other: bytes(len(data)),
    "another sound file": lambda data, other: other,
    "gone": None,
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@KINDS
def test_a_damaged_file_is_never_used_and_is_written_anew(tmp_path, config, damage):
    restarts, options = Restarts(tmp_path, config), {"max_tokens": 1}
    with restarts.load() as engine:
        engine.score(PROMPT, [[1]])  # It saves only the prompt, so the next run needs every file.
    files = restarts.files()
    assert len(files) >= 4
    for file in files:
        if DAMAGE[damage] is None:
            file.unlink()
        else:
            others = [other.read_bytes() for other in files if other != file]
            other = min(others, key=lambda data: abs(len(data) - file.stat().st_size))
            file.write_bytes(DAMAGE[damage](file.read_bytes(), other))
        assert restarts.run(options=options) < len(PROMPT) - 1
        assert restarts.run(options=options) == len(PROMPT) - 1


def test_damage_leaves_the_blocks_before_it(restarts):
    restarts.run()
    [third] = [file for file in restarts.files() if file.name.endswith("-0-128")]
    third.write_bytes(b"")
    assert restarts.run() == 128


def test_other_weights_configs_precisions_and_salts_find_nothing(restarts, tmp_path):
    restarts.run()
    assert restarts.run(precision="int8") == 0
    assert [restarts.run(options={"cache_salt": salt}) for salt in "aba"] == [0, 0, len(PROMPT) - 1]
    restarts.model = shutil.copytree(restarts.model, tmp_path / "moved")
    assert restarts.run() == len(PROMPT) - 1
    write(restarts.model, LLAMA | {"rope_theta": 500.0})
    assert restarts.run() == 0
    write(restarts.model, LLAMA, random_tensors(LLAMA, seed=1))
    assert restarts.run() == 0


def test_an_adapter_has_files_of_its_own(restarts, tmp_path):
    adapter, name = tmp_path / "adapter", "base_model.model.model.layers.0.self_attn.q_proj"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["0.self_attn.q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    factor = np.random.RandomState(0).normal(size=(2, 72)).astype(np.float32)
    factors = {f"{name}.lora_A.weight": factor, f"{name}.lora_B.weight": factor.T.copy()}
    save_file(factors, adapter / "adapter_model.safetensors")
    restarts.run()
    results = []
    for _ in range(2):
        with restarts.load(adapter=adapter) as engine:
            results.append(engine.generate(PROMPT, **SETTINGS))
    assert [result.stats.cached_tokens for result in results] == [0, len(PROMPT) - 1]
    assert bits(results[0]) == bits(results[1]) != bits(restarts.expected())


def test_the_least_recently_used_goes_first(restarts):
    first, second, third = (random_tokens(200, seed) for seed in range(3))
    restarts.run(first)
    bound = 3 * restarts.size()
    for prompt in second, first, third:
        restarts.run(prompt, cache_dir_bytes=bound)
        assert restarts.size() <= bound
    assert restarts.run(first) == restarts.run(third) == len(PROMPT) - 1
    assert restarts.run(second) < len(PROMPT) - 1


def test_the_bound_holds_in_one_process_whatever_happens_to_the_ledger(restarts):
    restarts.folder.mkdir(0o700)
    (restarts.folder / "notes.txt").write_text("mine")
    with restarts.load(cache_dir_bytes=400_000) as engine:
        for seed in range(12):
            engine.generate(random_tokens(200, seed), max_tokens=2)
            engine.clear_cache()
            assert 0 < restarts.size() <= 400_000
            if seed % 4 == 3:
                (restarts.folder / "prefixes" / "size").write_bytes(bytes(24))
    assert (restarts.folder / "notes.txt").read_text() == "mine"


def test_a_state_over_the_bound_is_skipped_with_a_warning(restarts):
    with pytest.warns(UnspoolWarning, match="cache_dir_bytes is 1,000"):
        restarts.run(cache_dir_bytes=1000)
    assert restarts.files() == []


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_full_disk_costs_one_warning(restarts, monkeypatch, action):
    def full(name, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action, UnspoolWarning)
        patch.setattr(disk_folder, "_digest", full)  # It is asked for in the middle of a write.
        restarts.run()
    assert sum("No space left" in str(warning.message) for warning in caught) == (action == "always")
    assert not (restarts.folder / "prefixes" / "partial").exists()
    assert [restarts.run(), restarts.run()] == [0, len(PROMPT) - 1]


def test_a_small_disk_keeps_half_its_space_and_the_latest_prompts(restarts, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=800_000 - restarts.size()))
    for seed in range(8):
        restarts.run(random_tokens(200, seed))
        assert restarts.size() <= 450_000
    assert restarts.run(random_tokens(200, 7)) == 199
    assert restarts.run(random_tokens(200, 0)) == 0


def test_a_lowered_bound_holds_though_nothing_new_is_written(restarts):
    for seed in range(4):
        restarts.run(random_tokens(200, seed))
    bound = restarts.size() // 2
    assert restarts.run(random_tokens(200, 3), cache_dir_bytes=bound) == 199
    assert restarts.size() <= bound


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_read_only_folder_still_serves(restarts, monkeypatch):
    restarts.run()
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    with pytest.warns(UnspoolWarning, match="Read-only"):
        assert restarts.run() == len(PROMPT) - 1


def test_a_passing_error_deletes_nothing(restarts, monkeypatch):
    restarts.run()
    files = restarts.files()
    with monkeypatch.context() as patch, pytest.warns(UnspoolWarning, match="Too many open files"):
        patch.setattr(disk_folder, "open", failing(errno.EMFILE), raising=False)
        assert restarts.run() == 0
    assert restarts.files() == files


def test_a_suspended_process_is_waited_for_only_once(restarts, monkeypatch):
    waits = []
    monkeypatch.setattr(disk_folder, "_LOCK_SECONDS", 0.01)
    monkeypatch.setattr(
        disk_folder, "FileLock", lambda path, **how: waits.append(how["timeout"]) or FileLock(path, **how)
    )
    with restarts.load() as engine:
        with FileLock(restarts.folder / "prefixes" / "lock"), pytest.warns(UnspoolWarning, match="lock"):
            for seed in range(3):
                engine.generate(random_tokens(200, seed), max_tokens=2)
            engine.clear_cache()
        assert waits[0] == 0.01 and set(waits[1:]) == {0}
        engine.generate(PROMPT, max_tokens=2)
    assert restarts.run() == len(PROMPT) - 1


def test_clear_cache_holds_up_no_request_while_it_waits_for_the_disk(restarts, monkeypatch):
    with restarts.load() as engine:
        with held(monkeypatch, "write") as entered:
            engine.generate(PROMPT, max_tokens=2)
            assert entered.wait(60)
            clearing = threading.Thread(target=engine.clear_cache)
            clearing.start()
            for _ in range(5):
                engine.generate([1, 2, 3], max_tokens=2)
            assert clearing.is_alive()
        clearing.join()
        assert engine.load_report().used_bytes == 0


@pytest.mark.parametrize("precision", ["exact", "int8"])
@KINDS
def test_files_hold_nothing_of_another_salt(tmp_path, config, precision):
    restarts, contents = Restarts(tmp_path, config), []
    for secret in [1], random_tokens(60, seed=1):
        with restarts.load(precision=precision) as engine:
            engine.generate_batch([secret, secret[::-1]], max_tokens=1, cache_salt="alice")
            engine.clear_cache()
            engine.generate(PROMPT[:66], max_tokens=1, cache_salt="bob", speculate=False)
        contents.append({file: file.read_bytes() for file in restarts.files()})
        shutil.rmtree(restarts.folder)
    assert contents[0] and contents[0] == contents[1]


def test_only_the_owner_can_read_it(restarts):
    (restarts.folder / "prefixes").mkdir(0o755, parents=True)
    restarts.folder.chmod(0o755)
    umask = os.umask(0)
    try:
        restarts.run()
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in restarts.folder.rglob("*")} == {0o700, 0o600}


@pytest.mark.parametrize("inner", ["", "prefixes"])
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_refused(restarts, inner, mode):
    (restarts.folder / inner).mkdir(parents=True)
    (restarts.folder / inner).chmod(mode)
    with pytest.raises(InputError, match="other users can write"):
        restarts.load()


def test_other_refusals(restarts, monkeypatch):
    for path in "", 3, "a\0b", restarts.model / "config.json":
        with pytest.raises(InputError, match="cache_dir"):
            restarts.load(cache_dir=path)
    with pytest.raises(InputError, match="needs a cache_dir"):
        restarts.load(cache_dir=None, cache_dir_bytes=5)
    custom = from_function(lambda tokens: np.zeros(5), 5)
    with pytest.raises(InputError, match=f"the {custom.name} back end cannot save"):
        unspool.load(custom, cache_dir=restarts.folder)
    with restarts.load() as engine, pytest.raises(InputError, match="without cache_dir"):
        engine.wrapped(custom)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(InputError, match="belongs to another user"):
        restarts.load()


def test_clear_cache_keeps_the_files_and_deleting_them_is_safe(restarts):
    with restarts.load() as engine:
        counts = []
        for deletes in False, True, False, False:
            counts.append(engine.generate(PROMPT, **SETTINGS).stats.cached_tokens)
            engine.clear_cache()
            if deletes:
                shutil.rmtree(restarts.folder)
    assert counts == [0, len(PROMPT) - 1, 0, len(PROMPT) - 1]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("unspool-disk")]


def test_a_slow_read_holds_up_no_other_request_and_can_be_cancelled(restarts, monkeypatch):
    restarts.run()
    other = random_tokens(200, seed=1)
    with restarts.load() as engine:
        with held(monkeypatch, "read") as entered:
            stream = engine.stream(PROMPT, **SETTINGS)
            assert entered.wait(60)
            assert bits(engine.generate(other, **SETTINGS)) == bits(restarts.expected(other))
            stream.close()
            engine.clear_cache()
        result = engine.generate(PROMPT, **SETTINGS)
        assert (bits(result), result.stats.cached_tokens) == (bits(restarts.expected()), len(PROMPT) - 1)
        engine.clear_cache()
        assert engine.load_report().used_bytes == 0


@KINDS
def test_slow_writes_stay_within_cache_bytes(tmp_path, monkeypatch, config):
    restarts, prompts = Restarts(tmp_path, config), [random_tokens(200, seed) for seed in range(6)]
    with restarts.load(cache_dir=None) as engine:
        bound = 2 * engine.backend.bytes_needed(210)
        expected = [bits(engine.generate(prompt, **SETTINGS)) for prompt in prompts]
    with restarts.load(cache_bytes=bound) as engine, held(monkeypatch, "write"):
        for prompt, answer in zip(prompts, expected, strict=True):
            assert bits(engine.generate(prompt, **SETTINGS)) == answer
            assert engine.backend.used_bytes() <= bound


def test_the_compiled_code_checks_every_size(restarts):
    backend = checkpoints.load(restarts.model)
    codec, state = backend.state_codec(), backend.open(None)
    backend.forward([Feed(state, PROMPT)])
    size = codec.parts(200)[0].size
    data = np.zeros(size, np.uint8)
    saving, unallocated, restoring = codec.saving(state), codec.restoring(200), codec.restoring(200)
    assert restoring.allocate(2**40) == 0
    for call, *arguments in [
        *((method, length) for method in (codec.parts, codec.restoring) for length in (-1, 701, 2**40)),
        *(
            (method, 0, np.zeros(size + more, np.uint8))
            for method in (saving.save, restoring.restore)
            for more in (-1, 1)
        ),
        *((method, 4, data) for method in (saving.save, restoring.restore)),
        (saving.restore, 0, data),
        (restoring.save, 0, data),
        (unallocated.restore, 0, data),
        (restoring.finish,),
    ]:
        with pytest.raises(InputError):
            call(*arguments)
    for transfer in saving, unallocated, restoring:
        transfer.close()
        assert (transfer.save(0, data), transfer.restore(0, data), transfer.finish()) == (False, False, None)
    backend.close(state)
    assert backend.used_bytes() == 0


def child(restarts, body, cache_dir=True):
    start = f"""
import os, random, signal, sys, time, unspool
model, folder = {str(restarts.model)!r}, {str(restarts.folder) if cache_dir else None!r}
def load(**settings):
    return unspool.load(model, threads=1, precision="exact", **{{"cache_dir": folder}} | settings)
"""
    return subprocess.Popen([sys.executable, "-W", "error", "-c", start + body], stderr=subprocess.PIPE, text=True)


def succeeds(process):
    _, errors = process.communicate(timeout=300)
    assert (process.returncode, errors) == (0, "")


@pytest.mark.slow
def test_a_normal_exit_finishes_the_writes(restarts):
    body = f"""
from unspool.engine.disk.store import StateStore
write = StateStore.write
StateStore.write = lambda *arguments: time.sleep(0.3) or write(*arguments)
engine = load()
engine.generate({PROMPT}, max_tokens=2)
"""
    succeeds(child(restarts, body))
    assert restarts.run() == len(PROMPT) - 1


@pytest.mark.slow
def test_without_cache_dir_none_of_its_code_is_loaded(restarts):
    body = f"""
load().generate({PROMPT}, max_tokens=2, cache_salt="a")
assert not [name for name in sys.modules if "engine.disk" in name or "state_codec" in name]
"""
    succeeds(child(restarts, body, cache_dir=False))


@pytest.mark.slow
@pytest.mark.parametrize("writes", [1, 3, 6])
def test_a_process_that_is_killed_in_the_middle_of_a_write(tmp_path, writes):
    restarts = Restarts(tmp_path, GRANITE_HYBRID)
    body = f"""
from unspool.engine.disk import folder as module
digest, calls = module._digest, []
def dying(name, data):
    calls.append(name)
    if len(calls) == {writes}:
        os.kill(os.getpid(), signal.SIGKILL)
    return digest(name, data)
module._digest = dying
load().generate({PROMPT}, max_tokens=2)
"""
    process = child(restarts, body)
    process.communicate(timeout=300)
    assert process.returncode == -signal.SIGKILL
    assert (restarts.folder / "prefixes" / "partial").exists()
    assert [restarts.run(), restarts.run()] == [0, len(PROMPT) - 1]
    assert not (restarts.folder / "prefixes" / "partial").exists()


@pytest.mark.slow
def test_two_processes_evict_each_others_files(restarts):
    restarts.expected()
    body = f"""
prompts = [random.Random(seed).choices(range(203), k=200) for seed in range(6)]
engine, plain, hits = load(cache_dir_bytes=500_000), load(cache_dir=None), 0
expected = [plain.generate(prompt, **{SETTINGS}).top_logprobs for prompt in prompts]
open(os.path.join(folder, f"ready-{{os.getpid()}}"), "w").close()
while sum(name.startswith("ready") for name in os.listdir(folder)) < 2:
    time.sleep(0.01)
for index in random.choices(range(6), k=60):
    result = engine.generate(prompts[index], **{SETTINGS})
    assert result.top_logprobs == expected[index]
    hits += result.stats.cached_tokens > 0
    engine.clear_cache()
assert hits
"""
    processes = [child(restarts, body) for _ in range(2)]
    for process in processes:
        succeeds(process)
    assert 0 < restarts.size() <= 500_000
