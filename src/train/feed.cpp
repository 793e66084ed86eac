// Checks and converts a caller's arrays, and supplies empty key-value caches for a decoder's "past"
// inputs that the batch lacks.
#include "train/feed.hpp"

#include <cmath>

#include "core/batch_axis.hpp"
#include "graph/builders.hpp"
#include "train/text_inputs.hpp"

namespace onnxgrad {
void check_fits(const ValueInfo& info, const Tensor& given) {
  if (!info.shape) return;
  bool fits = std::ssize(*info.shape) == given.rank();
  // Another batch size is for the lowering to take or refuse.
  for (int axis = 1; fits && axis < given.rank(); ++axis) {
    const auto* size = std::get_if<int64_t>(&(*info.shape)[axis]);
    fits = size == nullptr || *size == given.shape()[axis];
  }
  if (!fits)
    fail("input \"{}\" must be {}, but has the shape {}", info.name, to_string(info),
         given.shape());
}

Tensor converted(const Tensor& given, DType dtype) {
  if (!given.defined()) fail("it is not an array of numbers");
  if (dtype == given.dtype() || dtype == DType::Undefined) return given.contiguous();
  Tensor result = given.astype(dtype);
  // Floats may round, but they may not overflow. All else must stay exactly what it was.
  if (is_float(dtype) && size_of(dtype) >= 4 && (given.dtype() != DType::Float64)) return result;
  const std::vector<double> before = given.to_vector<double>();
  const std::vector<double> after = result.to_vector<double>();
  for (size_t i = 0; i < before.size(); ++i) {
    if (is_float(dtype) ? std::isfinite(before[i]) && !std::isfinite(after[i])
                        : before[i] != after[i]) {
      fail("it must be {}, but is {}, and its value {} does not fit that", dtype, given.dtype(),
           before[i]);
    }
  }
  return result;
}

void Feed::start(std::string_view purpose) {
  kind_ = purpose;
  count_ = 0;
  model_inputs_.clear();
}

size_t Feed::add(std::string_view name, const Tensor& tensor) {
  if (!tensor.defined()) fail("\"{}\" is not an array of numbers", name);
  kind_.append(1, '\0').append(name);
  if (count_ == tensors_.size()) tensors_.emplace_back();
  tensors_[count_] = tensor;
  if (!tensor.is_contiguous()) tensors_[count_] = tensor.clone();
  return count_++;
}

void Feed::add_model_inputs(const Model::State& model, std::span<const ValueInfo* const> declared,
                            const Tensors& batch) {
  batch_name_ = model.batch_name;
  for (const ValueInfo* info : declared) {
    const auto take = [&](const std::string& key) {
      const auto found = batch.find(key);
      if (found == batch.end()) return false;
      const Tensor& given = found->second;
      if (!info->is_sequence) check_fits(*info, given);
      model_inputs_.push_back(info);
      if (given.dtype() == info->dtype) {
        add(key, given);
      } else {
        add(key, within(fmt::format("input \"{}\"", key),
                        [&] { return converted(given, info->dtype); }));
      }
      return true;
    };
    if (take(info->name) && info->is_sequence)
      fail("input \"{0}\" is a sequence, whose elements are \"{0}[0]\" and so on", info->name);
    for (int index = 0; info->is_sequence && take(fmt::format("{}[{}]", info->name, index));)
      ++index;
  }
  for (const ValueInfo* info : declared) {
    if (batch.contains(info->name) || info->is_sequence || info->is_optional ||
        std::ranges::count(model.inputs, info->name, &ValueInfo::name) == 0)
      continue;
    const Tensor implied = implied_input(model, *info, batch, samples());
    if (!implied.defined()) {
      fail("input \"{}\" ({}) is missing: the data has {}", info->name, to_string(*info),
           names_in(batch, info->name));
    }
    add(info->name, implied);
    model_inputs_.push_back(info);
  }
}

int64_t Feed::samples() const {
  for (size_t i = 0; i < model_inputs_.size(); ++i) {
    const std::optional<int> axis = axis_named(*model_inputs_[i], batch_name_);
    if (axis && *axis < tensors_[i].rank()) return tensors_[i].shape()[*axis];
  }
  for (size_t i = 0; i < model_inputs_.size(); ++i) {
    if (tensors_[i].rank() > 0) return tensors_[i].shape()[0];
  }
  return 1;
}

std::optional<size_t> Feed::slot_of(std::string_view name) const {
  const auto found = std::ranges::find(model_inputs_, name, &ValueInfo::name);
  return found != model_inputs_.end() ? std::optional<size_t>(found - model_inputs_.begin())
                                      : std::nullopt;
}

void Feed::lower(onnx::Lowering& lowering, const ir::Values& values,
                 const std::vector<std::string>& outputs) const {
  onnx::NamedValues inputs;
  for (size_t i = 0; i < model_inputs_.size(); ++i)
    inputs.emplace_back(model_inputs_[i]->name, values[i]);
  lowering.lower(inputs, tensors(), outputs);
}

std::string names_in(const Tensors& tensors, std::string_view missing) {
  std::vector<std::string> names;
  for (const auto& entry : tensors) names.push_back(entry.first);
  return choices_for(missing, names);
}

ir::Seed seed_for(const std::string& name, ir::Value value, ir::Value gradient) {
  if (ir::is_list(value))
    fail("\"{0}\" is a sequence, whose elements are \"{0}[0]\" and so on", name);
  if (!is_float(value.dtype())) fail("\"{}\" is {}, so it takes no gradient", name, value.dtype());
  if (gradient.shape() != value.shape()) {
    fail("the gradient of \"{}\" must have the shape {}, but has {}", name, value.shape(),
         gradient.shape());
  }
  return {value, ir::cast(gradient, ir::gradient_type(value.dtype()))};
}

}  // namespace onnxgrad
