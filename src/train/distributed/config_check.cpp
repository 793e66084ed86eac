// Turns options into text, and models into hashes, for the replicas to compare.
#include "train/distributed/config_check.hpp"

#include "core/random.hpp"
#include "core/text.hpp"
#include "onnxgrad/threads.hpp"
#include "options/schema.hpp"
#include "passes/pipeline.hpp"

namespace onnxgrad {
namespace {

class Digest {
 public:
  void add(std::string_view bytes) {
    state_ = random_bits(state_, std::hash<std::string_view>()(bytes));
  }
  void add(const Tensor& given) {
    if (!given.defined()) return;
    const Tensor tensor = given.contiguous();
    add({tensor.data<char>(), tensor.bytes()});
  }
  std::string text() const { return fmt::format("{:016x}", state_); }

 private:
  uint64_t state_ = 0;
};

void add_graph(Digest& digest, const onnx::GraphProto& graph, const onnx::Weights& weights) {
  const auto add_tensor = [&](const onnx::TensorProto& tensor) {
    digest.add(fmt::format("{} {} {}", tensor.name, tensor.dtype, tensor.tensor.shape()));
    if (weights.find(tensor) == nullptr) digest.add(tensor.tensor);
  };
  for (const auto& tensor : graph.initializers) add_tensor(*tensor);
  for (const onnx::NodeProto& node : graph.nodes) {
    digest.add(fmt::format("{} {} {} {}", node.full_type(), node.opset, node.inputs, node.outputs));
    for (const onnx::Attribute& each : node.attributes) {
      digest.add(fmt::format("{} {} {}", each.name, each.integers, fmt::join(each.texts, ",")));
      if (!each.trained) digest.add(fmt::format("{}", each.floats));
      if (each.tensor) add_tensor(*each.tensor);
      if (each.graph) add_graph(digest, *each.graph, weights);
    }
  }
}

std::string digest_of(const Model::State& model) {
  Digest digest;
  add_graph(digest, model.proto.graph, model.weights);
  for (const onnx::Weight& weight : model.weights.all()) digest.add(weight.name);
  return digest.text();
}

template <class Options>
void add_fields(Config& config, Options options) {
  for (const Field& field : fields_of(options)) {
    // Only rank 0 uses a path.
    if (field.type == Option::Path) {
      config.emplace_back("having a " + field.name, to_string(!field.is_unset_by_default()));
    } else if (!field.rules.is_local) {
      config.emplace_back(field.name, to_string(field.initial));
    }
  }
}

/// Whichever alternative it holds, and that one's options.
template <class Variant>
std::string variant_text(const Variant& variant) {
  Config config;
  std::visit(
      [&]<class T>(const T& held) {
        if constexpr (std::is_arithmetic_v<T>) {
          config.emplace_back("fixed", to_string(held));
        } else if constexpr (!std::is_empty_v<T>) {
          add_fields(config, held);
        }
      },
      variant);
  std::string text = fmt::format("kind {}", variant.index());
  for (const auto& [name, value] : config) text += fmt::format(" {}={}", name, value);
  return text;
}

std::string loss_text(const Loss& loss) {
  std::string text = loss.name + (loss.graph ? " " + digest_of(loss.graph->state()) : "");
  for (const auto& [name, value] : loss.options)
    text += fmt::format(" {}={}", name, to_string(value));
  for (const auto& [weight, term] : loss.terms)
    text += fmt::format(" + {} {}", weight, loss_text(term));
  return text;
}

}  // namespace

void check_same_config(Replicas& replicas, const Config& config) {
  std::string own;
  for (const auto& entry : config) own += printable(entry.second) + "\n";
  std::vector<std::string> all = replicas.gather("comparing " + config[0].first, own);
  for (const auto& entry : config) {
    const std::string first = take_until(all[0], '\n');
    for (size_t other = 1; other < all.size(); ++other) {
      if (const std::string theirs = take_until(all[other], '\n'); theirs != first) {
        fail("the replicas disagree on {}: replica 0 has {}, but replica {} has {}", entry.first,
             trimmed(first), other, trimmed(theirs));
      }
    }
  }
}

Config config_of(const Model::State& model, const TrainerOptions& options,
                 const std::vector<const onnx::Weight*>& trained) {
  Digest names;
  for (const onnx::Weight* weight : trained) names.add(weight->name);
  Config config{{"the release of onnxgrad", version()},
                {"the instruction set, which ONNXGRAD_ISA chooses", instruction_set()},
                {"ONNXGRAD_SKIP", to_string(ir::skipped_passes())},
                {"the device", model.device.name()},
                {"the model", digest_of(model)},
                {"the trained weights", fmt::format("{} ({})", trained.size(), names.text())},
                {"the loss", loss_text(options.loss)},
                {"the optimizer", options.optimizer->name},
                {"the optimizer's schedule", variant_text(options.optimizer->schedule)},
                {"the optimizer's groups", fmt::format("{}", options.optimizer->groups)},
                {"choosing the learning rate", to_string(options.choose_lr)},
                {"loss_scale", variant_text(options.loss_scale)}};
  add_fields(config, options);
  for (const auto& [name, value] : options.optimizer->options)
    config.emplace_back(name, to_string(value));
  return config;
}

Config config_of(const FitOptions& options) {
  Config config{{"having validation data", to_string(options.validation.has_value())},
                {"the fraction for validation", to_string(option_value(options.validation_share))}};
  add_fields(config, options);
  return config;
}

std::string digest_of(const Tensors& batch) {
  Digest digest;
  for (const auto& entry : batch) digest.add(entry.second);
  return digest.text();
}

}  // namespace onnxgrad
