// Forward, loss, backward and update as one graph. Under accumulation, the update is another.
#include <algorithm>

#include "core/narrow.hpp"
#include "graph/builders.hpp"
#include "passes/loss_scaling.hpp"
#include "passes/precision.hpp"
#include "train/optimizers/update.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

void check_finite(ir::Value x, const std::string& what) {
  const double largest = largest_finite(x.dtype());
  ir::check_within(x, -largest, largest, what + " is not finite: it is {}");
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

/// What a loss's sum was divided by.
ir::Value divisor_for(ir::Value weight) { return ir::select(ir::equal(weight, 0), 1, weight); }

/// Lets `sum` replace a copy of `numbers` in each run. `varying` keeps constants from being folded.
ir::Value summed_by(const std::function<void(const Tensor&)>& sum, ir::Value numbers,
                    ir::Value varying) {
  const auto kernel = [sum](std::span<const Tensor> given, std::span<const Tensor> results) {
    results[0].copy_from(given[0]);
    sum(results[0]);
  };
  return numbers.graph().add(ir::Op::HostCall, {numbers, varying}, {numbers.type()},
                             std::make_shared<const ir::Host>(ir::Host{kernel}));
}

/// Adds the first two outputs, from the whole loss and each term's.
void report(const ir::Values& losses, const ir::Values& weights) {
  ir::Graph& graph = losses[0].graph();
  graph.output(losses[0]);
  ir::Values terms;
  for (size_t i = 0; i < weights.size(); ++i) {
    for (const ir::Value each : {losses[i + 1], weights[i]})
      terms.push_back(ir::cast(each, DType::Float64));
  }
  graph.output(terms.empty() ? losses[0] : ir::stack(terms, 0));
}

}  // namespace

bool Trainer::State::is_frozen(const onnx::NodeProto& node) const {
  if (!node.is("BatchNormalization")) return false;
  // One sample normalised by its own statistics is not what the export will compute.
  if (is_fitting && !has_old_defaults && feed_.samples() == 1) return true;
  bool has_parameters = false;
  for (const std::string& name : node.inputs) {
    const onnx::Weight* weight = model.weights.find(name);
    if (contains(trained, weight)) return false;
    has_parameters =
        has_parameters || (weight != nullptr && weight->kind == onnx::Weight::Parameter);
  }
  return has_parameters || options.lora ||
         !is_selected({node.name}, options.trainable, options.frozen);
}

void Trainer::State::build(ir::Graph& graph, const ir::Values& inputs,
                           const std::function<void(ir::Value)>& watch, bool watches_gradients) {
  const auto mode = purpose_ == Purpose::Evaluate ? onnx::Mode::Inference : onnx::Mode::Training;
  onnx::Lowering lowering(
      model.proto, model.weights, graph,
      {mode, inputs[key_slot_], [this](const onnx::NodeProto& node) { return is_frozen(node); },
       model.conv, scaler.proxies(), watches_gradients ? nullptr : watch,
       is_fitting ? most_momentum : 1, !has_old_defaults});
  feed_.lower(lowering, inputs, outputs_read());

  size_t slot = key_slot_ + 2;
  graph.phase = ir::Phase::Loss;
  std::vector<Score> scores;
  if (has_loss_) {
    for (size_t i = 0; watch && i < objective.keys().size(); ++i) {
      graph.set_origin(fmt::format("the batch's \"{}\"", objective.keys()[i]));
      watch(inputs[slot + i]);
    }
    const auto labels = [&](const std::string& key) {
      const auto place = std::ranges::find(objective.keys(), key) - objective.keys().begin();
      return all_labels.contains(key) ? all_labels.at(key) : feed_.tensors()[slot + place];
    };
    scores = objective.build(lowering, std::span(inputs).subspan(slot), feed_.samples(),
                             inputs[key_slot_], {labels, class_values_, has_old_defaults});
    slot += objective.keys().size();
  }
  ir::Values losses{ir::scalar(graph, DType::Float64, 0)}, weights;
  std::vector<Part> parts;
  for (size_t i = 0; i < scores.size(); ++i) {
    const ir::Value loss = losses.emplace_back(scores[i].loss);
    const double factor = objective.factors()[i];
    losses[0] = i == 0 && factor == 1 && scores.size() == 1
                    ? loss
                    : losses[0] + ir::cast(loss, DType::Float64) * factor;
    parts.push_back({std::to_string(i),
                     {{loss, ir::full_like(loss, factor)}},
                     weights.emplace_back(scores[i].weight),
                     divisor_for(scores[i].weight)});
  }
  if (watches_gradients) return watch_gradients(lowering, parts, watch);
  if (watch) return narrow_all(options.precision, {losses.data()});
  if (purpose_ == Purpose::Evaluate) {
    report(losses, weights);
    const auto judged =
        std::ranges::find_if(scores, [](const Score& score) { return bool(score.actual); });
    if (judged == scores.end()) return;
    graph.output(judged->predicted);
    return graph.output(judged->actual);
  }
  if (!output_gradients_->empty()) parts.push_back({"given", {}, {}});
  for (const auto& [name, unused] : *output_gradients_) {
    graph.set_origin(fmt::format("the gradient of \"{}\"", name));
    const ir::Seed& seed =
        parts.back().seeds.emplace_back(seed_for(name, lowering.value(name), inputs[slot++]));
    if (purpose_ == Purpose::Step) check_finite(seed.gradient, "an element");
  }
  build_backward(lowering, losses, weights, std::move(parts), inputs[key_slot_ + 1]);
}

void Trainer::State::build_backward(onnx::Lowering& lowering, ir::Values losses,
                                    const ir::Values& loss_weights, std::vector<Part> parts,
                                    ir::Value schedule) {
  ir::Graph& graph = schedule.graph();
  const bool accumulates = purpose_ == Purpose::Step && (options.accumulate > 1 || replication);
  if (replication && has_loss_) build_shares(parts, schedule);
  for (; !accumulates && parts.size() > 1; parts.pop_back())
    parts[0].seeds.insert(parts[0].seeds.end(), parts.back().seeds.begin(),
                          parts.back().seeds.end());
  graph.phase = ir::Phase::Backward;
  const ir::Value scale = scaler.begin(graph);
  ir::Values weights;
  for (const onnx::Weight* weight : trained) weights.push_back(lowering.state_of(*weight));
  const auto origin = losses.back().node().origin;
  std::vector<ir::Value*> results;
  for (ir::Value& loss : losses) results.push_back(&loss);
  for (Part& part : parts) {
    graph.phase = ir::Phase::Backward;
    for (ir::Seed& seed : part.seeds) seed.gradient = times(seed.gradient, scale);
    part.gradients = ir::differentiate(part.seeds, weights);
    for (ir::Value& gradient : part.gradients) results.push_back(&gradient);
  }
  std::vector<std::pair<ir::Value, ir::Value>> statistics = lowering.statistic_updates();
  for (auto& [state, updated] : statistics) results.push_back(&updated);
  narrow_all(options.precision, results);

  graph.phase = ir::Phase::Update;
  graph.origin = origin;
  if (purpose_ == Purpose::Step && !scaler.is_automatic()) check_finite(losses[0], "the loss");
  report(losses, loss_weights);
  graph.set_origin("the loss scale");
  ir::Values checked{losses[0]};
  for (Part& part : parts) {
    for (ir::Value& gradient : part.gradients) {
      if (gradient) checked.push_back(gradient = times(gradient, 1 / scale));
    }
  }
  const ir::Values tracked = scaler.tracked(checked);
  const ir::Values& gradients = parts[0].gradients;
  if (purpose_ == Purpose::Gradients) {
    for (size_t i = 0; i < trained.size(); ++i)
      graph.output(gradients[i] ? gradients[i] : ir::full_like(weights[i], 0));
    return;
  }
  LossScaler::Counts counts;
  if (scaler.is_active()) {
    for (const auto& [state, updated] : statistics) checked.push_back(updated);
    counts = scaler.count(tracked, checked, scaler.counts_after(steps));
  }
  if (accumulates) {
    build_sums(parts, weights, counts);
    if (scaler.is_active()) graph.commit_if = ir::equal(counts.not_finite, 0);
  } else {
    if (scaler.is_active()) graph.commit_if = scaler.finish(counts, scaler.counts_after(steps));
    ir::Values probes;
    for (const auto& [state, updated] : statistics) probes.push_back(updated);
    build_update(weights, gradients, schedule, probes);
  }
  for (const auto& [state, updated] : statistics)
    graph.assign(state, ir::select(is_finite(updated), updated, state));
}

ir::Value Trainer::State::Part::sum_for(size_t index) const {
  return factor ? times(gradients[index], factor) : gradients[index];
}

/// Each label then counts as it would in one process, and so the loss scale sees the same
/// gradients.
void Trainer::State::build_shares(std::vector<Part>& parts, ir::Value schedule) {
  schedule.graph().phase = ir::Phase::Update;  // Which runs as early as it can.
  ir::Values own;
  for (size_t term = 0; term < objective.factors().size(); ++term)
    own.push_back(ir::cast(parts[term].weight, DType::Float64));
  const ir::Value all =
      summed_by([this](const Tensor& weights) { weigh(weights); }, ir::stack(own, 0), schedule);
  for (size_t term = 0; term < own.size(); ++term) {
    Part& part = parts[term];
    part.factor = divisor_for(ir::pick(all, 0, static_cast<int64_t>(term)));
    part.seeds[0].gradient = times(part.seeds[0].gradient, divisor_for(own[term]) / part.factor);
  }
}

void Trainer::State::build_buckets(const std::vector<Part>& parts, const ir::Values& weights) {
  ir::Graph& graph = weights[0].graph();
  std::vector<double> reached(trained.size());
  for (const std::string& name : replication->parts()) {
    const auto part = std::ranges::find(parts, name, &Part::name);
    ir::Values states;
    for (size_t i = 0; i < trained.size(); ++i) {
      graph.set_origin(fmt::format("weight \"{}\"", trained[i]->name));
      const ir::Value state =
          states.emplace_back(graph.state(sums.at(gradient_key(name, *trained[i]))));
      ir::Value sum = pending > 0 ? state : ir::Value();
      if (part != parts.end() && part->gradients[i]) {
        const ir::Value own = ir::cast(part->sum_for(i), state.dtype());
        sum = sum ? sum + own : own;
        reached[i] = 1;
      }
      graph.assign(state, sum ? sum : ir::full_like(state, 0));
    }
    graph.set_origin("the replicas");
    replication->add_sends(name, states);
  }
  graph.output(graph.constant(Tensor::from({std::ssize(reached)}, reached)));
}

void Trainer::State::build_sums(const std::vector<Part>& parts, const ir::Values& weights,
                                const LossScaler::Counts& counts) {
  ir::Graph& graph = weights[0].graph();
  const Tensor number(DType::Float64, {});
  const auto add = [&](const std::string& name, const Tensor& like, ir::Value added) {
    Tensor& kept = sums[name];
    if (!kept.defined()) kept = zeros_like(like);
    const ir::Value state = graph.state(kept);
    graph.assign(state, state + ir::cast(added, state.dtype()));
  };
  for (const Part& part : parts) {
    if (part.weight) add(part.name + "/weight", number, part.weight);
    for (size_t i = 0; !replication && i < trained.size(); ++i) {
      if (!part.gradients[i]) continue;
      graph.set_origin(fmt::format("weight \"{}\"", trained[i]->name));
      add(gradient_key(part.name, *trained[i]), trained[i]->storage(), part.sum_for(i));
    }
  }
  if (replication) build_buckets(parts, weights);
  for (const auto& [member, name] : kCounts) {
    if (counts.*member) add(name, number, counts.*member);
  }
}

void Trainer::State::build_pending_update(ir::Graph& graph, ir::Value schedule) {
  graph.phase = ir::Phase::Update;
  std::map<std::string, ir::Value> taken;
  for (const auto& [name, tensor] : sums) {
    if (!replication || !is_gradient_key(name)) taken[name] = graph.state(tensor);
  }
  for (const auto& [name, state] : taken) graph.assign(state, ir::full_like(state, 0));
  ir::Values weights(trained.size()), gradients(trained.size());
  for (size_t i = 0; i < trained.size(); ++i) {
    const Tensor& storage = trained[i]->storage();
    const Tensor piece = replication ? replication->own_piece(i, storage) : storage;
    if (!piece.defined()) continue;
    weights[i] = graph.state(piece);
    if (!replication || replication->reached[i] == 0) continue;
    for (const std::string& part : replication->parts()) {
      const std::string key = gradient_key(part, *trained[i]);
      taken[key] = graph.state(replication->own_piece(i, sums.at(key)));
    }
  }
  for (size_t term = 0; term <= objective.factors().size(); ++term) {
    const std::string part = term < objective.factors().size() ? std::to_string(term) : "given";
    const ir::Value total = taken[part + "/weight"];
    for (size_t i = 0; i < trained.size(); ++i) {
      ir::Value own = taken[gradient_key(part, *trained[i])];
      if (own && total) own = times(own, 1 / divisor_for(total));
      if (own) gradients[i] = gradients[i] ? gradients[i] + own : own;
    }
  }
  if (scaler.is_active()) {
    LossScaler::Counts counts;
    for (const auto& [member, name] : kCounts)
      counts.*member = taken[name] ? taken[name] : ir::scalar(graph, DType::Float64, 0);
    scaler.begin(graph);
    graph.commit_if = scaler.finish(counts, scaler.counts_after(steps));
  }
  build_update(weights, gradients, schedule);
}

void Trainer::State::build_update(const ir::Values& weights, ir::Values gradients,
                                  ir::Value schedule, ir::Values probes) {
  ir::Graph& graph = schedule.graph();
  if (options.clip_norm) {
    graph.set_origin("clipping");
    gradients = clipped(graph, gradients, *options.clip_norm, [&](ir::Value squares) {
      const bool is_sharded = replication && replication->is_sharded();
      const auto sum = [this](const Tensor& own) { sum_over(*replicas, "clipping", own); };
      if (is_sharded) squares = summed_by(sum, squares, schedule);
      // Every replica must take part in that sum, even one that has nothing to update.
      if (!scaler.is_active() || is_sharded) {
        check_finite(ir::sqrt(graph.commit_if ? ir::select(graph.commit_if, squares, 0) : squares),
                     "the norm of the gradients");
      }
      return ir::sqrt(squares);
    });
  }
  for (size_t i = 0; i < trained.size(); ++i) {
    if (!gradients[i]) continue;
    graph.set_origin(fmt::format("weight \"{}\"", trained[i]->name));
    // No part of an update starts before it is known to hold, or its results would have to be kept.
    const ir::Value gradient =
        graph.commit_if ? ir::select(graph.commit_if, gradients[i], 0) : gradients[i];
    const auto& [optimizer, own_lr, factor] = optimizers_[i];
    const ir::Value rate =
        own_lr ? ir::pick(schedule, 0, 1) * *own_lr : ir::pick(schedule, 0, 0) * factor;
    probes.push_back(assign_update(
        optimizer, {weights[i], gradient, rate, ir::pick(schedule, 0, 2), optimizer_memory[i]}));
  }
  graph.set_origin("counting what is not finite");
  const ir::Value count = ir::count_large(graph, probes, INFINITY);
  graph.output(graph.commit_if ? ir::select(graph.commit_if, count, -1) : count);
}

}  // namespace onnxgrad
