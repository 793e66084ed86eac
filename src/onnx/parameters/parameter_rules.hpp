// Decides which float constants of a model are trainable parameters, since ONNX does not say. One
// ordered table of rules weighs the evidence: stored metadata, the exporter's declarations, the
// tensor's role in the graph, and its values. A trainer's `trainable` and `frozen` override it.
#pragma once

#include "onnx/parameters/parameter_roles.hpp"
#include "onnx/parameters/pytorch_metadata.hpp"

namespace onnxgrad::onnx {

/// An initializer, or the tensor of a Constant node.
struct Candidate {
  std::string name;
  std::shared_ptr<TensorProto> proto;
  bool is_initializer;
};

/// All candidates of the graph and its subgraphs.
std::vector<Candidate> list_constants(const GraphProto& graph);

/// Model metadata keys that list, as JSON, the tensors to train and those to leave fixed.
constexpr const char *kTrainedKey = "trained_tensors", *kFixedKey = "fixed_tensors";
/// Adds names to one of those lists.
void store_decision(ModelProto& model, const char* key, const std::vector<std::string>& names);

struct Verdict {
  std::string_view reason;  // Why it is not trained. Empty for a parameter.
  /// True if it is trained only because metadata says so, and a later rule would have excluded it.
  bool overrules = false;
};

class ParameterRules {
 public:
  ParameterRules(const ModelProto& model, const std::vector<Candidate>& candidates);

  /// `candidate` must be a non-empty float tensor of rank 1 or more.
  Verdict decide(const Candidate& candidate);

  // The evidence.
  Uses uses;
  Declarations declared;
  std::set<std::string> stored_as_trained, stored_as_fixed;
};

}  // namespace onnxgrad::onnx
