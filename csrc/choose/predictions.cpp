// Each slot is a running mean of distributions, cut to its likeliest tokens.
#include "predictions.h"

#include <algorithm>
#include <cmath>

namespace unspool::choose {
namespace {

constexpr int kRowTokens = 6;
constexpr float kGuessedWeight = 0.5f, kTextWeight = 0.3f;
constexpr float kMostWeight = 32;  // So that a slot goes on following what the model says now.
constexpr float kBackOff = 2;      // The weight at which a context is trusted as much as all shorter ones.

}  // namespace

Predictions::Predictions(size_t bytes)
    : count_(std::max<size_t>(1, bytes / sizeof(Slot))),
      slots_(static_cast<Slot*>(std::calloc(count_, sizeof(Slot))), std::free) {
  if (!slots_) throw std::bad_alloc();
}

std::pair<Predictions::Slot*, uint32_t> Predictions::find(const int* end, int length) const {
  uint64_t hash = length;
  for (const int* token = end - length; token < end; ++token) {
    hash = (hash + static_cast<uint32_t>(*token) + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return {&slots_[static_cast<uint32_t>(hash) % count_], static_cast<uint32_t>(hash >> 32) | 1};
}

void Predictions::learn(const int* end, int longest, const std::vector<Entry>& next, float weight) {
  for (int length = 1; length <= longest; ++length) {
    const auto [slot, tag] = find(end, length);
    if (slot->tag != tag) *slot = {tag, 0, {}};
    slot->weight = std::min(slot->weight + weight, kMostWeight);
    const float share = weight / slot->weight;
    Entry *const first = std::begin(slot->next), *const last = std::end(slot->next);
    for (Entry& known : slot->next) known.value *= 1 - share;
    for (const Entry& entry : next) {
      Entry* place = std::find_if(first, last, [&](Entry known) { return known.column == entry.column; });
      if (place != last) {
        place->value += share * entry.value;
        continue;
      }
      place = std::min_element(first, last, [](Entry a, Entry b) { return a.value < b.value; });
      if (place->value < share * entry.value) *place = {share * entry.value, entry.column};
    }
  }
}

void Predictions::learn_row(const std::vector<int>& context, Row row, bool guessed) {
  std::vector<Entry> best = top(row, kRowTokens);
  if (best.empty() || !std::isfinite(best[0].value)) return;
  const float peak = best[0].value;
  float sum = 0;
  for (Entry& entry : best) sum += entry.value = std::exp(entry.value - peak);
  for (Entry& entry : best) entry.value /= sum;
  const size_t longest = std::min<size_t>(context.size(), guessed ? 2 : kLongestContext);
  learn(context.data() + context.size(), static_cast<int>(longest), best, guessed ? kGuessedWeight : 1);
}

void Predictions::learn_text(const std::vector<int>& tokens) {
  for (size_t at = kLongestContext; at < tokens.size(); ++at) {
    learn(&tokens[at], kLongestContext, {{1, tokens[at]}}, kTextWeight);
  }
}

Predictions::Chances Predictions::predict(const std::vector<int>& context) const {
  Chances chances;
  for (int length = 1; length <= kLongestContext && size_t(length) <= context.size(); ++length) {
    const auto [slot, tag] = find(context.data() + context.size(), length);
    if (slot->tag != tag) continue;
    const float trust = slot->weight / (slot->weight + kBackOff);
    for (auto& [token, chance] : chances) chance *= 1 - trust;
    for (const Entry& known : slot->next) {
      if (known.value > 0) chances[known.column] += trust * known.value;
    }
  }
  return chances;
}

}  // namespace unspool::choose
