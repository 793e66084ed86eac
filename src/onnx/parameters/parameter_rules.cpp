// The rule table, kRules, and the predicates that its rules share.
#include "onnx/parameters/parameter_rules.hpp"

#include <nlohmann/json.hpp>

#include "onnx/io/proto_builders.hpp"
#include "onnx/parameters/constant_kinds.hpp"
#include "onnx/parameters/undo_deduplication.hpp"

namespace onnxgrad::onnx {
namespace {

/// PaddlePaddle's exporter keeps all tensors in Constant nodes, and parameters keep their names.
bool is_named_as_parameter(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  return stem.ends_with(".w_") || stem.ends_with(".b_");
}

/// Whether it has a name that the TensorFlow and PaddlePaddle exporters give to helper constants.
/// They write scalars with axes of size 1, so the rank does not identify those.
bool is_named_as_helper(std::string_view name) {
  return std::ranges::any_of(
      std::array{"const_fold_opt_", "helper.constant.", "auto.cast.", "pd_op.full."},
      [&](const char* part) { return name.find(part) != name.npos; });
}

/// What a rule sees of one tensor.
struct Case {
  const std::string& name;
  const Tensor& tensor;
  bool is_initializer;
  const Use& use;
  const ParameterRules& file;

  bool is_stored() const { return is_initializer || is_named_as_parameter(name); }
  bool is_vector() const { return std::ranges::count(tensor.shape(), 1) + 1 >= tensor.rank(); }
  /// It is neither a layer's weight nor a norm's scale or shift.
  bool is_loose() const { return !use.as_weight && !use.as_affine; }
  /// It is not a weight, a norm's scale or shift, or a bias.
  bool is_operand() const { return is_loose() && !use.as_bias; }
};

/// Detection models export their frozen batch norms as plain arithmetic. The only sign is a sibling
/// tensor named "running_var" that no BatchNormalization reads as a statistic.
bool is_in_frozen_norm(const Case& c) {
  const auto variance = c.file.uses.find(c.name.substr(0, c.name.rfind('.') + 1) + "running_var");
  return variance != c.file.uses.end() && variance->second.has_gradient &&
         !variance->second.as_statistic;
}

/// Ones or zeros that the exporter made up: an input that the source model lacks, such as an RNN's
/// initial state, or the base tensor of a scatter.
bool is_placeholder(const Case& c) {
  const bool stands_in = c.use.as_placeholder
                             ? is_made_up(c.name) || !c.is_stored()
                             : c.use.as_scatter_base && c.name.starts_with("const_");
  return stands_in && is_uniform(c.tensor);
}

/// A Constant node that is not used as a weight, a bias or a norm's scale or shift. A uniform input
/// of a norm node counts as stray, as exporters add constant ones and zeros to a non-affine norm.
bool is_stray_constant_node(const Case& c) {
  return !c.is_stored() && !c.use.as_weight && !c.use.as_bias &&
         !(c.use.as_affine && !is_uniform(c.tensor)) &&
         !(c.use.in_spelled_norm && c.is_vector() && c.tensor.size() > 1);
}

struct Rule {
  bool (*applies)(const Case&);
  std::string_view reason;  // Empty if the rule makes it a parameter.
};

/// The first rule that applies decides. A tensor that matches none is a parameter.
constexpr Rule kRules[] = {
    // What cannot be trained at all.
    {[](const Case& c) { return !c.use.is_read; }, "unused"},
    {[](const Case& c) { return !c.use.has_gradient; }, "no gradient reaches it"},
    {[](const Case& c) {
       return is_compact(c.tensor.dtype()) && !(is_float8(c.tensor.dtype()) && c.use.as_weight);
     },
     "quantized"},

    // A decision that is stored in the file.
    {[](const Case& c) { return c.file.stored_as_trained.contains(c.name); }, ""},
    {[](const Case& c) { return c.file.stored_as_fixed.contains(c.name); },
     "fixed by the file's metadata"},

    // The exporter's declaration. It deduplicates equal tensors, so a placeholder of ones or zeros
    // may carry a parameter's declaration.
    {[](const Case& c) { return c.file.declared.constants.contains(c.name); },
     "no parameter in PyTorch"},
    {[](const Case& c) {
       return c.file.declared.parameters.contains(c.name) && !is_placeholder(c);
     },
     ""},

    // Its role in the graph.
    {[](const Case& c) { return c.use.as_quantization_scale; }, "a quantization scale"},
    {is_in_frozen_norm, "part of a frozen batch norm"},
    {is_placeholder, "the exporter's placeholder"},
    {[](const Case& c) { return c.use.as_spectrogram_filter && is_narrowband(c.tensor); },
     "the filters of a spectrogram"},
    {is_stray_constant_node, "a Constant node outside a weight's place"},
    {[](const Case& c) {
       return c.is_operand() && !c.use.after_input && (c.is_vector() || c.use.as_divisor_or_offset);
     },
     "it normalises an input"},
    {[](const Case& c) {
       return c.is_operand() && c.tensor.size() == 1 &&
              (c.use.as_divisor_or_offset || is_named_as_helper(c.name));
     },
     "a scalar"},

    // Its values.
    {[](const Case& c) { return !c.use.as_affine && is_position_table(c.tensor); },
     "a table of positions or frequencies"},
    {[](const Case& c) { return c.use.as_weight && is_fourier_basis(c.tensor); },
     "the basis of a Fourier transform"},
    {[](const Case& c) { return c.use.as_weight && is_filter_bank(c.tensor); },
     "a bank of triangular filters"},
    {[](const Case& c) { return c.use.weights_softmax_output && is_count(c.tensor); },
     "the values of a softmax's bins"},
    {[](const Case& c) { return c.is_loose() && is_mask(c.tensor); }, "a mask"},
    {[](const Case& c) { return c.is_loose() && is_repeated_row(c.tensor); },
     "one row, which the exporter repeated for each position"},
};

std::set<std::string> stored_names(const ModelProto& model, const char* key) {
  std::set<std::string> names;
  for (const auto& each : nlohmann::json::parse(metadata_of(model, key), nullptr, false)) {
    if (each.is_string()) names.insert(each.get<std::string>());
  }
  return names;
}

void add_constants(const GraphProto& graph, std::vector<Candidate>& found) {
  for (const auto& tensor : graph.initializers) found.push_back({tensor->name, tensor, true});
  for (const NodeProto& node : graph.nodes) {
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) add_constants(*attribute.graph, found);
      if (attribute.tensor && node.is("Constant") && node.outputs.size() == 1) {
        found.push_back({node.outputs[0], attribute.tensor, false});
      }
    }
  }
}

}  // namespace

std::vector<Candidate> list_constants(const GraphProto& graph) {
  std::vector<Candidate> found;
  add_constants(graph, found);
  return found;
}

void store_decision(ModelProto& model, const char* key, const std::vector<std::string>& names) {
  if (names.empty()) return;
  std::set<std::string> all = stored_names(model, key);
  all.insert(names.begin(), names.end());
  set_metadata(model, key,
               nlohmann::json(all).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

ParameterRules::ParameterRules(const ModelProto& model, const std::vector<Candidate>& candidates)
    : uses(find_uses(model.graph)),
      declared(declarations_of(model.graph)),
      stored_as_trained(stored_names(model, kTrainedKey)),
      stored_as_fixed(stored_names(model, kFixedKey)) {
  // PyTorch's TorchScript exporter writes no metadata. But it stores all parameters as
  // initializers, unless it knew of none, and names its Constant nodes ".../Constant_N_output_0".
  // So if most weights are initializers, Constant nodes of that name are not parameters.
  /// Among weights, initializers minus Constant nodes. A new head alone does not make this
  /// positive.
  int64_t lead = 0;
  for (const auto& [name, proto, is_initializer] : candidates) {
    if (is_float(proto->dtype) && uses[name].as_weight) lead += is_initializer ? 1 : -1;
  }
  for (const auto& [name, proto, is_initializer] : candidates) {
    if (lead > 0 && !is_initializer && name.find("/Constant_") != name.npos &&
        name.ends_with("_output_0"))
      declared.constants.insert(name);
  }
}

Verdict ParameterRules::decide(const Candidate& candidate) {
  const Case seen{candidate.name, candidate.proto->tensor, candidate.is_initializer,
                  uses[candidate.name], *this};
  bool is_declared = false;
  for (const Rule& rule : kRules) {
    if (!rule.applies(seen)) continue;
    if (!rule.reason.empty()) return is_declared ? Verdict{"", true} : Verdict{rule.reason};
    is_declared = true;
  }
  return {};
}

}  // namespace onnxgrad::onnx
