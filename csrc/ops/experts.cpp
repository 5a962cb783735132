// A mixture of experts. Tokens are grouped by expert, so that each expert's weights are read once in a pass. A token's
// experts are added in the order of their numbers, so that its sum does not depend on the other tokens.
#include <cmath>
#include <numeric>

#include "ops/mlp.h"
#include "ops/router.h"
#include "pack/panel.h"

namespace unspool {
namespace {

// One expert with the tokens that go to it.
struct Batch {
  const Mlp* mlp;
  int count;
  const int* rows;
  const float* weights;
  Inputs inputs, inner;
};

class Experts : public Op {
 public:
  Experts(const Spec& spec, Builder& builder)
      : router_(spec["router"], builder.weights, builder.width),
        width_(spec.find("latent") ? spec["latent"].count("width", kMostWidth) : builder.width),
        experts_(Mlp::read(spec["experts"], builder.weights, width_, router_.experts)) {
    if (const Spec* shared = spec.find("shared")) shared_ = Mlp::read(*shared, builder.weights, width_, 1)[0];
    if (const Spec* latent = spec.find("latent")) {
      into_latent_ = builder.weights.matrix((*latent)["into"], width_, builder.width);
      out_of_latent_ = builder.weights.matrix((*latent)["out_of"], builder.width, width_);
    }
  }

  void run(Pass& pass, const Source& source, const Target& target) const override {
    const int rows = pass.rows();
    const Inputs router_inputs = pass.inputs(router_.matrix, rows), inputs = pass.inputs(experts_[0].up, rows);
    const Inputs shared_inputs = shared_ ? pass.inputs(shared_->up, rows) : Inputs{};
    const Inputs* const shared = shared_ ? &shared_inputs : nullptr;
    if (router_.norm || into_latent_) {
      pass.fill({source.rows, source.width, router_.norm ? &*router_.norm : source.norm}, {&router_inputs});
      pass.fill(into_latent_ ? Source{pass.project(source, *into_latent_), width_, nullptr} : source,
                {&inputs, shared});
    } else {
      pass.fill(source, {&router_inputs, &inputs, shared});
    }
    const Table logits = pass.token_table(router_.matrix.rows);
    pass.multiply(router_inputs, {logits, false, router_.logit_scale});

    std::vector<Batch> batches = route(pass, logits, inputs);
    if (shared_) batches.push_back(shared_batch(pass, logits, shared_inputs));
    gate_and_up(pass, batches);
    if (!out_of_latent_) return down(pass, batches, target);
    const Table sum = pass.token_table(width_);
    const Inputs sum_inputs = pass.inputs(*out_of_latent_, rows);
    down(pass, batches, {sum});
    pass.fill({sum, width_, nullptr}, {&sum_inputs});
    pass.multiply(sum_inputs, target);
  }

 private:
  // Gives each expert that is chosen its tokens' inputs, side by side.
  std::vector<Batch> route(Pass& pass, const Table& logits, const Inputs& inputs) const {
    const int chosen = router_.chosen, slots = pass.rows() * chosen;
    Choice* choices = pass.scratch().array<Choice>(slots);
    const Table ranks = pass.thread_table(router_.experts + router_.groups);
    pass.each_row(pass.rows(),
                  [&](int row, int thread) { router_.choose(logits[row], ranks[thread], choices + row * chosen); });

    // A counting sort, after which each of `places` is where that expert's tokens end.
    std::vector<int> places(router_.experts + 1);
    for (int slot = 0; slot < slots; ++slot) ++places[choices[slot].expert + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    int* rows = pass.scratch().array<int>(slots);
    float* weights = pass.scratch().array<float>(slots);
    for (int slot = 0; slot < slots; ++slot) {
      const int place = places[choices[slot].expert]++;
      rows[place] = slot / chosen;
      weights[place] = choices[slot].weight;
    }

    std::vector<Batch> batches;
    for (int expert = 0, first = 0; expert < router_.experts; first = places[expert++]) {
      const int count = places[expert] - first;
      if (count == 0) continue;
      const Mlp& mlp = experts_[expert];
      const Inputs own = count == pass.rows() ? inputs : pass.inputs_like(inputs, count);
      batches.push_back({&mlp, count, rows + first, weights + first, own, pass.inputs(mlp.down, count)});
    }
    pass.each_row(pass.rows() > 1 ? static_cast<int>(batches.size()) : 0, [&](int index, int) {
      const Batch& batch = batches[index];
      for (int i = 0; batch.count < pass.rows() && i < batch.count; ++i)
        pass.copy_row(inputs, batch.rows[i], batch.inputs, i);
    });
    return batches;
  }

  Batch shared_batch(Pass& pass, const Table& logits, const Inputs& inputs) const {
    int* rows = pass.scratch().array<int>(pass.rows());
    float* weights = pass.scratch().array<float>(pass.rows());
    for (int row = 0; row < pass.rows(); ++row) {
      const double gate = router_.gates_shared ? logits[row][padded(router_.experts, kPanel)] : INFINITY;
      rows[row] = row;
      weights[row] = static_cast<float>(1 / (1 + std::exp(-gate)));
    }
    return {&*shared_, pass.rows(), rows, weights, inputs, pass.inputs(shared_->down, pass.rows())};
  }

  void gate_and_up(Pass& pass, const std::vector<Batch>& batches) const {
    struct Task {
      const Batch* batch;
      Sweep sweep;
      int number;
    };
    std::vector<Task> tasks;
    for (const Batch& batch : batches) {
      const Sweep sweep =
          pass.sweep(batch.mlp->up, batch.mlp->group_rows(), batch.count, static_cast<int>(batches.size()));
      for (int number = 0; number < sweep.tasks(); ++number) tasks.push_back({&batch, sweep, number});
    }
    const Table values = pass.thread_table(Mlp::kTaskFloats);
    pass.pool.run(static_cast<int>(tasks.size()), [&](int index, int thread) {
      const auto& [batch, sweep, number] = tasks[index];
      const int size = Pass::block_size(batch->count);
      for (int first = 0; first < batch->count; first += size) {
        const int count = std::min(size, batch->count - first);
        batch->mlp->gate_and_up(pass, batch->inputs, first, count, sweep, number, values[thread], batch->inner);
      }
    });
  }

  // A task makes some columns of the result from every expert in turn, so that no expert's whole output is stored.
  void down(Pass& pass, const std::vector<Batch>& batches, const Target& target) const {
    const int panels = count_of(width_, kPanel);
    const int task_panels = std::clamp(panels / (4 * pass.pool.threads()) / 4 * 4, 4, 16);
    const size_t stride = task_panels * kPanel;
    const Table all_products = pass.thread_table(kBlockTokens * stride),
                all_sums = pass.thread_table(pass.rows() * stride);
    pass.pool.run(count_of(panels, task_panels), [&](int task, int thread) {
      const int panel = task * task_panels, own_panels = std::min(task_panels, panels - panel),
                size = own_panels * kPanel;
      const Table products{all_products[thread], stride}, sums{all_sums[thread], stride};
      std::fill(sums[0], sums[pass.rows()], 0.0f);
      for (const Batch& batch : batches) {
        const Linear& matrix = batch.mlp->down;
        const bool halves = pass.kernels.two_streams && quantised(matrix.format) && batch.count <= kFewTokens;
        const int pair_offset = halves && own_panels % 2 == 0 ? own_panels / 2 : 0;
        for (int first = 0, block = Pass::block_size(batch.count); first < batch.count; first += block) {
          const int count = std::min(block, batch.count - first);
          pass.kernels.multiply({&matrix, panel, own_panels - pair_offset, batch.inner.from(first), count,
                                 products.data, stride, false, 1, pair_offset, size_t(pair_offset) * kPanel});
          for (int i = 0; i < count; ++i) {
            float* sum = sums[batch.rows[first + i]];
            pass.kernels.scale_add(products[i], batch.weights[first + i], sum, size, sum);
          }
        }
      }
      for (int row = 0; row < pass.rows(); ++row) {
        float* output = target.rows[row] + panel * kPanel;
        pass.kernels.scale_add(sums[row], target.scale, target.accumulate ? output : nullptr, size, output);
      }
    });
  }

  const Router router_;
  const int width_;  // Of the experts' inputs and outputs.
  const std::vector<Mlp> experts_;
  std::optional<Mlp> shared_;
  std::optional<Linear> into_latent_, out_of_latent_;
};

}  // namespace

std::unique_ptr<Op> make_experts(const Spec& spec, Builder& builder) {
  return std::make_unique<Experts>(spec, builder);
}

}  // namespace unspool
