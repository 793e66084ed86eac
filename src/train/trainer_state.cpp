// Forward, loss, backward and update as one graph.
#include "train/trainer_state.hpp"

#include "core/narrow.hpp"
#include "core/random.hpp"
#include "graph/builders.hpp"
#include "train/selection.hpp"
#include "train/update.hpp"

namespace onnxgrad {
namespace {

void check_finite(ir::Value x, const std::string& what) {
  const double largest = largest_finite(x.dtype());
  ir::check_within(x, -largest, largest, what + " is not finite: it is {}");
}

}  // namespace

Trainer::State::State(const Model& handle, const TrainerOptions& given)
    : owner(handle),
      model(handle.state()),
      options(given),
      objective(given.loss, model.proto.graph),
      programs(model.device),
      revision_(model.revision) {
  validate(options.optimizer);
  if (!objective.output().empty()) loss_inputs_ = model.inputs_for({objective.output()});
  trained = select_weights(model, options.trainable, options.frozen);
  optimizer_memory.resize(trained.size());
}

std::vector<std::string> Trainer::State::batch_keys() const {
  std::vector<std::string> keys;
  for (const ValueInfo* input : loss_inputs_) keys.push_back(input->name);
  if (!objective.labels().empty()) keys.push_back(objective.labels());
  return keys;
}

bool Trainer::State::is_frozen(const onnx::NodeProto& node) const {
  if (!node.is("BatchNormalization")) return false;
  bool has_parameters = false;
  for (const std::string& name : node.inputs) {
    const onnx::Weight* weight = model.weights.find(name);
    if (contains(trained, weight)) return false;
    has_parameters =
        has_parameters || (weight != nullptr && weight->kind == onnx::Weight::Parameter);
  }
  return has_parameters || !is_selected({node.name}, options.trainable, options.frozen);
}

std::vector<Tensor>& Trainer::State::run(Task task, const Tensors& batch,
                                         const Tensors& output_gradients) {
  if (std::exchange(revision_, model.revision) != model.revision) programs.clear();
  const std::string& labels = objective.labels();
  task_ = task;
  output_gradients_ = &output_gradients;
  has_loss_ = !objective.output().empty() &&
              (output_gradients.empty() || labels.empty() || batch.contains(labels));
  if (!has_loss_ && output_gradients.empty()) {
    fail("this trainer has no loss, so it can only take steps with output gradients");
  }
  feed_.start(task == Task::Step ? "step" : task == Task::Gradients ? "gradients" : "evaluate");
  if (output_gradients.empty()) {
    feed_.add_model_inputs(model, loss_inputs_, batch);
  } else {
    std::vector<std::string> outputs(has_loss_ ? 1 : 0, objective.output());
    for (const auto& entry : output_gradients) outputs.push_back(entry.first);
    feed_.add_model_inputs(model, model.inputs_for(outputs), batch);
  }
  if (feed_.samples() == 0) fail("the batch has no samples");

  *random_key_.data<uint64_t>() = random_bits(options.seed, steps);
  schedule_.data<double>()[0] =
      std::visit([](const auto& chosen) { return chosen.lr; }, options.optimizer);
  schedule_.data<double>()[1] = static_cast<double>(steps_remembered + 1);
  key_slot_ = feed_.add("", random_key_);
  feed_.add("", schedule_);
  if (has_loss_ && !labels.empty()) {
    const auto found = batch.find(labels);
    if (found == batch.end())
      fail("the labels, \"{}\", are missing: the data has {}", labels, names_in(batch));
    feed_.add(labels, found->second);
  }
  for (const auto& [name, gradient] : output_gradients) feed_.add(name, gradient);

  programs.run(feed_.kind(), feed_.tensors(), results_, model.arena,
               [this](ir::Graph& graph, const ir::Values& inputs) { build(graph, inputs); });
  if (task == Task::Step) {
    ++steps;
    ++steps_remembered;
  }
  return results_;
}

void Trainer::State::build(ir::Graph& graph, const ir::Values& inputs) {
  const auto mode = task_ == Task::Evaluate ? onnx::Mode::Inference : onnx::Mode::Training;
  onnx::Lowering lowering(
      model.proto, model.weights, graph,
      {mode, inputs[key_slot_], [this](const onnx::NodeProto& node) { return is_frozen(node); }});
  std::vector<std::string> outputs(has_loss_ ? 1 : 0, objective.output());
  for (const auto& entry : *output_gradients_) outputs.push_back(entry.first);
  feed_.lower(lowering, inputs, outputs);

  size_t slot = key_slot_ + 2;
  const ir::Value zero = ir::scalar(graph, DType::Float64, 0);
  Score score{zero, zero, {}, {}};
  std::vector<ir::Seed> seeds;
  if (has_loss_) {
    const ir::Value labels = objective.labels().empty() ? ir::Value() : inputs[slot++];
    score = objective.build(lowering.value(objective.output()), labels, feed_.samples());
    seeds.push_back({score.loss, ir::full_like(score.loss, 1)});
    if (task_ == Task::Step) check_finite(score.loss, "the loss");
  }
  graph.output(score.loss);
  graph.output(score.weight);
  if (task_ == Task::Evaluate) {
    if (!score.correct) return;
    graph.output(score.correct);
    graph.output(score.counted);
    return;
  }
  for (const auto& [name, unused] : *output_gradients_) {
    graph.set_origin(fmt::format("the gradient of \"{}\"", name));
    seeds.push_back(seed_for(name, lowering.value(name), inputs[slot++]));
    if (task_ == Task::Step) check_finite(seeds.back().gradient, "an element");
  }
  build_backward(lowering, std::move(seeds), inputs);
}

void Trainer::State::build_backward(onnx::Lowering& lowering, std::vector<ir::Seed> seeds,
                                    const ir::Values& inputs) {
  ir::Graph& graph = inputs[0].graph();
  ir::Values weights;
  for (const onnx::Weight* weight : trained) weights.push_back(lowering.state_of(*weight));
  const ir::Values gradients = ir::differentiate(seeds, weights);
  graph.phase = ir::Phase::Update;
  const ir::Value schedule = inputs[key_slot_ + 1];
  for (size_t i = 0; i < trained.size(); ++i) {
    graph.set_origin(fmt::format("weight \"{}\"", trained[i]->name));
    if (task_ == Task::Gradients) {
      graph.output(gradients[i] ? gradients[i] : ir::full_like(weights[i], 0));
    } else if (gradients[i]) {
      const Update update{weights[i], gradients[i], ir::pick(schedule, 0, 0),
                          ir::pick(schedule, 0, 1), optimizer_memory[i]};
      graph.assign(weights[i], updated_weight(options.optimizer, update));
    }
  }
  if (task_ == Task::Step) lowering.assign_statistics();
}

}  // namespace onnxgrad
