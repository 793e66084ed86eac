// The model's mutable tensors: parameters, running statistics and LoRA adapters. Weights finds them
// with the rules in parameter_rules.hpp and stores each in the layout that its kernels prefer.
// Lowering treats these as state, and every other stored tensor as a constant.
#pragma once

#include <deque>
#include <functional>
#include <set>

#include "core/spare_memory.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

struct Weight {
  /// Other is a constant that a caller has asked to train or to differentiate.
  enum Kind : uint8_t { Parameter, Statistic, Other, Adapter };

  std::string name;
  Kind kind;
  std::shared_ptr<TensorProto> proto;
  std::vector<std::string> readers;  // The names of the nodes that use it, and of their modules.
  /// A hash of the values as loaded, set only for borderline tensors that one release may classify
  /// as a parameter and another not. Checkpoint migration uses it to tell whether they have
  /// changed.
  std::optional<size_t> hash_in_file{};
  /// Whether it may differ from the file's. Only then does an Other weight count as part of the
  /// model's state.
  bool was_trained = false;
  /// Whether it is read as an embedding table (Gather), and as the weight of a MatMul or Gemm.
  bool is_table = false, is_matrix = false;
  /// An embedding's padding row: its only all-zero row when the file was loaded.
  std::optional<int64_t> padding_row{};
  std::set<std::string> declared_as{};  // The PyTorch parameters that it was exported from.
  std::string split_from{};             // The deduplicated tensor that it was split from, if any.
  /// For tied weights: if set, this weight is an alias of `leader`, or of its transpose, and shares
  /// its memory.
  const Weight* leader = nullptr;
  bool is_transposed = false;

  /// The values, with the file's shape but the strides that the kernels prefer. Floats of fewer
  /// than 32 bits are held as float32, but for large 16-bit matrices, until `store_as` changes
  /// that.
  const Tensor& storage() const { return proto->tensor; }
  /// Whether `hash_in_file` is set and still matches the values.
  bool is_as_in_file() const;
};

/// A view with its axes in reverse order.
Tensor transposed(const Tensor& x);

/// A float tensor of rank 1 or more that is not trained, and why.
struct Exclusion {
  std::string name, reason;
  std::vector<std::string> readers;
  bool can_be_trained;
  bool convolves = false;
};

class Weights {
 public:
  /// Also edits `model`, to split tensors that the exporter deduplicated only because their initial
  /// values are equal.
  explicit Weights(ModelProto& model);

  const std::deque<Weight>& all() const { return weights_; }
  const std::vector<Exclusion>& exclusions() const { return exclusions_; }
  const Weight* find(std::string_view name) const;
  const Weight* find(const TensorProto& tensor) const;
  bool is_float_constant(std::string_view name) const { return constants_.contains(name); }
  /// Turns a float constant into a weight of kind Other. Programs that were already compiled keep
  /// its old value.
  const Weight& promote(const std::string& name, const std::vector<std::string>& readers);
  /// Forgets `copy`, whose readers now read `kept`.
  void merge(const std::string& kept, const std::string& copy);
  /// Register a tensor that an edit adds to the model, or forget one that it removes.
  void insert(const std::shared_ptr<TensorProto>& tensor, Weight::Kind kind,
              const NodeProto& reader);
  void erase(const std::string& name);
  void mark_as_adapter(const std::string& name);
  void mark_as_trained(const Weight& weight);
  /// Ties `follower` to `leader`. A null leader unties it, and gives it its own memory again.
  void follow(const Weight& follower, const Weight* leader, bool is_transposed = false);
  /// Holds a weight, and those tied to it, in another type. Compiled programs keep the old memory.
  void store_as(const Weight& weight, DType dtype, MaxMemory max_memory);

  /// Returns a function that rolls back all later changes to the set of weights and their ties.
  std::function<void()> snapshot();

 private:
  void add_attributes(NodeProto& node);
  Weight& add(const std::string& name, Weight::Kind kind, std::vector<std::string> readers,
              bool convolves);

  std::map<std::string, std::shared_ptr<TensorProto>, std::less<>> constants_;
  std::deque<Weight> weights_;
  std::map<std::string_view, Weight*> by_name_;
  std::map<const TensorProto*, const Weight*> by_tensor_;
  std::vector<Exclusion> exclusions_;
};

}  // namespace onnxgrad::onnx
