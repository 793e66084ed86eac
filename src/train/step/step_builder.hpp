// Building a trainer's graphs. A step is forward pass, loss, backward pass and update in one graph.
// Under accumulation it ends by adding to the accumulator, and the update is a second graph.
#pragma once

#include <functional>

#include "graph/graph.hpp"
#include "onnxgrad/trainer.hpp"

namespace onnxgrad {

/// The outputs of those graphs, by slot.
namespace result {
/// Every graph outputs the total loss, and then a pair for each of its terms: the term's mean, and
/// that mean's denominator.
constexpr size_t kLoss = 0, kTerms = 1;
/// An evaluation with classes: for each position, the class that was predicted, and its label.
constexpr size_t kPredicted = 2, kActual = 3;
/// Then each sample's loss, and all that the task observes.
constexpr size_t kOfSamples = 4, kObserved = 5;
/// Purpose::Gradients: one for each trained weight.
constexpr size_t kFirstGradient = 2;
/// A step that updates: whether it did so, and was not skipped by the loss scale. It is the first
/// output of a graph that only updates.
constexpr size_t kApplied = 2;
/// A step among replicas: for each trained weight, whether it got a gradient.
constexpr size_t kReached = 2;
}  // namespace result

/// A term's sum, from its pair in kTerms. A denominator of 0 counts as 1, since under label
/// smoothing labels of zero weight still have a loss.
inline double sum_of_term(const double* term) { return term[0] * (term[1] == 0 ? 1 : term[1]); }

/// A hook for finding where a NaN first appears. A graph that is built with one calls `see` on its
/// values, and has no outputs.
struct Watch {
  std::function<void(ir::Value)> see{};
  bool sees_gradients = false;  // Watch the gradients instead of each node's results.
};

/// Builds the graph for the run that `state.inputs` holds. `inputs` has one value for each tensor
/// of its feed.
void build_step(Trainer::State& state, ir::Graph& graph, const ir::Values& inputs,
                const Watch& watch = {});
/// The update from what the accumulator holds, which it also empties.
void build_accumulated_update(Trainer::State& state, ir::Value schedule);

/// Fails the run unless `x`, which the message calls `what`, is finite.
void check_finite(ir::Value x, const std::string& what);

}  // namespace onnxgrad
