// The names of inputs and outputs are those of optimum and onnxruntime-genai.
#include "tasks/text/decoding.hpp"

#include "core/shape.hpp"
#include "graph/builders.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/edit/encoder_decoder.hpp"
#include "train/folder/twins.hpp"
#include "train/inference.hpp"
#include "train/text_inputs.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kCacheStep = 64, kUncachedStep = 16;

Tensor row_of(const std::vector<int64_t>& values) {
  return Tensor::from({1, std::ssize(values)}, values);
}

}  // namespace

Decoding::Decoding(const TextModel& model) : model_(model), cached_graph_(&model.model) {
  Model::State& state = model.model;

  for (const std::filesystem::path& file : state.folder->twins) {
    if (has_cache(state) || file.filename() != "decoder_with_past_model.onnx") continue;
    twin_ = state.use([&] {
      return with_trained_weights(state, file,
                                  onnx::merge_adapters(state.proto, state.weights, state.adapters,
                                                       evaluator_on(state.device.host())));
    });
    cached_graph_ = &twin_->state();
  }
  for (const ValueInfo& input : cached_graph_->inputs) {
    const std::optional<int> axis = cache_axis(input);
    if (!axis) continue;
    const size_t prefix = input.name.starts_with("past_key_values") ? 15 : 4;
    caches_.push_back({input.name, "present" + input.name.substr(prefix), *axis});
  }
  if (!std::ranges::all_of(caches_, [&](const Cache& cache) {
        return declares(state.proto.graph.outputs, cache.output);
      }))
    caches_.clear();
  if (model.kind != TextModel::Decoder || !declares(cached_graph_->inputs, "attention_mask"))
    return;
  // GroupQueryAttention counts the mask's ones, and writes the new position after that many.
  const std::vector<onnx::NodeProto>& nodes = cached_graph_->proto.graph.nodes;
  if (std::ranges::count(nodes, "GroupQueryAttention", &onnx::NodeProto::op_type) != 0) {
    // A cache that evicts old positions has a length of its own.
    const auto evicts = [](const onnx::NodeProto& node) {
      return onnx::integer_of(node, "sliding_window_cache") != 0;
    };
    if (std::ranges::none_of(nodes, evicts)) padded_ = Padded::Right;
  } else if (declares(cached_graph_->inputs, "position_ids")) {
    padded_ = Padded::Left;
  }
}

void Decoding::start(std::vector<int64_t> source) {
  source_ = std::move(source);
  kept_.clear();
  cached_length_ = 0;
}

Tensors Decoding::inputs_for(const Model::State& graph, const std::vector<int64_t>& tokens,
                             const std::vector<int64_t>& mask) const {
  const std::string prefix = declares(graph.inputs, "decoder_input_ids") ? "decoder_" : "";
  const Tensor source_mask = row_of(std::vector<int64_t>(source_.size(), 1));
  Tensors inputs{{"input_ids", row_of(source_)},
                 {"attention_mask", source_mask},
                 {"encoder_attention_mask", source_mask}};
  inputs[prefix + "input_ids"] = row_of(tokens);
  inputs[prefix + "attention_mask"] = row_of(mask);
  return inputs;
}

std::vector<float> Decoding::run(Model::State& graph, const Tensors& inputs, int64_t position) {
  const std::string& logits = &graph == &model_.model ? model_.output : "logits";
  std::vector<std::string> outputs{logits}, keys;
  for (const Cache& cache : caches_) {
    if (cached_length_ > 0 && is_cross_attention_cache(cache.input)) continue;
    outputs.push_back(cache.output);
    keys.push_back(cache.input);
  }
  if (cached_length_ == 0 && twin_ && declares(cached_graph_->inputs, onnx::kEncoderOutput))
    outputs.push_back(keys.emplace_back(onnx::kEncoderOutput));
  // With a cache, the logits [1, positions, vocabulary] are needed only at the last position.
  const bool picks_last_position = !caches_.empty();
  const std::vector<Tensor> results =
      infer_all(graph, fmt::format("decode {}", outputs.size()), inputs, outputs,
                [&](onnx::Lowering& lowering) {
                  ir::Values values;
                  for (const std::string& name : outputs) values.push_back(lowering.value(name));
                  if (picks_last_position)
                    values[0] = ir::pick(values[0], 1, values[0].size(1) - 1);
                  return values;
                });
  for (size_t i = 0; i < keys.size(); ++i) kept_[keys[i]] = results[i + 1];
  const Tensor& all = results[0];
  return all
      .view({all.shape().back()}, {all.strides().back()},
            picks_last_position ? 0 : position * all.strides()[1])
      .to_vector<float>();
}

Tensor Decoding::padded_cache(const Cache& cache, int64_t capacity) const {
  const Tensor& present = kept_.at(cache.input);
  if (padded_ == Padded::Nowhere) return present;
  Shape shape = present.shape();
  const auto used_part = [&](const Tensor& whole) {
    Shape part = whole.shape();
    const int64_t unused = std::exchange(part[cache.axis], cached_length_) - cached_length_;
    return whole.view(part, whole.strides(),
                      padded_ == Padded::Left ? unused * whole.strides()[cache.axis] : 0);
  };
  // GroupQueryAttention writes the new token into the cache, where others append it.
  shape[cache.axis] = capacity + (padded_ == Padded::Right ? 1 : 0);
  // Mostly the cache stays, or only drops an unused slot for the one that the last token has taken.
  if (present.shape()[cache.axis] == capacity + 1)
    return present.view(shape, present.strides(),
                        padded_ == Padded::Left ? present.strides()[cache.axis] : 0);
  Tensor past = Tensor::zeros(present.dtype(), shape);
  used_part(past).copy_from(used_part(present));
  return past;
}

std::vector<float> Decoding::next_logits(const std::vector<int64_t>& ids) {
  const int64_t count = std::ssize(ids);
  std::vector<int64_t> mask(count, 1);
  if (caches_.empty()) {
    const int64_t rounded = ceil_div(count, kUncachedStep) * kUncachedStep;
    const int64_t length = model_.kind == TextModel::Decoder && model_.padding.fixed_length
                               ? *model_.padding.fixed_length
                               : std::min(rounded, model_.positions.value_or(rounded));
    std::vector<int64_t> tokens = ids;
    tokens.resize(length, model_.padding.id);
    mask.resize(length);
    return run(model_.model, inputs_for(model_.model, tokens, mask), count - 1);
  }
  std::vector<float> logits;
  if (cached_length_ == 0) {
    logits = run(model_.model, inputs_for(model_.model, ids, mask), count - 1);
  } else {
    int64_t capacity =
        padded_ == Padded::Nowhere ? cached_length_ : ceil_div(count, kCacheStep) * kCacheStep - 1;
    if (model_.positions)
      capacity = std::max(cached_length_, std::min(capacity, *model_.positions - 1));
    mask.insert(padded_ == Padded::Left ? mask.begin() : mask.end(), capacity - cached_length_, 0);
    Tensors inputs = inputs_for(*cached_graph_, {ids.back()}, mask);
    inputs.insert(kept_.begin(), kept_.end());
    for (const Cache& cache : caches_) inputs[cache.input] = padded_cache(cache, capacity);
    logits = run(*cached_graph_, inputs, 0);
  }
  cached_length_ = count;
  return logits;
}

}  // namespace onnxgrad
