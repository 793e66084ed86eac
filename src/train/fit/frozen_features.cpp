// The features are found in the ONNX graph, and computed in batches that follow from the data
// alone, so that a resumed run gets the same bits.
#include "train/fit/frozen_features.hpp"

#include "core/checksum.hpp"
#include "core/interrupt.hpp"
#include "core/paging.hpp"
#include "data/arrays/arrays.hpp"
#include "train/fit/epoch_metrics.hpp"
#include "train/inference.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kMostFeatureBytes = size_t{1} << 30;

/// Whether a node may give other results from one step to the next, whatever its inputs.
bool changes_by_itself(const onnx::NodeProto& node, const onnx::Weights& weights) {
  const auto is_parameter = [&](const std::string& name) {
    return weights.find(name) != nullptr && weights.find(name)->kind == onnx::Weight::Parameter;
  };
  if (node.is("BatchNormalization")) return std::ranges::none_of(node.inputs, is_parameter);
  return node.op_type.starts_with("Random") || node.op_type.find("Dropout") != std::string::npos ||
         node.is("Bernoulli") || node.is("Multinomial") ||
         std::ranges::any_of(node.attributes,
                             [](const auto& each) { return each.graph != nullptr; });
}

/// The tensors through which the elements of the inputs reach all that changes in training. It is
/// empty if that, or the loss, needs the inputs themselves.
std::vector<std::string> find_features(const Trainer::State& state) {
  enum Source : uint8_t { Constant, Input, Layer, Changing };
  const onnx::GraphProto& graph = state.model.proto.graph;
  std::unordered_map<std::string_view, Source> sources;
  for (const ValueInfo& input : state.inputs.declared) sources[input.name] = Input;
  for (const onnx::Weight& weight : state.model.weights.all()) {
    if (contains(state.trained, weight.leader != nullptr ? weight.leader : &weight))
      sources[weight.name] = Changing;
  }
  std::vector<std::string> features;
  bool reads_inputs =
      state.inputs.may_shift_labels() ||
      std::ranges::any_of(state.objective.keys(), [&](auto& key) { return sources.contains(key); });
  const auto take = [&](std::string_view name) {
    reads_inputs = reads_inputs || sources[name] == Input;
    if (sources[name] == Layer && !contains(features, name)) features.emplace_back(name);
  };
  const std::vector<std::string> reads = state.objective.reads();
  onnx::Names wanted(reads.begin(), reads.end());
  const std::vector<const onnx::NodeProto*> needed = onnx::nodes_needed(graph, wanted);
  for (const onnx::NodeProto* node : std::set(needed.begin(), needed.end())) {
    if (node->is("Shape") || node->is("Size")) continue;
    const std::vector<std::string_view> names = onnx::names_read(*node);
    Source own = changes_by_itself(*node, state.model.weights) ? Changing : Constant;
    for (const std::string_view name : names) own = std::max(own, sources[name]);
    for (const onnx::Attribute& attribute : node->attributes) {
      if (attribute.trained) own = Changing;
    }
    const auto is_a = [&](const char* word) {
      return node->op_type.find(word) != std::string::npos;
    };
    if (own == Input && (is_a("Conv") || is_a("MatMul") || is_a("Gemm"))) own = Layer;
    if (own == Changing) std::ranges::for_each(names, take);
    for (const std::string& name : node->outputs) {
      if (!name.empty()) sources[name] = std::max(sources[name], own);
    }
  }
  std::ranges::for_each(reads, take);
  return reads_inputs ? std::vector<std::string>() : features;
}

bool is_augmented(const data::Loader& loader) {
  const auto checksum = [rows = loader.some(32).rows(), &loader](std::optional<uint64_t> key) {
    uint32_t crc = 0;
    for (const auto& [name, array] : loader.samples().gather(rows, key))
      crc = array.defined() ? crc_of(array, crc) : crc;
    return crc;
  };
  return loader.samples().kind == data::Samples::OfImages &&
         (checksum(1) != checksum(std::nullopt) || checksum(2) != checksum(3));
}

Shape with_rows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

}  // namespace

const data::Loader& FrozenFeatures::of(const data::Loader& loader, bool is_for_training,
                                       const std::function<void()>& between_steps) {
  state_.model.use([&] {
    const std::tuple version{state_.model.revision(), state_.model.sets, state_.trained};
    if (std::exchange(version_, version) == version) return;
    kept_.clear();
    state_.inputs.features = find_features(state_);
  });
  if (!kept_.contains(&loader)) kept_[&loader] = computed(loader, is_for_training, between_steps);
  const std::optional<data::Loader>& kept = kept_.at(&loader);
  return kept ? *kept : loader;
}

std::optional<data::Loader> FrozenFeatures::computed(
    const data::Loader& loader, bool is_for_training,
    const std::function<void()>& between_steps) const {
  const std::vector<std::string>& names = state_.inputs.features;
  const data::Samples& samples = loader.samples();
  const Task* task = task_named(samples.task);
  if (names.empty() || !loader.batch_count() || state_.strategy->size() > 1 ||
      (task != nullptr &&
       (!task->has_head || task->open_images != nullptr || task->name == kEmbedding.name)) ||
      (is_for_training && is_augmented(loader)))
    return std::nullopt;
  const auto compute = [&](const Tensors& batch) {
    const std::vector<Tensor> results = infer_all(state_.model, fmt::format("features {}", names),
                                                  batch, names, [&](onnx::Lowering& lowering) {
                                                    ir::Values values;
                                                    for (const std::string& name : names)
                                                      values.push_back(lowering.value(name));
                                                    return values;
                                                  });
    Tensors arrays;
    for (size_t i = 0; i < names.size(); ++i) arrays[names[i]] = results[i];
    for (const std::string& key : state_.objective.keys())
      arrays[key] = batch.contains(key) ? batch.at(key) : Tensor();
    return arrays;
  };
  try {
    // An axis of time may happen to be as long as a batch.
    for (const auto& [name, array] : compute(loader.sample(1))) {
      if (array.rank() == 0 || array.shape()[0] != 1) return std::nullopt;
    }
  } catch (const Error&) {
    return std::nullopt;  // The model takes only its own batch size.
  }
  Tensors kept, first_batch;
  std::vector<int64_t> places(samples.count);
  int64_t done = 0;
  const NextBatch next = loader.start({});
  for (const std::vector<int64_t>& rows : loader.rows_of_batches()) {
    poll_interrupt();
    if (between_steps) between_steps();
    const Tensors batch = next().value_or(Tensors());
    if (done == 0) first_batch = batch;
    size_t bytes = 0;
    for (const auto& [name, array] : compute(batch)) {
      // Each sample must have a row of one shape, which a text's tokens do not.
      if (array.rank() == 0 || array.shape()[0] != std::ssize(rows) ||
          (samples.bucket_of && array.rank() > 2) ||
          (bytes += array.bytes() / rows.size() * loader.size()) > kMostFeatureBytes)
        return std::nullopt;
      const Shape shape = with_rows(array.shape(), loader.size());
      if (done == 0) {
        kept[name] = Pageable::zeros(array.dtype(), shape, row_major(shape));
        make_room_for({kept[name]}, state_.options.max_memory);
      }
      const Tensor& all = kept.at(name);
      if (all.shape() != shape) return std::nullopt;
      all.view(array.shape(), all.strides(), done * all.strides()[0]).copy_from(array);
    }
    for (const int64_t row : rows) places[row] = done++;
  }
  // The inputs only give their shapes. Their zeros are shared, and their pages never touched.
  Tensors zeros;
  for (const ValueInfo& input : state_.inputs.declared) {
    if (!first_batch.contains(input.name)) continue;
    const Tensor& own = first_batch.at(input.name);
    if (own.rank() == 0 || own.shape()[0] != std::min(loader.size(), loader.batch_size()))
      return std::nullopt;
    zeros[input.name] =
        Tensor::zeros(input.dtype != DType::Undefined ? input.dtype : own.dtype(), own.shape());
  }
  return loader.gathering_by(
      [kept, zeros, places](std::span<const int64_t> rows, std::optional<uint64_t> /*key*/) {
        std::vector<int64_t> own;
        for (const int64_t row : rows) own.push_back(places[row]);
        Tensors batch;
        for (const auto& [name, array] : kept) batch[name] = data::picked_rows(array, own);
        Pin::release_recent();
        for (const auto& [name, array] : zeros)
          batch[name] = array.view(with_rows(array.shape(), std::ssize(rows)), array.strides());
        return batch;
      });
}

}  // namespace onnxgrad
