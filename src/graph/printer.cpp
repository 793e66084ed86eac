// No address or other accident of a run is printed, so that the dumps of two runs can be compared.
#include "graph/printer.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"

namespace onnxgrad::ir {
namespace {

struct AttributePrinter {
  using Text = std::string;
  Text operator()(std::monostate /*none*/) const { return ""; }
  Text operator()(ScalarOp /*op*/) const { return ""; }  // It is shown as the node's name.
  Text operator()(const HostFunction& /*function*/) const { return ""; }
  Text operator()(const Stored& /*stored*/) const { return ""; }
  Text operator()(const Slot& slot) const { return fmt::format("slot={}", slot.index); }
  Text operator()(const Axes& axes) const { return fmt::format("axes={}", axes); }
  Text operator()(Combiner combiner) const { return Text(name_of(combiner)); }
  Text operator()(const Name& name) const { return printable(name.text); }
  Text operator()(float limit) const { return fmt::format("limit={}", limit); }
  Text operator()(bool is_present) const { return is_present ? "" : "absent"; }
  Text operator()(const GradientBucket& each) const {
    return fmt::format("bucket={}", each.bucket);
  }
  Text operator()(CellKind cell) const { return cell == CellKind::Lstm ? "lstm" : "gru"; }
  Text operator()(const Regions& regions) const {
    std::vector<Text> all;
    for (const Region& region : regions)
      all.push_back(fmt::format("starts={} steps={}", region.starts, region.steps));
    return fmt::format("{}", fmt::join(all, "; "));
  }
  Text operator()(const Along& along) const {
    return fmt::format("axis={} {}", along.axis, name_of(along.combiner));
  }
  Text operator()(const Window& window) const {
    return fmt::format("kernel={} strides={} dilations={} pads={} groups={}{}", window.kernel,
                       window.strides, window.dilations, window.pads, window.groups,
                       window.direct ? " direct" : "");
  }
  Text operator()(const Normalization& norm) const {
    return fmt::format("axes={} epsilon={} centered={}", norm.axes, norm.epsilon, norm.centered);
  }
  Text operator()(const Bounds& bounds) const {
    return fmt::format("from {} to {}", bounds.lowest, bounds.highest);
  }
  Text operator()(const Quantization& form) const {
    return fmt::format("{} bits in blocks of {}{}", form.bits, form.block,
                       form.is_backward ? ", backward" : "");
  }
  Text operator()(const Scoring& scoring) const {
    return fmt::format("scale={} fill={}", scoring.scale, scoring.fill);
  }
};

}  // namespace

std::string_view name_of(Combiner combiner) {
  return std::array{"sum", "max", "min", "product", "replace"}[static_cast<size_t>(combiner)];
}

std::string origin_comment(Phase phase, const std::shared_ptr<const std::string>& origin) {
  return fmt::format(
      "# {}: {}\n", std::array{"forward", "loss", "backward", "update"}[static_cast<size_t>(phase)],
      origin ? printable(*origin) : "the inputs");
}

std::string to_string(const Attributes& attributes) {
  return std::visit(AttributePrinter(), attributes);
}

std::string to_string(const Node& node) {
  std::string text;
  for (int i = 0; i < std::ssize(node.types); ++i)
    text +=
        fmt::format("%{}{}", node.first_result + i, i + 1 < std::ssize(node.types) ? ", " : " = ");
  text += node.op == Op::Elementwise ? info(node.get<ScalarOp>()).name : name_of(node.op);
  text += node.inputs.empty() ? "" : fmt::format("(%{})", fmt::join(node.inputs, ", %"));
  if (const std::string attributes = to_string(node.attributes); !attributes.empty())
    text += fmt::format(" {{{}}}", attributes);
  if (node.op == Op::Constant && node.get<Stored>().tensor.size() <= Stored::kSmall)
    text += fmt::format(" {}", node.get<Stored>().tensor.to_vector<double>());
  for (const Type& type : node.types) text += fmt::format(": {} {}", type.dtype, type.shape);
  return text;
}

std::string to_string(const Graph& graph, const std::vector<bool>& shown) {
  std::string text, comment;
  for (size_t index = 0; index < shown.size(); ++index) {
    if (!shown[index]) continue;
    const Node& node = graph.nodes()[index];
    if (const std::string own = origin_comment(node.phase, node.origin); own != comment)
      text += comment = own;
    text += to_string(node) + "\n";
  }
  return text;
}

}  // namespace onnxgrad::ir
