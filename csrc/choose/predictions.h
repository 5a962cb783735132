// What the model has predicted after each run of one to three tokens, in a table of fixed size.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>

#include "choose.h"

namespace unspool::choose {

class Predictions {
 public:
  static constexpr int kLongestContext = 3;
  using Chances = std::map<int, float>;

  explicit Predictions(size_t bytes);

  // Notes the best tokens of a row of logits. Where the context's last token was only a wrong guess, it counts less.
  void learn_row(const std::vector<int>& context, Row row, bool guessed);
  // Notes what follows what in some text.
  void learn_text(const std::vector<int>& tokens);
  // The chances of the next token. They add up to less than 1, the more so the less has been seen.
  Chances predict(const std::vector<int>& context) const;

 private:
  // One line of the CPU's cache. A context that hashes to a slot in use takes it over.
  struct Slot {
    uint32_t tag;
    float weight;
    Entry next[7];
  };

  // The slot for the `length` tokens before `end`, and their tag.
  std::pair<Slot*, uint32_t> find(const int* end, int length) const;
  void learn(const int* end, int longest, const std::vector<Entry>& next, float weight);

  size_t count_;
  std::unique_ptr<Slot[], void (*)(void*)> slots_;  // From calloc, so that only the pages in use take memory.
};

}  // namespace unspool::choose
