// Building a trainer's graphs. A step is forward pass, loss, backward pass and update in one graph.
// Under accumulation it ends by adding to the accumulator, and the update is a second graph.
#pragma once

#include <functional>

#include "graph/graph.hpp"
#include "onnxgrad/trainer.hpp"

namespace onnxgrad {

/// The outputs of those graphs, by slot.
namespace result {
/// All have the whole loss, and then a pair for each of its terms: its mean, and what that is over.
constexpr size_t kLoss = 0, kTerms = 1;
/// An evaluation with classes: for each position, the class that was predicted, and its label.
constexpr size_t kPredicted = 2, kActual = 3;
/// Purpose::Gradients: one for each trained weight.
constexpr size_t kFirstGradient = 2;
/// A step that updates: whether it did so, and was not skipped by the loss scale. It is the first
/// output of a graph that only updates.
constexpr size_t kApplied = 2;
/// A step among replicas: for each trained weight, whether it got a gradient.
constexpr size_t kReached = 2;
}  // namespace result

/// From a pair of kTerms. Under label smoothing, labels of no weight still have a loss.
inline double sum_of_term(const double* term) { return term[0] * (term[1] == 0 ? 1 : term[1]); }

/// To find where a NaN first appears. With one of these, a graph shows it its values, and has no
/// outputs.
struct Watch {
  std::function<void(ir::Value)> see{};
  bool sees_gradients = false;  // And not each node's results.
};

/// For the run that `state.inputs` holds. `inputs` has one value for each tensor of its feed.
void build_step(Trainer::State& state, ir::Graph& graph, const ir::Values& inputs,
                const Watch& watch = {});
/// The update from what the accumulator holds, which it also empties.
void build_accumulated_update(Trainer::State& state, ir::Value schedule);

/// Fails the run unless `x`, which the message calls `what`, is finite.
void check_finite(ir::Value x, const std::string& what);

}  // namespace onnxgrad
