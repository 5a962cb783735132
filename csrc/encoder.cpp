// An encoder's passes.
#include "encoder.h"

#include "pack/panel.h"

namespace unspool {
namespace {

// The kernels need rows that are padded with zeros.
Table carried_copy(Pass& pass, const float* rows, int width) {
  const Table table = pass.carry(width);
  pass.each_row(pass.rows(), [&](int row, int) {
    std::fill(std::copy_n(rows + size_t(row) * width, width, table[row]), table[row + 1], 0.0f);
  });
  return table;
}

}  // namespace

Encoder::Encoder(const Spec& spec, const Weights& weights) : width(spec.count("width", kMostWidth)) {
  for (const Spec& table : spec["tables"].items) {
    tables.push_back(weights.matrix(table["matrix"], table.count("rows", 1 << 24), width));
  }
  for (const Spec& each : spec["projections"].items) {
    const int inputs = each.count("inputs", kMostWidth), outputs = each.count("outputs", kMostWidth);
    Projection projection{inputs, outputs, weights.optional_norm(each.find("norm"), inputs), {}, {}};
    if (const Spec* matrix = each.find("matrix")) projection.matrix = weights.matrix(*matrix, outputs, inputs);
    if (const Spec* activation = each.find("activation")) projection.activation = read_activation(*activation);
    require(projection.matrix || (projection.norm && inputs == outputs), "a projection without a matrix");
    require(!each.find("activation") || !each["activation"].find("limit"), "SwiGLU without a gate");
    projections.push_back(projection);
  }
  Builder builder{weights, 0, width, weights.cache_format(), {}, {}, {}};
  for (const Spec& layer : spec["layers"].items) {
    const Spec& op = layer["op"];
    const bool attends = op["class"].text == "Attention" && !op.flag("window") && !op.find("keys_of");
    require(attends || op["class"].text == "Mlp", "this operation in an encoder");
    builder.cache = {};
    layers.emplace_back(layer, builder);
    page_bytes_ = std::max(page_bytes_, builder.cache.total_bytes());
  }
  require(builder.ropes.size() <= 1, "several rotary embeddings in an encoder");
  if (!builder.ropes.empty()) angle_count = 2 * static_cast<int>(builder.ropes[0].frequencies.size());
}

void Encoder::add_rows(Pass& pass, const Linear& table, const int32_t* ids, int count, float* rows) const {
  const Table scratch = pass.thread_table(width);
  std::vector<int> unpacked(pass.pool.threads(), -1);  // Token types come in long runs.
  pass.each_row(count, [&](int row, int thread) {
    if (unpacked[thread] != ids[row]) unpack_row(table, unpacked[thread] = ids[row], 0, table.columns, scratch[thread]);
    for (int i = 0; i < width; ++i) rows[size_t(row) * width + i] += scratch[thread][i];
  });
  pass.end_layer();
}

void Encoder::project(Pass& pass, const Projection& projection, const float* input, int count, float* output) const {
  pass.runs.clear();
  pass.tokens.assign(count, {});
  pass.begin();
  Table rows = carried_copy(pass, input, projection.inputs);
  const Source source{rows, projection.inputs, projection.norm ? &*projection.norm : nullptr};
  if (projection.matrix) rows = pass.project(source, *projection.matrix);
  pass.each_row(count, [&](int row, int) {
    const int size = projection.outputs;
    if (!projection.matrix) pass.normalise(*projection.norm, rows[row], size, rows[row]);
    if (projection.activation) pass.kernels.activate(*projection.activation, rows[row], nullptr, size);
    std::copy_n(rows[row], size, output + size_t(row) * size);
  });
  pass.end_layer();
}

void Encoder::run(Pass& pass, const EncoderBatch& batch, int first, int end) const {
  pass.runs.clear();
  pass.tokens.clear();
  size_t page_count = 0;
  for (const int length : batch.lengths) {
    const int whole = batch.pages ? batch.whole : length;
    Run& run = pass.runs.emplace_back();
    run.position = batch.start;
    run.row = pass.rows();
    run.count = length;
    run.wanted = batch.only_keys ? 0 : length;
    for (int slot = batch.start; slot < batch.start + length; ++slot)
      pass.tokens.push_back({0, slot, whole, {}, nullptr, nullptr});
    page_count += count_of(whole, kPage);
  }
  pass.begin();
  uint8_t* memory = batch.pages ? batch.pages : pass.carry_bytes(page_count * page_bytes_);
  std::vector<uint8_t*> pages(page_count);
  for (size_t page = 0; page < page_count; ++page) pages[page] = memory + page * page_bytes_;
  page_count = 0;
  for (Run& run : pass.runs) {
    run.own_pages = &pages[page_count];
    page_count += count_of(run.count, kPage);
  }

  pass.residual = carried_copy(pass, batch.rows, width);
  if (angle_count) pass.angles.push_back(carried_copy(pass, batch.angles, angle_count));
  pass.last_writer = batch.only_keys;
  for (int index = first; index < end; ++index) {
    layers[index].run(pass, pass.residual, pass.residual);
    pass.end_layer();
  }
  if (batch.only_keys) return;
  pass.each_row(pass.rows(),
                [&](int row, int) { std::copy_n(pass.residual[row], width, batch.rows + size_t(row) * width); });
}

}  // namespace unspool
