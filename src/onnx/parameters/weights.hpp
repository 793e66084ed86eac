// The tensors of a file that can change: which they are, and how they are kept.
#pragma once

#include <deque>
#include <functional>
#include <set>

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

struct Weight {
  /// Other is a constant that a caller has asked to train or to differentiate.
  enum Kind : uint8_t { Parameter, Statistic, Other, Adapter };

  std::string name;
  Kind kind;
  std::shared_ptr<TensorProto> proto;
  std::vector<std::string> readers;  // The names of the nodes that use it, and of their modules.
  /// For a constant that one release may take for a parameter, and another not.
  std::optional<size_t> hash_in_file{};
  bool was_trained = false;                  // Matters only for Other.
  bool is_table = false, is_matrix = false;  // Whether it is looked up, and multiplied by.
  std::optional<int64_t> padding_row{};      // Of a table: the one row of zeros that it came with.
  std::set<std::string> declared_as{};       // The parameters in PyTorch that it came from.
  std::string parted_from{};                 // If a simplifier had merged it with that tensor.
  /// If set, this is only another name for that weight, or for its transpose, and shares its
  /// memory.
  const Weight* leader = nullptr;
  bool is_transposed = false;

  /// Of the file's shape, but in the order that its kernels like, and never narrower than float32.
  const Tensor& storage() const { return proto->tensor; }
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
  /// Also parts tensors that the exporter merged only because they start out equal.
  explicit Weights(ModelProto& model);

  const std::deque<Weight>& all() const { return weights_; }
  const std::vector<Exclusion>& exclusions() const { return exclusions_; }
  const Weight* find(std::string_view name) const;
  const Weight* find(const TensorProto& tensor) const;
  bool is_float_constant(std::string_view name) const { return constants_.contains(name); }
  /// Makes a float constant a weight. Programs that were compiled before hold its old value.
  const Weight& promote(const std::string& name, const std::vector<std::string>& readers);
  /// Forgets `copy`, whose readers now read `kept`.
  void merge(const std::string& kept, const std::string& copy);
  /// For a tensor that joins the file, and one that leaves it.
  void insert(const std::shared_ptr<TensorProto>& tensor, Weight::Kind kind,
              const NodeProto& reader);
  void erase(const std::string& name);
  void mark_as_adapter(const std::string& name);
  void mark_as_trained(const Weight& weight);
  /// Sets a weight's leader. Without one, it gets memory of its own again.
  void follow(const Weight& follower, const Weight* leader, bool is_transposed = false);

  /// Returns what undoes all later changes to which tensors are weights.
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
