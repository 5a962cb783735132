"""Start-up time and peak memory of the short script that a user would write."""

import subprocess
import sys
import time

from benchmarks.peers.worker import Worker

PROMPT = "Once upon a time, in a small town by the sea, there lived a"

_SCRIPTS = {
    "unspool": """
import unspool
engine = unspool.load(path, precision=precision if precision.islower() else None, threads=threads)
for chunk in engine.stream(prompt, max_tokens=count, ignore_eos=True, speculate=False):
    print(len(chunk.tokens), flush=True)
""",
    "llama-cpp-python": """
import llama_cpp
llama = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
for _ in zip(range(count), llama.generate(llama.tokenize(prompt.encode()), temp=0)):
    print(1, flush=True)
""",
}

# On Linux, ru_maxrss starts from the parent's size, so it is only the fallback (macOS, where it is in bytes).
_PRINT_PEAK = """
try:
    print(next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM")))
except FileNotFoundError:
    import resource
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def run_fresh(worker: Worker, new_tokens: int) -> tuple[float, int]:
    """Return the seconds from launch to the first token, and the peak resident bytes (with mapped files)."""
    values = (str(worker.path), worker.precision, worker.threads, PROMPT, new_tokens)
    script = f"path, precision, threads, prompt, count = {values!r}{_SCRIPTS[worker.runner.package]}{_PRINT_PEAK}"
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        lines = [process.stdout.readline()]
        first_token = time.perf_counter() - start
        lines += process.stdout.readlines()
    if process.returncode or sum(map(int, lines[:-1])) != new_tokens:
        raise RuntimeError(f"{worker.runner.package} did not give {new_tokens} tokens in a fresh process")
    return first_token, int(lines[-1])
