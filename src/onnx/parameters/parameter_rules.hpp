// Which float constants of a file are parameters. One ordered table of rules decides, and a
// trainer's `trainable` and `frozen` come before all of them.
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

/// Of the graph and its subgraphs.
std::vector<Candidate> list_constants(const GraphProto& graph);

/// The keys of metadata that hold a stored decision, each as a JSON list of names.
constexpr const char *kTrainedKey = "trained_tensors", *kFixedKey = "fixed_tensors";
/// Adds names to one of those lists.
void store_decision(ModelProto& model, const char* key, const std::vector<std::string>& names);

struct Verdict {
  std::string_view reason;  // Why it is not trained. Empty for a parameter.
  /// Whether it is trained only because something declares it, against what it looks like.
  bool overrules = false;
};

class ParameterRules {
 public:
  ParameterRules(const ModelProto& model, const std::vector<Candidate>& candidates);

  /// For a float tensor with axes and elements.
  Verdict decide(const Candidate& candidate);

  // The evidence.
  Uses uses;
  Declarations declared;
  std::set<std::string> stored_as_trained, stored_as_fixed;
};

}  // namespace onnxgrad::onnx
