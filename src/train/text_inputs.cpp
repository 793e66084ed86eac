// The values are those that transformers would pass.
#include "train/text_inputs.hpp"

#include <algorithm>

#include "core/shape.hpp"
#include "train/folder/model_folder.hpp"

namespace onnxgrad {
namespace {

Tensor array_in(const Tensors& batch, std::string_view name) {
  const auto found = batch.find(name);
  return found != batch.end() ? found->second : Tensor();
}

/// Its dynamic axes other than that of the positions are the batch.
Tensor empty_cache(const ValueInfo& info, int axis, int64_t samples) {
  Shape shape;
  for (const Dimension& size : info.shape.value_or(std::vector<Dimension>()))
    shape.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : samples);
  shape[axis] = 0;
  return {info.dtype, shape};
}

int64_t cached_positions(const Model::State& model, const Tensors& batch) {
  for (const ValueInfo& input : model.inputs) {
    const std::optional<int> axis = cache_axis(input);
    if (axis && array_in(batch, input.name).rank() > *axis && !is_cross_attention_cache(input.name))
      return batch.at(input.name).shape()[*axis];
  }
  return 0;
}

/// A token's position is the number of tokens before it that are not padding.
Tensor positions_of_tokens(const Shape& shape, int64_t cached, const Tensor& mask) {
  const int64_t total = cached + shape[1];
  const std::vector<int64_t> seen = mask.shape() == Shape{shape[0], total}
                                        ? mask.to_vector<int64_t>()
                                        : std::vector<int64_t>(shape[0] * total, 1);
  std::vector<int64_t> positions;
  for (int64_t at = 0, count = 0; at < std::ssize(seen); ++at) {
    count = (at % total == 0 ? 0 : count) + (seen[at] != 0 ? 1 : 0);
    if (at % total >= cached) positions.push_back(std::max<int64_t>(count - 1, 0));
  }
  return Tensor::from(shape, positions);
}

}  // namespace

std::optional<int> cache_axis(const ValueInfo& input) {
  if (!input.name.starts_with("past") || input.dtype == DType::Undefined || !input.shape)
    return std::nullopt;
  // It is the last dynamic one, but onnxruntime-genai leaves the size of a head open too.
  Axes open;
  for (int axis = 0; axis < std::ssize(*input.shape); ++axis) {
    if (!std::holds_alternative<int64_t>((*input.shape)[axis])) open.push_back(axis);
  }
  if (open.empty()) return std::nullopt;
  return input.shape->size() == 4 && contains(open, 2) ? 2 : open.back();
}

bool declares(const std::vector<ValueInfo>& all, std::string_view name) {
  return std::ranges::count(all, name, &ValueInfo::name) != 0;
}

bool has_cache(const Model::State& model) {
  return std::ranges::any_of(model.inputs,
                             [](const ValueInfo& input) { return cache_axis(input).has_value(); });
}

bool is_cross_attention_cache(const std::string& name) {
  return name.find(".encoder.") != std::string::npos;
}

Tensor implied_input(const Model::State& model, const ValueInfo& input, const Tensors& batch,
                     int64_t samples) {
  if (const std::optional<int> axis = cache_axis(input)) return empty_cache(input, *axis, samples);
  const std::string prefix =
      batch.contains("decoder_input_ids") && input.name != "token_type_ids" ? "decoder_" : "";
  const Tensor ids = array_in(batch, prefix + "input_ids");
  if (ids.rank() != 2 || input.dtype == DType::Undefined) return {};
  const int64_t cached = cached_positions(model, batch), length = ids.shape()[1];
  const Shape single(input.shape ? input.shape->size() : 1, 1);
  if (input.name == "token_type_ids") return Tensor::zeros(input.dtype, ids.shape());
  if (input.name.ends_with("logits_to_keep")) return Tensor::zeros(input.dtype, single);
  if (input.name == "use_cache_branch")
    return Tensor::from(single, std::vector{cached}).astype(DType::Bool).astype(input.dtype);
  if (input.name == "position_ids")
    return positions_of_tokens(ids.shape(), cached, array_in(batch, prefix + "attention_mask"))
        .astype(input.dtype);
  if (input.name == "cache_position")
    return positions_of_tokens({1, length}, cached, {}).view({length}, {1}).astype(input.dtype);
  return {};
}

std::optional<Tensors> with_decoder_inputs(const Model::State& model, const Tensors& batch,
                                           const std::string& labels_key) {
  if (!model.folder || model.folder->graphs.size() != 2 || batch.contains("decoder_input_ids"))
    return std::nullopt;
  Tensor labels = array_in(batch, labels_key);
  if (labels.rank() != 2 || labels.size() == 0) return std::nullopt;
  const TextSettings& settings = model.folder->settings();
  if (!settings.decoder_start_id)
    fail("config.json has no decoder_start_token_id, so the data needs \"decoder_input_ids\"");
  const int64_t start = *settings.decoder_start_id, rows = labels.shape()[0];
  // Whisper's tokenizer puts the start token in front of the labels. It is no target.
  const std::vector<int64_t> firsts =
      labels.view({rows}, {labels.strides()[0]}).to_vector<int64_t>();
  if (labels.shape()[1] > 1 && std::ranges::count(firsts, start) == rows)
    labels = labels.view({rows, labels.shape()[1] - 1}, labels.strides(), labels.strides()[1]);
  std::vector<int64_t> ids = labels.to_vector<int64_t>();
  for (int64_t at = std::ssize(ids) - 1; at >= 0; --at)
    ids[at] = at % labels.shape()[1] == 0 || ids[at - 1] < 0 ? start : ids[at - 1];
  Tensors completed = batch;
  completed[labels_key] = labels.contiguous();
  completed["decoder_input_ids"] = Tensor::from(labels.shape(), ids);
  // Labels are padded on the right, which a causal decoder does not see.
  completed["decoder_attention_mask"] =
      Tensor::from(labels.shape(), std::vector<int64_t>(ids.size(), 1));
  return completed;
}

}  // namespace onnxgrad
