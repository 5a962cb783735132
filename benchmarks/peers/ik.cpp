// Fills in ik_llama.cpp's large parameter structs, whose layout changes too often to spell out for ctypes.
#include <llama.h>

#include <cstring>

static ggml_type cache_type(const char* name) {
  if (!std::strcmp(name, "Q8_KV")) return GGML_TYPE_Q8_KV;
  return std::strcmp(name, "Q8_0") ? GGML_TYPE_F16 : GGML_TYPE_Q8_0;
}

extern "C" llama_model* open_model(const char* path, bool repack) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  llama_model_params params = llama_model_default_params();
  params.repack_tensors = repack;
  params.use_mmap = !repack;
  return llama_model_load_from_file(path, params);
}

extern "C" llama_context* open_context(llama_model* model, int streams, int length, int batch, int piece, int threads,
                                       const char* keys, const char* values) {
  llama_context_params params = llama_context_default_params();
  params.n_ctx = streams * length;
  params.n_seq_max = streams;
  params.n_batch = batch;
  params.n_ubatch = piece;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn = true;
  params.type_k = cache_type(keys);
  params.type_v = cache_type(values);
  return llama_init_from_model(model, params);
}
