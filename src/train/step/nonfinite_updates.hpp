// Counts the updates in which some elements kept their old values, because the new ones were not
// finite.
//
// That is known only when an update has ended, and a GPU step returns long before. So the counts
// are state on the device. Reading them makes the host wait for the device, so it does that only
// when an answer depends on them.
#pragma once

#include "graph/builders.hpp"

namespace onnxgrad {

class NonfiniteUpdates {
 public:
  /// A run fails after so many in a row.
  static constexpr int64_t kMostInARow = 20;

  /// Adds the counting to an update's graph. `elements` is how many of those were not finite.
  void count_in_graph(ir::Value elements) const {
    ir::Graph& graph = elements.graph();
    const ir::Value total = graph.state(total_), in_a_row = graph.state(in_a_row_);
    graph.assign(total, ir::select(elements > 0, total + 1, total));
    graph.assign(in_a_row, ir::select(elements > 0, in_a_row + 1, 0));
  }
  /// The same on the host.
  void count(int64_t elements) const {
    *total_.data<int64_t>() += elements > 0 ? 1 : 0;
    *in_a_row_.data<int64_t>() = elements > 0 ? *in_a_row_.data<int64_t>() + 1 : 0;
  }
  /// Must be called after every update, whether it was counted in the graph or on the host.
  void note_update() { ++most_in_a_row_; }

  /// Reads the number of such updates, which waits for the device.
  int64_t total() {
    most_in_a_row_ = *in_a_row_.data<int64_t>();
    return last_total_ = *total_.data<int64_t>();
  }
  /// What `total` last gave, which is at most kMostInARow updates old.
  int64_t last_total() const { return last_total_; }
  /// It waits only if enough updates have passed since the last reading for the answer to be yes.
  bool has_too_many_in_a_row() {
    if (most_in_a_row_ >= kMostInARow) total();
    return most_in_a_row_ >= kMostInARow;
  }
  /// Sets the total to `count`, and the number in a row to 0.
  void reset(int64_t count) {
    *total_.data<int64_t>() = last_total_ = count;
    *in_a_row_.data<int64_t>() = most_in_a_row_ = 0;
  }

 private:
  Tensor total_ = Tensor::zeros(DType::Int64, {}), in_a_row_ = Tensor::zeros(DType::Int64, {});
  int64_t last_total_ = 0, most_in_a_row_ = 0;  // The second is an upper bound on `in_a_row_`.
};

}  // namespace onnxgrad
