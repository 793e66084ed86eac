// The graph of a step, from the model's inputs to the optimizer's writes.
#include "train/step/step_builder.hpp"

#include <cfloat>
#include <set>

#include "core/checksum.hpp"
#include "core/narrow.hpp"
#include "graph/builders.hpp"
#include "passes/loss_scaling.hpp"
#include "passes/pipeline.hpp"
#include "passes/precision.hpp"
#include "passes/simplify.hpp"
#include "passes/token_packing.hpp"
#include "train/optimizers/update.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

/// Applies the mixed-precision pass, and replaces each of `values` that is present by its bf16/fp16
/// rewrite.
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

/// Adds the first two outputs, from the whole loss and each term's.
void output_losses(const ir::Values& losses, const ir::Values& weights) {
  ir::Graph& graph = losses[0].graph();
  graph.output(losses[0]);
  ir::Values terms;
  for (size_t i = 0; i < weights.size(); ++i) {
    for (const ir::Value each : {losses[i + 1], weights[i]})
      terms.push_back(ir::cast(each, DType::Float64));
  }
  graph.output(terms.empty() ? losses[0] : ir::stack(terms, 0));
}

/// Adds an evaluation's other outputs. A scalar stands for one that is absent.
void output_findings(ir::Graph& graph, const std::vector<Score>& scores) {
  const auto classes =
      std::ranges::find_if(scores, [](const Score& score) { return bool(score.actual); });
  const auto judged =
      std::ranges::find_if(scores, [](const Score& score) { return !score.task.empty(); });
  if (judged == scores.end()) return;
  graph.output(classes != scores.end() ? classes->predicted : ir::scalar(graph, DType::Int64, 0));
  graph.output(classes != scores.end() ? classes->actual : ir::scalar(graph, DType::Int64, -1));
  graph.output(judged->of_samples ? judged->of_samples : ir::scalar(graph, DType::Float32, 0));
  for (const ir::Value value : judged->observed) graph.output(value);
}

class StepBuilder {
 public:
  explicit StepBuilder(Trainer::State& state)
      : state_(state), inputs_(state.inputs), strategy_(*state.strategy) {}

  void build(ir::Graph& graph, const ir::Values& inputs, const Watch& watching);
  void build_accumulated_update(ir::Value schedule);

 private:
  /// Whether it is a batch norm that must use its running statistics.
  bool is_frozen(const onnx::NodeProto& node) const;
  void pack_tokens(const ir::Values& inputs, std::vector<Score>& scores) const;
  void watch_gradients(onnx::Lowering& lowering, const std::vector<GradientPart>& parts,
                       const std::function<void(ir::Value)>& watch);
  /// `losses` is the total loss and then each term's, and `loss_weights` the denominator of each
  /// term's mean. `schedule` is the value of StepInputs::schedule.
  void build_backward(onnx::Lowering& lowering, ir::Values losses, const ir::Values& loss_weights,
                      std::vector<GradientPart> parts, ir::Value schedule);
  void build_sums(const std::vector<GradientPart>& parts, const ir::Values& weights,
                  const LossScaler::Counts& counts);
  /// Adds clipping and the optimizer's update. Elements of `probes` that are not finite are counted
  /// along with those of the new weights.
  void build_update(const ir::Values& weights, ir::Values gradients, ir::Value schedule,
                    ir::Values probes = {});
  /// Absent unless the update of the trained weight at `index` rounds stochastically.
  ir::Value rounding_noise(size_t index, ir::Value weight, ir::Value schedule) const;

  Trainer::State& state_;
  const StepInputs& inputs_;
  Strategy& strategy_;
};

bool StepBuilder::is_frozen(const onnx::NodeProto& node) const {
  if (!node.is("BatchNormalization")) return false;
  // One sample normalised by its own statistics is not what the export will compute.
  if (state_.is_fitting && !state_.has_old_defaults && inputs_.feed.samples() == 1) return true;
  bool has_parameters = false;
  for (const std::string& name : node.inputs) {
    const onnx::Weight* weight = state_.model.weights.find(name);
    if (contains(state_.trained, weight)) return false;
    has_parameters =
        has_parameters || (weight != nullptr && weight->kind == onnx::Weight::Parameter);
  }
  return has_parameters || state_.options.lora ||
         !is_selected({node.name}, state_.options.trainable, state_.options.frozen);
}

void StepBuilder::build(ir::Graph& graph, const ir::Values& inputs, const Watch& watching) {
  const std::function<void(ir::Value)>& watch = watching.see;
  const bool watches_gradients = watching.sees_gradients;
  const auto mode =
      inputs_.purpose == Purpose::Evaluate ? onnx::Mode::Inference : onnx::Mode::Training;
  onnx::Lowering lowering(
      state_.model.proto, state_.model.weights, graph,
      {mode, inputs[inputs_.key_slot],
       [this](const onnx::NodeProto& node) { return is_frozen(node); }, state_.model.conv,
       state_.scaler.proxies(), watches_gradients ? nullptr : watch,
       state_.is_fitting ? state_.max_momentum : 1, !state_.has_old_defaults});
  for (size_t i = 0; inputs_.features_slot && i < inputs_.features.size(); ++i)
    lowering.replace(inputs_.features[i], inputs[*inputs_.features_slot + i]);
  inputs_.feed.lower(lowering, inputs, inputs_.outputs_read());

  size_t slot = inputs_.key_slot + 2;
  graph.phase = ir::Phase::Loss;
  std::vector<Score> scores;
  if (inputs_.has_loss) {
    for (size_t i = 0; watch && i < state_.objective.keys().size(); ++i) {
      graph.set_origin(fmt::format("the batch's \"{}\"", state_.objective.keys()[i]));
      watch(inputs[slot + i]);
    }
    const auto labels = [&](const std::string& key) {
      const auto place =
          std::ranges::find(state_.objective.keys(), key) - state_.objective.keys().begin();
      return inputs_.all_labels.contains(key) ? inputs_.all_labels.at(key)
                                              : inputs_.feed.tensors()[slot + place];
    };
    scores = state_.objective.build(lowering, std::span(inputs).subspan(slot),
                                    inputs_.feed.samples(), inputs[inputs_.key_slot],
                                    {labels, inputs_.class_values, state_.has_old_defaults});
    slot += state_.objective.keys().size();
  }
  // A batch norm's statistics count the padding.
  if (inputs_.lists_slot && !watch && lowering.statistic_updates().empty())
    pack_tokens(inputs, scores);
  ir::Values losses{ir::scalar(graph, DType::Float64, 0)}, weights;
  std::vector<GradientPart> parts;
  for (size_t i = 0; i < scores.size(); ++i) {
    const ir::Value loss = losses.emplace_back(scores[i].loss);
    const double factor = state_.objective.factors()[i];
    losses[0] = i == 0 && factor == 1 && scores.size() == 1
                    ? loss
                    : losses[0] + ir::cast(loss, DType::Float64) * factor;
    parts.push_back({std::to_string(i),
                     {{loss, ir::full_like(loss, factor)}},
                     weights.emplace_back(scores[i].weight),
                     divisor_for(scores[i].weight)});
  }
  if (watches_gradients) return watch_gradients(lowering, parts, watch);
  if (watch) return narrow_all(state_.options.precision, {losses.data()});
  if (inputs_.purpose == Purpose::Evaluate) {
    output_losses(losses, weights);
    return output_findings(graph, scores);
  }
  if (!inputs_.output_gradients->empty()) parts.push_back({"given", {}, {}});
  for (const auto& [name, unused] : *inputs_.output_gradients) {
    graph.set_origin(fmt::format("the gradient of \"{}\"", name));
    const ir::Seed& seed =
        parts.back().seeds.emplace_back(seed_for(name, lowering.value(name), inputs[slot++]));
    if (inputs_.purpose == Purpose::Step) check_finite(seed.gradient, "an element");
  }
  build_backward(lowering, losses, weights, std::move(parts), inputs[inputs_.key_slot + 1]);
}

void StepBuilder::pack_tokens(const ir::Values& inputs, std::vector<Score>& scores) const {
  if (ir::is_skipped(inputs[0].graph(), "pack-tokens")) return;
  const auto list_at = [&](size_t slot) {
    return slot < inputs.size() ? ir::TokenList{inputs[slot], inputs[slot + 1], inputs[slot + 2]}
                                : ir::TokenList();
  };
  const size_t first = inputs_.lists_slot.value_or(0);
  const auto labels = inputs.begin() + static_cast<ptrdiff_t>(inputs_.key_slot + 2);
  std::vector<ir::Value*> roots;
  for (Score& score : scores) roots.push_back(&score.loss);
  ir::pack_tokens({inputs[inputs_.feed.slot_of("input_ids").value_or(0)],
                   {labels, labels + std::ssize(state_.objective.keys())},
                   list_at(first),
                   list_at(first + 3)},
                  roots);
  ir::Values losses;
  for (const Score& score : scores) losses.push_back(score.loss);
  ir::after_pass(inputs[0].graph(), "pack-tokens", losses);
}

void StepBuilder::watch_gradients(onnx::Lowering& lowering, const std::vector<GradientPart>& parts,
                                  const std::function<void(ir::Value)>& watch) {
  std::vector<ir::Seed> seeds;
  for (const GradientPart& part : parts)
    seeds.insert(seeds.end(), part.seeds.begin(), part.seeds.end());
  ir::Values weights;
  for (const onnx::Weight* weight : state_.trained) weights.push_back(lowering.state_of(*weight));
  ir::Values gradients = ir::differentiate(seeds, weights);
  std::erase_if(gradients, [](ir::Value gradient) { return !gradient; });
  ir::Graph& graph = weights[0].graph();
  // Watch only the gradients that pass from one ONNX node to another. Within one node's gradient
  // formula, an infinity may yet be masked.
  std::set<ir::ValueId> handed;
  for (const ir::Value gradient : gradients) handed.insert(gradient.id());
  const std::vector<bool> live = ir::find_live(graph, gradients);
  for (size_t index = 0; index < live.size(); ++index) {
    const ir::Node& node = graph.nodes()[index];
    for (const ir::ValueId id : node.inputs) {
      const ir::Node& maker = graph.producer(id);
      if (live[index] && maker.phase == ir::Phase::Backward && maker.origin != node.origin)
        handed.insert(id);
    }
  }
  for (const ir::ValueId id : handed) {
    graph.origin = graph.producer(id).origin;
    if (!graph.is_fixed({graph, id})) watch({graph, id});
  }
}

void StepBuilder::build_backward(onnx::Lowering& lowering, ir::Values losses,
                                 const ir::Values& loss_weights, std::vector<GradientPart> parts,
                                 ir::Value schedule) {
  ir::Graph& graph = schedule.graph();
  const bool accumulates =
      inputs_.purpose == Purpose::Step && (state_.options.accumulate > 1 || strategy_.size() > 1);
  if (inputs_.has_loss) strategy_.weigh_parts(parts, schedule);
  for (; !accumulates && parts.size() > 1; parts.pop_back())
    parts[0].seeds.insert(parts[0].seeds.end(), parts.back().seeds.begin(),
                          parts.back().seeds.end());
  graph.phase = ir::Phase::Backward;
  const ir::Value scale = state_.scaler.begin(graph);
  ir::Values weights;
  for (const onnx::Weight* weight : state_.trained) weights.push_back(lowering.state_of(*weight));
  const auto origin = losses.back().node().origin;
  std::vector<ir::Value*> results;
  for (ir::Value& loss : losses) results.push_back(&loss);
  for (GradientPart& part : parts) {
    graph.phase = ir::Phase::Backward;
    for (ir::Seed& seed : part.seeds) seed.gradient = times(seed.gradient, scale);
    part.gradients = ir::differentiate(part.seeds, weights);
    for (ir::Value& gradient : part.gradients) results.push_back(&gradient);
  }
  std::vector<std::pair<ir::Value, ir::Value>> statistics = lowering.statistic_updates();
  for (auto& [state, updated] : statistics) results.push_back(&updated);
  narrow_all(state_.options.precision, results);

  graph.phase = ir::Phase::Update;
  graph.origin = origin;
  if (inputs_.purpose == Purpose::Step && !state_.scaler.is_automatic())
    check_finite(losses[0], "the loss");
  output_losses(losses, loss_weights);
  graph.set_origin("the loss scale");
  ir::Values checked{losses[0]};
  for (GradientPart& part : parts) {
    for (ir::Value& gradient : part.gradients) {
      if (gradient) checked.push_back(gradient = times(gradient, 1 / scale));
    }
  }
  const ir::Values tracked = state_.scaler.tracked(checked);
  const ir::Values& gradients = parts[0].gradients;
  if (inputs_.purpose == Purpose::Gradients) {
    for (size_t i = 0; i < state_.trained.size(); ++i)
      graph.output(gradients[i] ? gradients[i] : ir::full_like(weights[i], 0));
    return;
  }
  // After the loss, `checked` holds the gradients.
  const ir::Value nonzero =
      inputs_.seeks_gradient ? ir::count_large(graph, {checked.begin() + 1, checked.end()}, FLT_MIN)
                             : ir::Value();
  LossScaler::Counts counts;
  if (state_.scaler.is_active()) {
    for (const auto& [state, updated] : statistics) checked.push_back(updated);
    counts = state_.scaler.count(tracked, checked, state_.scaler.counts_after(state_.steps));
  }
  if (accumulates) {
    build_sums(parts, weights, counts);
    if (state_.scaler.is_active()) graph.commit_if = ir::equal(counts.not_finite, 0);
  } else {
    if (state_.scaler.is_active())
      graph.commit_if = state_.scaler.finish(counts, state_.scaler.counts_after(state_.steps));
    ir::Values probes;
    for (const auto& [state, updated] : statistics) probes.push_back(updated);
    build_update(weights, gradients, schedule, probes);
  }
  for (const auto& [state, updated] : statistics)
    graph.assign(state, ir::select(is_finite(updated), updated, state));
  if (nonzero) {
    const ir::Value seen = graph.state(inputs_.nonzero_gradients);
    graph.assign(seen, seen + nonzero);
  }
}

void StepBuilder::build_sums(const std::vector<GradientPart>& parts, const ir::Values& weights,
                             const LossScaler::Counts& counts) {
  const Tensor number(DType::Float64, {});
  for (const GradientPart& part : parts) {
    if (part.weight) state_.accumulator.add(part.name + "/weight", number, part.weight);
  }
  strategy_.accumulate_gradients(parts, weights);
  for (const auto& [member, name] : kCounts) {
    if (counts.*member) state_.accumulator.add(name, number, counts.*member);
  }
}

void StepBuilder::build_accumulated_update(ir::Value schedule) {
  ir::Graph& graph = schedule.graph();
  graph.phase = ir::Phase::Update;
  std::map<std::string, ir::Value> taken = strategy_.take_sums(graph);
  ir::Values weights(state_.trained.size()), gradients(state_.trained.size());
  for (size_t i = 0; i < state_.trained.size(); ++i) {
    if (const Tensor piece = strategy_.own_piece(i, state_.trained[i]->storage()); piece.defined())
      weights[i] = ir::widen(graph.state(piece));
  }
  for (size_t term = 0; term <= state_.objective.factors().size(); ++term) {
    const std::string part =
        term < state_.objective.factors().size() ? std::to_string(term) : "given";
    const ir::Value total = taken[part + "/weight"];
    for (size_t i = 0; i < state_.trained.size(); ++i) {
      ir::Value own = taken[gradient_key(part, *state_.trained[i])];
      if (own && total) own = times(own, 1 / divisor_for(total));
      if (own) gradients[i] = gradients[i] ? gradients[i] + own : own;
    }
  }
  if (state_.scaler.is_active()) {
    LossScaler::Counts counts;
    for (const auto& [member, name] : kCounts)
      counts.*member = taken[name] ? taken[name] : ir::scalar(graph, DType::Float64, 0);
    state_.scaler.begin(graph);
    graph.commit_if = state_.scaler.finish(counts, state_.scaler.counts_after(state_.steps));
  }
  build_update(weights, gradients, schedule);
}

ir::Value StepBuilder::rounding_noise(size_t index, ir::Value weight, ir::Value schedule) const {
  if ((state_.options.weights != "bf16" && state_.options.optimizer_state != "bf16") ||
      ir::is_skipped(weight.graph(), "stochastic-rounding"))
    return {};
  const ir::Value key = ir::pick(schedule, 0, 3) + crc_of(state_.trained[index]->name);
  return ir::random_uniform(ir::cast(key, DType::Int64), weight.shape());
}

void StepBuilder::build_update(const ir::Values& weights, ir::Values gradients, ir::Value schedule,
                               ir::Values probes) {
  ir::Graph& graph = schedule.graph();
  if (state_.options.clip_norm) {
    graph.set_origin("clipping");
    gradients = clipped(graph, gradients, *state_.options.clip_norm, [&](ir::Value squares) {
      squares = strategy_.sum_over_shards(squares, schedule);
      // Every replica must take part in that sum, even one that has nothing to update.
      if (!state_.scaler.is_active() || strategy_.is_sharded()) {
        check_finite(ir::sqrt(graph.commit_if ? ir::select(graph.commit_if, squares, 0) : squares),
                     "the norm of the gradients");
      }
      return ir::sqrt(squares);
    });
  }
  for (size_t i = 0; i < state_.trained.size(); ++i) {
    if (!gradients[i]) continue;
    graph.set_origin(fmt::format("weight \"{}\"", state_.trained[i]->name));
    // Depending on `commit_if` keeps the update from being scheduled before it is known whether the
    // step is skipped. Otherwise its results would have to be stored until then.
    const ir::Value gradient =
        graph.commit_if ? ir::select(graph.commit_if, gradients[i], 0) : gradients[i];
    const auto& [optimizer, own_lr, factor] = state_.optimizers[i];
    const ir::Value rate =
        own_lr ? ir::pick(schedule, 0, 1) * *own_lr : ir::pick(schedule, 0, 0) * factor;
    probes.push_back(assign_update(
        optimizer,
        {weights[i], gradient, rate, ir::pick(schedule, 0, 2), state_.optimizer_memory[i],
         state_.memory_type(weights[i].dtype()), rounding_noise(i, weights[i], schedule)}));
  }
  graph.set_origin("counting what is not finite");
  graph.output(graph.commit_if ? graph.commit_if : ir::scalar(graph, DType::Bool, 1));
  strategy_.count_nonfinite(ir::count_large(graph, probes, INFINITY));
}

}  // namespace

void check_finite(ir::Value x, const std::string& what) {
  const double largest = largest_finite(x.dtype());
  ir::check_within(x, -largest, largest, what + " is not finite: it is {}");
}

void build_step(Trainer::State& state, ir::Graph& graph, const ir::Values& inputs,
                const Watch& watch) {
  StepBuilder(state).build(graph, inputs, watch);
}

void build_accumulated_update(Trainer::State& state, ir::Value schedule) {
  StepBuilder(state).build_accumulated_update(schedule);
}

}  // namespace onnxgrad
