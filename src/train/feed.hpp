// Turning a caller's arrays into a program's inputs.
#pragma once

#include "onnx/lower/lowering.hpp"
#include "passes/autodiff/autodiff.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

/// Refuses a shape that the declaration rules out.
void check_fits(const ValueInfo& info, const Tensor& given);

/// Contiguous and of type `dtype`. Refuses a conversion that would change what the numbers mean.
Tensor converted(const Tensor& given, DType dtype);

/// The input tensors of one run of a program. It keeps its storage, so filling it again with arrays
/// of the same types and layouts allocates nothing.
class Feed {
 public:
  /// `purpose` tells apart programs that take the same inputs.
  void start(std::string_view purpose);
  /// Adds `declared` from `batch`. They must come first.
  void add_model_inputs(const Model::State& model, std::span<const ValueInfo* const> declared,
                        const Tensors& batch);
  /// Appends an input, and returns its index.
  size_t add(std::string_view name, const Tensor& tensor);

  std::string_view kind() const { return kind_; }
  std::span<const Tensor> tensors() const { return std::span(tensors_).first(count_); }
  /// The batch size: that of the axis named for the batch, or else of the first input's axis 0, or
  /// 1.
  int64_t samples() const;

  /// The index of the model's input of that name.
  std::optional<size_t> slot_of(std::string_view name) const;

  /// Lowers `outputs`. `values` are the graph's inputs, one for each tensor.
  void lower(onnx::Lowering& lowering, const ir::Values& values,
             const std::vector<std::string>& outputs) const;

 private:
  std::string kind_, batch_name_;
  std::vector<Tensor> tensors_;
  size_t count_ = 0;
  std::vector<const ValueInfo*> model_inputs_;
};

/// Lists the names for an error message, such as `"x", "labels"`, and suggests any that resembles
/// `missing`.
std::string names_in(const Tensors& tensors, std::string_view missing);

/// Makes `gradient` the seed of backpropagation at `value`, whose shape it must have.
ir::Seed seed_for(const std::string& name, ir::Value value, ir::Value gradient);

}  // namespace onnxgrad
