"""OpenVINO GenAI, on the model that it builds from llama.cpp's file."""

import functools
import shutil
import sys

import numpy as np

from benchmarks.peers.llama_cpp_runner import LlamaCpp
from benchmarks.peers.runner import Runner, UnsupportedError, cached


def _libraries():
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing.
    import openvino
    import openvino_genai

    return openvino, openvino_genai


class OpenVino(Runner):
    package = "openvino-genai"
    settings = ("paged attention", "stateful")

    @classmethod
    def convert(cls, checkpoint, precision):
        if checkpoint.config.get("model_type") != "llama":
            raise UnsupportedError("it reads only Llama among these GGUF files")

        def build(folder):
            folder.mkdir()
            source = shutil.copy(LlamaCpp.convert(checkpoint, precision), folder)  # It saves beside its input.
            _libraries()[1].LLMPipeline(source, "CPU", enable_save_ov_model=True)
            (folder / f"{precision}.gguf").unlink()

        return cached(checkpoint, f"openvino-{precision}", build)

    def __init__(self, path, precision, threads, setting):
        self.openvino, self.genai = _libraries()
        self.path, self.setting, self.properties = path, setting, {"INFERENCE_NUM_THREADS": threads}

    @functools.cached_property
    def pipeline(self):
        if self.setting == "stateful":
            return self.genai.LLMPipeline(self.path, "CPU", ATTENTION_BACKEND="SDPA", **self.properties)
        scheduler = self.genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = 2048
        return self.genai.LLMPipeline(self.path, "CPU", scheduler_config=scheduler, **self.properties)

    def generate(self, job):
        prompts = np.array(job.prompts, np.int64)
        inputs = self.genai.TokenizedInputs(self.openvino.Tensor(prompts), self.openvino.Tensor(np.ones_like(prompts)))
        config = self.genai.GenerationConfig(max_new_tokens=job.new_tokens, ignore_eos=True, num_beams=job.beams)
        config.min_new_tokens, config.num_return_sequences = job.new_tokens, 1
        # Its beam search ends at the end token whatever ignore_eos says, so name a reserved one that never comes.
        config.eos_token_id, config.stop_token_ids = 16, {16}
        return self.pipeline.generate(inputs, config).tokens

    @functools.cached_property
    def request(self):
        model = self.openvino.Core().compile_model(self.path / "openvino_model.xml", "CPU", self.properties)
        return model.create_infer_request()

    def logits(self, tokens, rows):
        ids = np.array([tokens], np.int64)
        self.request.reset_state()
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(tokens))[None]}
        return self.request.infer({**inputs, "beam_idx": np.zeros(1, np.int32)})["logits"][0, -rows:]
