// The module unspool._native. Everything that comes from Python is checked here.
#include "bindings.h"

#include "cache/transfer.h"
#include "kernels/dispatch.h"
#include "network.h"

namespace unspool {
namespace {

// A prediction head's description, data and tensors.
using PackedHead = std::optional<std::tuple<nb::object, ByteArray, TensorTable>>;

// The items of a collection, in a tuple, because converting one may run code that changes a list. None has no items.
nb::tuple items_of(nb::handle collection, const char* refusal) {
  if (collection.is_none()) return nb::tuple();
  PyObject* items = PySequence_Tuple(collection.ptr());
  if (!items) PyErr_Clear();
  check(items != nullptr, refusal);
  return nb::steal<nb::tuple>(items);
}

// An integer of Python's or NumPy's, from `least` to `most`.
int read_integer(nb::handle source, int least, int most, const std::string& refusal) {
  const Py_ssize_t value = PyNumber_AsSsize_t(source.ptr(), nullptr);
  const bool failed = PyErr_Occurred();
  PyErr_Clear();
  check(!failed && value >= least && value <= most, refusal.c_str());
  return static_cast<int>(value);
}

// A copy of one vector of `width`, or of up to `most` that follow each other.
std::vector<float> read_vectors(nb::object source, size_t width, size_t most, const std::string& refusal) {
  nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu> vector;
  check(nb::try_cast(source, vector), refusal.c_str());
  check(vector.size() % width == 0 && vector.size() >= width && vector.size() <= most * width, refusal.c_str());
  std::vector<float> copy(vector.size());
  std::memcpy(copy.data(), static_cast<const void*>(vector.data()), copy.size() * sizeof(float));
  return copy;
}

// A network with its cache. The cache's mutex guards the rest too. Its holder never waits for the GIL, so it may be
// taken with or without.
class Model {
 public:
  Model(nb::handle spec, ByteArray data, const TensorTable& table, const std::string& family, const PoolHandle& pool,
        const PackedHead& head)
      : data_(data),
        head_data_(head ? std::get<1>(*head) : ByteArray()),
        network_(build(spec, data, table, head)),
        kernels_(kernels_named(family)),
        cache_(std::make_shared<Cache>(network_.cache_layout())),
        pool_(pool.pool) {}

  size_t used_bytes() const { return cache_->used_bytes(); }
  size_t bytes_needed(size_t length, size_t shared) const { return cache_->bytes_needed(length, shared); }
  size_t draft_bytes() const { return cache_->draft_bytes(); }
  std::unique_ptr<Sequence> open() const { return std::make_unique<Sequence>(cache_); }

  size_t growth(const Sequence& sequence, int count, int tentative) const {
    check(count <= kMostPositions - sequence.length() && tentative >= 0 && tentative <= count, "not a feed's sizes");
    std::lock_guard lock(cache_->mutex());
    check_usable(sequence);
    return sequence.growth(count, count - tentative);
  }

  std::unique_ptr<Sequence> fork(const Sequence& parent, int64_t length) const {
    check(length >= 0, "cannot fork at a negative length");
    auto child = open();
    std::lock_guard lock(cache_->mutex());
    check_usable(parent);
    child->inherit(parent, static_cast<int>(std::min<int64_t>(length, parent.length())));
    return child;
  }

  void close(Sequence& sequence) const {
    check(sequence.cache() == cache_.get(), "the state belongs to another model");
    std::lock_guard lock(cache_->mutex());
    sequence.close();
  }

  std::vector<std::tuple<int, int, int, size_t>> parts(int64_t length) const {
    std::vector<std::tuple<int, int, int, size_t>> listed;
    for (const StatePart& part : parts_of(cache_->layout(), checked_length(length))) {
      listed.emplace_back(part.group, part.start, part.end, part.bytes);
    }
    return listed;
  }

  std::unique_ptr<Transfer> saving(const Sequence& sequence) const {
    const auto whole = fork(sequence, sequence.length());  // No other thread can feed this one.
    return std::make_unique<Transfer>(fork(*whole, whole->unlogged_length()));
  }

  std::unique_ptr<Transfer> restoring(int64_t length) const {
    return std::make_unique<Transfer>(cache_, checked_length(length));
  }

  void shutdown() {
    {
      std::lock_guard lock(cache_->mutex());
      pool_.reset();
      workspace_ = {};
      cache_->wind_down();
    }
    data_ = {};
    head_data_ = {};
  }

  // Returns each feed's logits, and fills its `hidden_states`. If `drafts`, the prediction head takes the feeds.
  nb::list forward(nb::iterable given, bool drafts) {
    check(!drafts || network_.prediction_head(), "the model has no prediction head");
    const Head& head = drafts ? network_.prediction_head()->head() : network_.head;
    std::vector<nb::object> states;  // Kept alive, whatever other threads do to the feeds.
    std::vector<Feed> feeds;
    std::vector<std::optional<std::vector<int>>> vocabs;
    std::vector<HiddenStates> hidden_states;
    for (nb::handle source : given) {
      states.push_back(source.attr("state"));
      Feed& feed = feeds.emplace_back(read_feed(states.back(), source));
      vocabs.push_back(read_vocab(source.attr("vocab")));
      const auto field = [&](const char* name) { return nb::getattr(source, name, nb::none()); };
      read_embeddings(field("embeddings"), feed);
      read_positions(field("positions"), feed);
      read_spans(field("spans"), feed);
      read_steering(field("steer"), field("steered"), feed);
      for (nb::handle layer : items_of(field("layers"), "a feed's layers must be a list")) {
        const Results rows(feed.tokens.size() * network_.width);
        feed.outputs.push_back({read_layer(layer), rows.data()});
        hidden_states.push_back({source.attr("hidden_states"), nb::borrow(layer),
                                 rows.view(rows.data(), feed.tokens.size(), network_.width)});
      }
    }
    // Whole rows come first, among the hidden states and among the logits.
    size_t rows = 0;
    for (size_t i = 0; i < feeds.size(); ++i) {
      if (!vocabs[i]) feeds[i].first_row = rows, rows += feeds[i].rows;
    }
    const size_t full_rows = rows, columns = network_.vocab;
    size_t floats = full_rows * columns;
    for (size_t i = 0; i < feeds.size(); ++i) {
      if (vocabs[i]) feeds[i].first_row = rows, rows += feeds[i].rows, floats += feeds[i].rows * vocabs[i]->size();
    }
    check(rows <= kMostRows, "too many rows in one call");
    const Results results(floats);
    std::vector<Subset> subsets;
    nb::list arrays;
    float* next = results.data() + full_rows * columns;
    for (size_t i = 0; i < feeds.size(); ++i) {
      if (!vocabs[i]) {
        arrays.append(results.view(results.data() + feeds[i].first_row * columns, feeds[i].rows, columns));
        continue;
      }
      const size_t ids = vocabs[i]->size();
      arrays.append(results.view(next, feeds[i].rows, ids));
      if (feeds[i].rows) subsets.push_back({feeds[i].first_row, feeds[i].rows, std::move(*vocabs[i]), next});
      next += feeds[i].rows * ids;
    }
    with_pass([&](Pass& pass) {
      check_feeds(feeds, drafts);
      const std::unique_ptr<float[]> hidden(new float[rows * head.width()]);
      drafts ? network_.draft(pass, feeds, hidden.get()) : network_.forward(pass, feeds, hidden.get());
      head.run(pass, hidden.get(), full_rows, results.data(), subsets);
    });
    for (HiddenStates& each : hidden_states) each.target[each.layer] = each.rows;
    return arrays;
  }

  // Runs whole sequences, and adds the inputs of every matrix to the observations.
  void observe(const std::vector<std::vector<int>>& sequences, Observer& observer) {
    std::vector<std::unique_ptr<Sequence>> states;
    std::vector<Feed> feeds;
    size_t rows = 0;
    for (const std::vector<int>& tokens : sequences) {
      for (int id : tokens) {
        if (id < 0 || id >= network_.vocab) refuse_id(std::to_string(id));
      }
      feeds.push_back({states.emplace_back(open()).get(), tokens, 0, static_cast<int>(tokens.size()), rows});
      rows += tokens.size();
    }
    check(rows <= kMostRows, "too many tokens");
    const auto work = [&](Pass& pass) {
      check_feeds(feeds, false);
      std::vector<float> hidden(rows * network_.width);
      network_.forward(pass, feeds, hidden.data());
      network_.head.prepare(pass, hidden.data(), rows);
      pass.end_layer();
    };
    with_pass(work, &observer.observations);
  }

  nb::object head(FloatRows hidden, nb::handle vocab) {
    const size_t rows = hidden.shape(0);
    if (hidden.shape(1) != size_t(network_.width) || rows > kMostRows) {
      throw std::invalid_argument("hidden states must be [rows, " + std::to_string(network_.width) + "]");
    }
    auto ids = read_vocab(vocab);
    const size_t columns = ids ? ids->size() : network_.vocab;
    const Results results(rows * columns);
    std::vector<Subset> subsets;
    if (ids) subsets.push_back({0, static_cast<int>(rows), std::move(*ids), results.data()});
    with_pass([&](Pass& pass) {
      network_.head.run(pass, hidden.data(), subsets.empty() ? rows : 0, results.data(), subsets);
    });
    return results.view(results.data(), rows, columns);
  }

  nb::object head_weights() {
    const Results results(size_t(network_.vocab) * network_.width);
    with_pass([&](Pass&) { network_.head.unpack(results.data()); });
    return results.view(results.data(), network_.vocab, network_.width);
  }

 private:
  // An entry for a feed's `hidden_states`, which it gets once the step has succeeded.
  struct HiddenStates {
    nb::object target, layer, rows;
  };

  static Network build(nb::handle spec, const ByteArray& data, const TensorTable& table, const PackedHead& head) {
    const auto tensors = read_tensors(table);
    const Weights weights(data.data(), data.size(), tensors);
    if (!head) return Network(read_spec(spec), weights);
    const auto& [head_description, head_data, head_table] = *head;
    const Spec head_spec = read_spec(head_description);
    const auto head_tensors = read_tensors(head_table);
    const Weights head_weights(head_data.data(), head_data.size(), head_tensors);
    return Network(read_spec(spec), weights, &head_spec, &head_weights);
  }

  template <class Work>
  void with_pass(const Work& work, Observations* observations = nullptr) {
    released([&] {
      std::lock_guard lock(cache_->mutex());
      check(pool_ != nullptr, "the model has been shut down");
      pool_->use([&](Pool& pool) {
        Pass pass(kernels_, pool, workspace_, observations);
        work(pass);
      });
    });
  }

  [[noreturn]] void refuse_id(const std::string& id) const {
    throw std::invalid_argument("token id " + id + " is not an integer from 0 to " +
                                std::to_string(network_.vocab - 1));
  }

  Feed read_feed(nb::handle state, nb::handle source) const {
    Feed feed{};
    check(nb::try_cast(state, feed.sequence, false) && feed.sequence, "a feed's state must come from open or fork");
    // A tuple, because converting an item may run code that changes a list.
    const nb::object tokens = source.attr("tokens");
    for (nb::handle token : nb::tuple(nb::handle(tokens))) {
      const Py_ssize_t id = PyNumber_AsSsize_t(token.ptr(), nullptr);
      if (id < 0 || id >= network_.vocab) PyErr_Clear(), refuse_id(nb::repr(token).c_str());
      feed.tokens.push_back(static_cast<int>(id));
    }
    check(feed.tokens.size() <= kMostRows, "too many tokens in one feed");
    const int size = static_cast<int>(feed.tokens.size());
    check(nb::try_cast(source.attr("rows"), feed.rows) && feed.rows >= 0 && feed.rows <= size,
          "a feed's rows must be from 0 to its count of tokens");
    check(nb::try_cast(source.attr("tentative"), feed.tentative) && feed.tentative >= 0 && feed.tentative <= size,
          "a feed's tentative must be from 0 to its count of tokens");
    return feed;
  }

  void read_embeddings(nb::handle source, Feed& feed) const {
    if (source.is_none()) return;
    const int size = static_cast<int>(feed.tokens.size());
    const std::string refusal =
        "a feed's embeddings must map indices of its tokens to vectors of " + std::to_string(network_.width);
    check(nb::hasattr(source, "keys"), refusal.c_str());
    for (nb::handle index : items_of(source, refusal.c_str())) {
      feed.embeddings.resize(size);
      feed.embeddings[read_integer(index, 0, size - 1, refusal)] =
          read_vectors(source[index], network_.width, 1 + network_.last_layer(), refusal);
    }
  }

  void read_steering(nb::handle source, nb::handle steered, Feed& feed) const {
    if (source.is_none()) return;
    const int last = network_.last_layer() - 1;
    const std::string refusal = "a feed's steer must map layers from 0 to " + std::to_string(last) + " to vectors of " +
                                std::to_string(network_.width);
    check(nb::hasattr(source, "keys"), refusal.c_str());
    for (nb::handle block : items_of(source, refusal.c_str())) {
      feed.steering[read_integer(block, 0, last, refusal)] = read_vectors(source[block], network_.width, 1, refusal);
    }
    feed.steered = read_integer(steered, 0, static_cast<int>(feed.tokens.size()),
                                "a feed's steered must be from 0 to its count of tokens");
  }

  void read_positions(nb::handle source, Feed& feed) const {
    if (source.is_none()) return;
    const size_t size = feed.tokens.size();
    const std::string refusal = std::string("a feed's positions must be [tokens]") +
                                (network_.has_mrope() ? " or [3, tokens]" : " in a model without M-RoPE") +
                                ", and integers from 0 to " + std::to_string(network_.context - 1);
    const nb::tuple items = items_of(source, refusal.c_str());
    const bool three_rows = network_.has_mrope() && items.size() == 3 && PySequence_Check(nb::object(items[0]).ptr());
    feed.coordinates.resize(size);
    for (size_t axis = 0; axis < 3; ++axis) {
      const nb::tuple row = three_rows ? items_of(items[axis], refusal.c_str()) : items;
      check(row.size() == size, refusal.c_str());
      for (size_t i = 0; i < size; ++i)
        feed.coordinates[i][axis] = read_integer(row[i], 0, network_.context - 1, refusal);
    }
  }

  void read_spans(nb::handle source, Feed& feed) const {
    const char* refusal = "a feed's spans must be pairs (start, end), in order and apart, before its tentative tokens";
    const int size = static_cast<int>(feed.tokens.size()), sure = size - feed.tentative;
    int end = 0;
    for (nb::handle span : items_of(source, refusal)) {
      check(network_.cache_layout().state_floats == 0, "a model with recurrent layers cannot take a feed's spans");
      const nb::tuple ends = items_of(span, refusal);
      check(ends.size() == 2, refusal);
      const int start = read_integer(ends[0], end, sure - 1, refusal);
      end = read_integer(ends[1], start + 1, sure, refusal);
      for (int i = static_cast<int>(feed.visible_ends.size()); i < size; ++i) feed.visible_ends.push_back(i + 1);
      std::fill(feed.visible_ends.begin() + start, feed.visible_ends.begin() + end, end);
    }
  }

  int read_layer(nb::handle source) const {
    const int last = network_.last_layer();
    if (nb::isinstance<nb::str>(source) && source.equal(nb::str("head"))) return last;
    const std::string refusal =
        "a feed's layers must be from " + std::to_string(-last - 1) + " to " + std::to_string(last);
    const int layer = read_integer(source, -last - 1, last, refusal);
    return layer < 0 ? layer + last + 1 : layer;
  }

  // No conversion, which would wrap large ids around.
  template <class Integer>
  std::optional<std::vector<int>> read_ids(nb::handle source) const {
    nb::ndarray<const Integer, nb::ndim<1>, nb::device::cpu> array;
    if (!nb::try_cast(source, array, false)) return std::nullopt;
    std::vector<int> ids(array.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      Integer id;
      std::memcpy(&id, static_cast<const void*>(array.data() + int64_t(i) * array.stride(0)), sizeof id);
      if (id < 0 || id >= network_.vocab) refuse_id(std::to_string(id));
      ids[i] = static_cast<int>(id);
    }
    check(std::is_sorted(ids.begin(), ids.end()), "vocab must be in ascending order");
    return ids;
  }

  std::optional<std::vector<int>> read_vocab(nb::handle source) const {
    if (source.is_none()) return std::nullopt;
    auto ids = read_ids<int32_t>(source);
    if (!ids) ids = read_ids<int64_t>(source);
    check(ids.has_value(), "vocab must be a one-dimensional array of int32 or int64 ids");
    return ids;
  }

  int checked_length(int64_t length) const {
    check(length >= 0 && length <= network_.context, "a state's length must be within the model's context");
    return static_cast<int>(length);
  }

  void check_usable(const Sequence& sequence) const {
    check(sequence.cache() == cache_.get(), "the state belongs to another model");
    check(!sequence.closed(), "the state is closed");
  }

  void check_feeds(const std::vector<Feed>& feeds, bool drafts) const {
    std::vector<const Sequence*> seen;
    for (const Feed& feed : feeds) {
      check_usable(*feed.sequence);
      check(drafts || !feed.sequence->guessed, "the model cannot go on from a state that its prediction head has fed");
      check(!drafts || feed.sequence->length() > 0, "a prediction head needs a state that the model has fed");
      check(!drafts || feed.plain(), "a prediction head takes only tokens");
      const size_t length = feed.sequence->length() + feed.tokens.size();
      if (length > size_t(network_.context)) {
        throw std::invalid_argument(std::to_string(length) + " tokens do not fit the model's context of " +
                                    std::to_string(network_.context));
      }
      seen.push_back(feed.sequence);
    }
    std::sort(seen.begin(), seen.end());
    check(std::adjacent_find(seen.begin(), seen.end()) == seen.end(), "a state appears twice in one call");
  }

  ByteArray data_, head_data_;
  const Network network_;
  const Kernels& kernels_;
  const std::shared_ptr<Cache> cache_;
  std::shared_ptr<SharedPool> pool_;
  Workspace workspace_;
};

bool save_part(Transfer& transfer, size_t part, ByteBuffer data) {
  bool is_open;
  released([&] { is_open = transfer.save(part, data.data(), data.size()); });
  return is_open;
}

bool restore_part(Transfer& transfer, size_t part, ByteArray data) {
  bool is_open;
  released([&] { is_open = transfer.restore(part, data.data(), data.size()); });
  return is_open;
}

// Gives the bytes that fill(packed) writes.
template <class Fill>
nb::object packed_array(Format format, size_t rows, size_t columns, const Fill& fill) {
  check(rows <= kMostRows && columns >= 1 && columns <= kMostRows, "cannot pack this shape");
  const size_t floats = packed_bytes(format, static_cast<int>(rows), static_cast<int>(columns)) / sizeof(float);
  const Results results(floats);
  released([&] { fill(reinterpret_cast<uint8_t*>(results.data())); });
  return results.view(results.data(), 1, floats).attr("view")("uint8")[nb::int_(0)];
}

nb::object pack_rows(const std::string& name, FloatRows rows, const Feedback* feedback) {
  const Format format = format_named(name);
  check(format < Format::kQ4_0, "only a file's own blocks can be packed in its format");
  check(!feedback || size_t(feedback->columns) == padded(rows.shape(1), kGroup), "feedback for another matrix");
  return packed_array(format, rows.shape(0), rows.shape(1), [&](uint8_t* packed) {
    pack(format, rows.data(), static_cast<int>(rows.shape(0)), static_cast<int>(rows.shape(1)), feedback, packed);
  });
}

nb::object pack_blocks(const std::string& name, ByteRows rows) {
  const Format format = format_named(name);
  check(rows.shape(1) <= kMostRows, "cannot pack this shape");
  return packed_array(format, rows.shape(0), gguf_columns(format, rows.shape(1)), [&](uint8_t* packed) {
    pack_gguf(format, rows.data(), static_cast<int>(rows.shape(0)), rows.shape(1), packed);
  });
}

}  // namespace
}  // namespace unspool

NB_MODULE(_native, module) {
  using namespace unspool;
  nb::set_leak_warnings(false);  // A model may well be open when the interpreter exits.
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const std::invalid_argument& refusal) {
      PyErr_SetString(nb::module_::import_("unspool.errors").attr("InputError").ptr(), refusal.what());
    }
  });

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Family& family : usable_families()) names.push_back(family.name);
    return names;
  });
  module.def("pack", &pack_rows, "format"_a, "rows"_a, "feedback"_a.none() = nb::none());
  module.def("pack_blocks", &pack_blocks, "format"_a, "rows"_a);
  module.def("checksum", [](ByteArray data) {
    uint64_t sum;
    released([&] { sum = checksum(data.data(), data.size()); });
    return sum;
  });

  nb::class_<Sequence>(module, "State").def_prop_ro("length", &Sequence::length);
  module.attr("PART_POSITIONS") = kPartPositions;
  nb::class_<Transfer>(module, "Transfer")
      .def_ro("length", &Transfer::length)
      .def("allocate", &Transfer::allocate, "size"_a)
      .def("save", &save_part, "part"_a, "data"_a.noconvert())
      .def("restore", &restore_part, "part"_a, "data"_a)
      .def("finish", &Transfer::finish)
      .def("close", &Transfer::close);
  nb::class_<Feedback>(module, "Feedback");
  nb::class_<Observer>(module, "Observer")
      .def(nb::init<const std::map<std::string, int>&>(), "blocks"_a)
      .def("moments", &Observer::moments, "name"_a, "index"_a)
      .def("take_feedback", &Observer::take_feedback, "name"_a, "scale"_a);
  nb::class_<PoolHandle>(module, "Pool").def(nb::init<int>(), "threads"_a);
  nb::class_<Model>(module, "Model")
      .def(nb::init<nb::handle, ByteArray, const TensorTable&, const std::string&, const PoolHandle&,
                    const PackedHead&>(),
           "spec"_a, "data"_a, "tensors"_a, "instruction_set"_a, "pool"_a, "prediction_head"_a.none() = nb::none())
      .def("bytes_needed", &Model::bytes_needed, "length"_a, "shared"_a)
      .def_prop_ro("draft_bytes", &Model::draft_bytes)
      .def("growth", &Model::growth, "state"_a, "count"_a, "tentative"_a)
      .def("used_bytes", &Model::used_bytes)
      .def("open", &Model::open)
      .def("fork", &Model::fork, "state"_a, "length"_a)
      .def("close", &Model::close, "state"_a)
      .def("parts", &Model::parts, "length"_a)
      .def("saving", &Model::saving, "state"_a)
      .def("restoring", &Model::restoring, "length"_a)
      .def("forward", &Model::forward, "feeds"_a, "drafts"_a = false)
      .def("head", &Model::head, "hidden"_a, "vocab"_a.none())
      .def("observe", &Model::observe, "sequences"_a, "observer"_a)
      .def("head_weights", &Model::head_weights)
      .def("shutdown", &Model::shutdown);
  bind_encoder(module);
}
