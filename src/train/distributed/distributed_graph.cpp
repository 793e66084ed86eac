// The parts of a step's graph that exist only among replicas: the all-reduce of label counts, and
// the writes and sends of the gradient buckets.
#include "graph/builders.hpp"
#include "train/distributed/distributed.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

/// Adds a host call that copies `numbers`, and has `sum` all-reduce the copy in place. `varying` is
/// any value that is not constant, and keeps the call from being constant-folded.
ir::Value summed_by(const std::function<void(const Tensor&)>& sum, ir::Value numbers,
                    ir::Value varying) {
  const auto kernel = [sum](std::span<const Tensor> given, std::span<const Tensor> results) {
    results[0].copy_from(given[0]);
    sum(results[0]);
  };
  return numbers.graph().add(ir::Op::HostCall, {numbers, varying}, {numbers.type()},
                             std::make_shared<const ir::Host>(ir::Host{kernel}));
}

}  // namespace

/// Rescales each term's seed from a mean over this replica's labels to one over all replicas'
/// labels. Each label then counts as it would in one process, so the loss scale sees the same
/// gradients.
void Distributed::weigh_parts(std::vector<GradientPart>& parts, ir::Value schedule) {
  schedule.graph().phase = ir::Phase::Update;  // This phase is scheduled as early as it can be.
  ir::Values own;
  for (size_t term = 0; term < state_.objective.factors().size(); ++term)
    own.push_back(ir::cast(parts[term].weight, DType::Float64));
  const ir::Value all =
      summed_by([this](const Tensor& weights) { weigh(weights); }, ir::stack(own, 0), schedule);
  for (size_t term = 0; term < own.size(); ++term) {
    GradientPart& part = parts[term];
    part.factor = divisor_for(ir::pick(all, 0, static_cast<int64_t>(term)));
    part.seeds[0].gradient = times(part.seeds[0].gradient, divisor_for(own[term]) / part.factor);
  }
}

void Distributed::accumulate_gradients(const std::vector<GradientPart>& parts,
                                       const ir::Values& weights) {
  ir::Graph& graph = weights[0].graph();
  std::vector<double> reached(state_.trained.size());
  for (const std::string& name : replication_->parts()) {
    const auto part = std::ranges::find(parts, name, &GradientPart::name);
    ir::Values states;
    for (size_t i = 0; i < state_.trained.size(); ++i) {
      graph.set_origin(fmt::format("weight \"{}\"", state_.trained[i]->name));
      const ir::Value state = states.emplace_back(
          graph.state(state_.accumulator.sums.at(gradient_key(name, *state_.trained[i]))));
      ir::Value sum = state_.accumulator.pending > 0 ? state : ir::Value();
      if (part != parts.end() && part->gradients[i]) {
        const ir::Value own = ir::cast(part->sum_for(i), state.dtype());
        sum = sum ? sum + own : own;
        reached[i] = 1;
      }
      graph.assign(state, sum ? sum : ir::full_like(state, 0));
    }
    graph.set_origin("the replicas");
    replication_->add_sends(name, states);
  }
  graph.output(graph.constant(Tensor::from({std::ssize(reached)}, reached)));
}

std::map<std::string, ir::Value> Distributed::take_sums(ir::Graph& graph) {
  std::map<std::string, ir::Value> taken = Strategy::take_sums(graph);
  for (size_t i = 0; i < state_.trained.size(); ++i) {
    for (const std::string& part : replication_->parts()) {
      const std::string key = gradient_key(part, *state_.trained[i]);
      const Tensor piece = own_piece(i, state_.accumulator.sums.at(key));
      if (replication_->reached[i] != 0 && piece.defined()) taken[key] = graph.state(piece);
    }
  }
  return taken;
}

ir::Value Distributed::sum_over_shards(ir::Value number, ir::Value schedule) {
  const auto add_up = [this](const Tensor& own) { sum_over(replicas_, "clipping", own); };
  return is_sharded() ? summed_by(add_up, number, schedule) : number;
}

}  // namespace onnxgrad
