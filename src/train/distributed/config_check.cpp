// Models and options as text.
#include "train/distributed/config_check.hpp"

#include "core/random.hpp"
#include "core/text.hpp"
#include "onnxgrad/threads.hpp"
#include "passes/pipeline.hpp"
#include "train/optimizers/update.hpp"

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

template <class T>
std::string as_text(const T& value) {
  if constexpr (requires { value.has_value(); }) {
    return value ? as_text(*value) : "none";
  } else if constexpr (requires { value.index(); }) {
    return std::visit([](const auto& each) { return as_text(each); }, value);
  } else if constexpr (std::is_same_v<T, LossSum>) {
    std::string text;
    for (const auto& [weight, loss] : value)
      text += fmt::format("+ {} {} {}", weight, name_of(loss), as_text(loss));
    return text;
  } else if constexpr (std::is_same_v<T, LossGraph>) {
    return digest_of(value.model.state());
  } else if constexpr (fmt::is_formattable<T>::value) {
    return fmt::format("{}", value);
  } else {
    std::string text;
#define ONNXGRAD_FIELD(field)              \
  if constexpr (requires { value.field; }) \
  text += fmt::format("{}={} ", #field, as_text(value.field))
    ONNXGRAD_FIELD(name);
    ONNXGRAD_FIELD(output);
    ONNXGRAD_FIELD(labels);
    ONNXGRAD_FIELD(ignore_index);
    ONNXGRAD_FIELD(label_smoothing);
    ONNXGRAD_FIELD(weight);
    ONNXGRAD_FIELD(axis);
    ONNXGRAD_FIELD(shift);
    ONNXGRAD_FIELD(finds_shift);
    ONNXGRAD_FIELD(delta);
    ONNXGRAD_FIELD(temperature);
    ONNXGRAD_FIELD(pooling);
    ONNXGRAD_FIELD(peak);
    ONNXGRAD_FIELD(steps);
    ONNXGRAD_FIELD(warmup);
    ONNXGRAD_FIELD(final);
    ONNXGRAD_FIELD(every);
    ONNXGRAD_FIELD(factor);
    ONNXGRAD_FIELD(initial);
    ONNXGRAD_FIELD(edge);
    ONNXGRAD_FIELD(threshold);
    ONNXGRAD_FIELD(period);
    ONNXGRAD_FIELD(track);
    ONNXGRAD_FIELD(schedule);
    ONNXGRAD_FIELD(groups);
    ONNXGRAD_FIELD(adjust_lr_fn);
#undef ONNXGRAD_FIELD
    return text;
  }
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
                {"ONNXGRAD_SKIP", as_text(ir::skipped_passes())},
                {"the device", model.device.name()},
                {"the model", digest_of(model)},
                {"the trained weights", fmt::format("{} ({})", trained.size(), names.text())},
                {"the loss", fmt::format("{} {}", name_of(options.loss), as_text(options.loss))},
                {"the optimizer", std::string(name_of(*options.optimizer))},
                {"the optimizer's schedule or groups", as_text(options.optimizer)},
                {"choosing the learning rate", as_text(options.choose_lr)},
                {"seed", as_text(options.seed)},
                {"precision", std::string(name_of(options.precision))},
                {"loss_scale", as_text(options.loss_scale)},
                {"accumulate", as_text(options.accumulate)},
                {"clip_norm", as_text(options.clip_norm)},
                {"shard_optimizer", as_text(options.shard_optimizer)}};
  for (const auto& [name, value] : options_of(*options.optimizer))
    config.emplace_back(name, as_text(value));
  return config;
}

Config config_of(const FitOptions& options) {
  return {{"epochs", as_text(options.epochs)},
          {"batch_size", as_text(options.batch_size)},
          {"standardize", as_text(options.standardize)},
          {"patience", as_text(options.patience)},
          {"keep_best", as_text(options.keep_best)},
          {"having a checkpoint", as_text(!options.checkpoint.empty())},
          {"checkpoint_every", as_text(options.checkpoint_every)},
          {"resume", as_text(options.resume)},
          {"having validation data", as_text(options.validation.has_value())},
          {"the share for validation", as_text(options.validation_share)},
          {"having a report", as_text(!options.report.empty())}};
}

std::string digest_of(const Tensors& batch) {
  Digest digest;
  for (const auto& entry : batch) digest.add(entry.second);
  return digest.text();
}

}  // namespace onnxgrad
