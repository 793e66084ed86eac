// Forward, loss, backward and update as one graph.
#include "train/trainer_state.hpp"

#include "core/narrow.hpp"
#include "core/random.hpp"
#include "graph/builders.hpp"
#include "train/selection.hpp"
#include "train/update.hpp"
#include "transforms/precision.hpp"

namespace onnxgrad {
namespace {

void check_finite(ir::Value x, const std::string& what) {
  const double largest = largest_finite(x.dtype());
  ir::check_within(x, -largest, largest, what + " is not finite: it is {}");
}

bool has_half_gradients(Precision precision, const std::vector<const onnx::Weight*>& trained) {
  const auto is_half = [](const onnx::Weight* weight) {
    return weight->proto->dtype == DType::Float16;
  };
  return precision == Precision::Fp16 ||
         (precision == Precision::Fp32 && std::ranges::any_of(trained, is_half));
}

/// Replaces those of `values` that are not absent.
void narrow_all(Precision precision, const std::vector<ir::Value*>& values) {
  if (precision == Precision::Fp32) return;
  ir::Values old;
  for (const ir::Value* value : values) {
    if (*value) old.push_back(*value);
  }
  const ir::Values rebuilt =
      ir::narrow(old, {precision == Precision::Fp16 ? DType::Float16 : DType::BFloat16,
                       precision == Precision::Fp8});
  auto next = rebuilt.begin();
  for (ir::Value* value : values) {
    if (*value) *value = *next++;
  }
}

ir::Value times(ir::Value x, ir::Value factor) {
  return ir::widen(x) * ir::cast(factor, ir::wide(x.dtype()));
}

}  // namespace

Trainer::State::State(const Model& handle, const TrainerOptions& given)
    : owner(handle),
      model(handle.state()),
      options(given),
      objective(given.loss, model.proto.graph),
      trained(select_weights(model, given.trainable, given.frozen)),
      scaler(given.loss_scale, has_half_gradients(given.precision, trained), model.proto.graph),
      programs(model.device) {
  validate(options.optimizer);
  if (!objective.output().empty()) loss_inputs_ = model.inputs_for({objective.output()});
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
  programs.expect_revision(model.revision());
  const std::string& labels = objective.labels();
  task_ = task;
  output_gradients_ = &output_gradients;
  has_loss_ = !objective.output().empty() &&
              (output_gradients.empty() || labels.empty() || batch.contains(labels));
  if (!has_loss_ && output_gradients.empty()) {
    fail("this trainer has no loss, so it can only take steps with output gradients");
  }
  feed_.start(task == Task::Step        ? (scaler.counts_after(steps) ? "counted step" : "step")
              : task == Task::Gradients ? "gradients"
                                        : "evaluate");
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
    const bool applied = !scaler.is_active() || results_[Applied].item() != 0;
    steps += applied ? 1 : 0;
    steps_remembered += applied ? 1 : 0;
    scaler.record(applied);
  }
  return results_;
}

void Trainer::State::build(ir::Graph& graph, const ir::Values& inputs) {
  const auto mode = task_ == Task::Evaluate ? onnx::Mode::Inference : onnx::Mode::Training;
  onnx::Lowering lowering(
      model.proto, model.weights, graph,
      {mode, inputs[key_slot_], [this](const onnx::NodeProto& node) { return is_frozen(node); },
       model.conv, scaler.proxies()});
  std::vector<std::string> outputs(has_loss_ ? 1 : 0, objective.output());
  for (const auto& entry : *output_gradients_) outputs.push_back(entry.first);
  feed_.lower(lowering, inputs, outputs);

  size_t slot = key_slot_ + 2;
  graph.phase = ir::Phase::Loss;
  const ir::Value zero = ir::scalar(graph, DType::Float64, 0);
  Score score{zero, zero, {}, {}};
  std::vector<ir::Seed> seeds;
  if (has_loss_) {
    const ir::Value labels = objective.labels().empty() ? ir::Value() : inputs[slot++];
    score = objective.build(lowering.value(objective.output()), labels, feed_.samples());
    seeds.push_back({score.loss, ir::full_like(score.loss, 1)});
  }
  if (task_ == Task::Evaluate) {
    for (const ir::Value value : {score.loss, score.weight, score.correct, score.counted}) {
      if (value) graph.output(value);
    }
    return;
  }
  for (const auto& [name, unused] : *output_gradients_) {
    graph.set_origin(fmt::format("the gradient of \"{}\"", name));
    seeds.push_back(seed_for(name, lowering.value(name), inputs[slot++]));
    if (task_ == Task::Step) check_finite(seeds.back().gradient, "an element");
  }
  build_backward(lowering, score, std::move(seeds), inputs);
}

void Trainer::State::build_backward(onnx::Lowering& lowering, const Score& score,
                                    std::vector<ir::Seed> seeds, const ir::Values& inputs) {
  ir::Graph& graph = inputs[0].graph();
  graph.phase = ir::Phase::Backward;
  const ir::Value scale = scaler.begin(graph);
  for (ir::Seed& seed : seeds) seed.gradient = times(seed.gradient, scale);
  ir::Values weights;
  for (const onnx::Weight* weight : trained) weights.push_back(lowering.state_of(*weight));
  ir::Values gradients = ir::differentiate(seeds, weights);

  ir::Value loss = score.loss;
  std::vector<std::pair<ir::Value, ir::Value>> statistics = lowering.statistic_updates();
  std::vector<ir::Value*> results{&loss};
  for (ir::Value& gradient : gradients) results.push_back(&gradient);
  for (auto& [state, updated] : statistics) results.push_back(&updated);
  narrow_all(options.precision, results);

  graph.phase = ir::Phase::Update;
  graph.origin = score.loss.node().origin;
  if (task_ == Task::Step && !scaler.is_automatic()) check_finite(loss, "the loss");
  graph.output(loss);
  graph.output(score.weight);
  graph.set_origin("the loss scale");
  ir::Values checked{loss};
  for (ir::Value& gradient : gradients) {
    if (gradient) checked.push_back(gradient = times(gradient, 1 / scale));
  }
  const ir::Values tracked = scaler.tracked(checked);
  if (task_ == Task::Gradients) {
    for (size_t i = 0; i < trained.size(); ++i)
      graph.output(gradients[i] ? gradients[i] : ir::full_like(weights[i], 0));
    return;
  }
  if (scaler.is_active()) {
    for (const auto& [state, updated] : statistics) checked.push_back(updated);
    graph.output(graph.commit_if = scaler.finish(tracked, checked, scaler.counts_after(steps)));
  }
  build_update(weights, gradients, inputs[key_slot_ + 1]);
  for (const auto& [state, updated] : statistics) graph.assign(state, updated);
}

void Trainer::State::build_update(const ir::Values& weights, const ir::Values& gradients,
                                  ir::Value schedule) {
  ir::Graph& graph = schedule.graph();
  for (size_t i = 0; i < trained.size(); ++i) {
    if (!gradients[i]) continue;
    graph.set_origin(fmt::format("weight \"{}\"", trained[i]->name));
    // No part of an update starts before it is known to hold, or its results would have to be kept.
    const ir::Value gradient =
        graph.commit_if ? ir::select(graph.commit_if, gradients[i], 0) : gradients[i];
    const Update update{weights[i], gradient, ir::pick(schedule, 0, 0), ir::pick(schedule, 0, 1),
                        optimizer_memory[i]};
    graph.assign(weights[i], updated_weight(options.optimizer, update));
  }
}

}  // namespace onnxgrad
