// Gather and scatter along one axis. An index out of range is clamped, since reporting it is the
// job of a Check primitive.
#include <cstring>

#include "core/convert.hpp"
#include "core/thread_pool.hpp"
#include "cpu/expression/lanes.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::View;

/// With table[outer, length, inner], picked[outer, count, inner] and indices[count]:
///   gather:   picked[o, i, :] = table[o, indices[i], :]
///   scatter:  table[o, indices[i], :] = combine(table[o, indices[i], :], picked[o, i, :])
/// An "entry" is `inner` elements of the table, and a "row" is `inner` elements of `picked`.
class Indexing : public Kernel {
 public:
  explicit Indexing(const KernelSpec& spec)
      : simd_(spec.simd),
        gathers_(spec.launch.op == ir::Op::Gather),
        along_(std::get<ir::Along>(spec.launch.attributes)),
        table_(gathers_ ? spec.launch.inputs[0] : spec.launch.outputs[0]),
        indices_(spec.launch.inputs[gathers_ ? 1 : 0]),
        picked_(gathers_ ? spec.launch.outputs[0] : spec.launch.inputs[1]),
        outer_(element_count(std::span(table_.shape).first(along_.axis))),
        length_(table_.shape[along_.axis]),
        inner_(element_count(std::span(table_.shape).subspan(along_.axis + 1))),
        count_(indices_.size()),
        size_(size_of(table_.dtype)),
        workers_(
            workers_for(static_cast<double>(outer_ * count_ * (16 + inner_)) / 4, spec.workers)),
        accumulate_(accumulator(simd_, along_.combiner, lane_of(table_.dtype))) {}

  void run(const Frame& frame) override {
    // All of a scatter's updates to one entry run on one thread, in index order. With long rows, it
    // pays to cut the table's entries into `parts`: each task scans all the indices, and applies
    // those that fall in its part.
    const int64_t task_rows = round_up(ceil_div(8192, inner_), gathers_ ? 1 : count_);
    const int64_t parts = gathers_ || inner_ < 32 ? 1 : ceil_div(workers_, outer_);
    const Range all{0, outer_ * count_};
    const bool adds_few = table_.dtype == DType::Float32 && along_.combiner == ir::Combiner::Sum &&
                          inner_ < simd_.lanes;
    parallel_for(ceil_div(all.count, task_rows) * parts, workers_, [&](int64_t task, int) {
      const auto each = [&](const auto& visit) {
        each_row(frame, all.piece(task / parts, task_rows),
                 Range{0, length_}.piece(task % parts, ceil_div(length_, parts)), visit);
      };
      if (gathers_ && inner_ * size_ == 4) {
        each([](void* entry, void* row) { std::memcpy(row, entry, 4); });
      } else if (gathers_) {
        each([&](void* entry, void* row) { std::memcpy(row, entry, inner_ * size_); });
      } else if (adds_few) {
        each([count = inner_](void* entry, void* row) {
          for (int64_t i = 0; i < count; ++i)
            static_cast<float*>(entry)[i] += static_cast<float*>(row)[i];
        });
      } else {
        each([&](void* entry, void* row) { combine(entry, row); });
      }
    });
  }

 private:
  /// Calls `visit(entry, row)` for each of `rows` whose index lies in `entries`.
  template <class Visit>
  void each_row(const Frame& frame, Range rows, Range entries, const Visit& visit) const {
    const auto* indices = frame.at<int64_t>(indices_);
    const size_t row_bytes = inner_ * size_;
    void* table = advance(frame.at(table_), rows.first / count_ * length_, row_bytes);
    void* row = advance(frame.at(picked_), rows.first, row_bytes);
    for (int64_t done = 0, i = rows.first % count_; done < rows.count; ++done) {
      const int64_t entry = std::clamp<int64_t>(indices[i], 0, length_ - 1);
      if (entry >= entries.first && entry < entries.end())
        visit(advance(table, entry, row_bytes), row);
      row = advance(row, 1, row_bytes);
      if (++i < count_) continue;
      i = 0;
      table = advance(table, length_, row_bytes);
    }
  }

  void combine(void* entry, const void* row) const {
    const DType dtype = table_.dtype;
    if (along_.combiner == ir::Combiner::Replace) {
      std::memcpy(entry, row, inner_ * size_);
    } else if (lane_of(dtype) == dtype) {
      accumulate_(entry, row, {1, inner_, 0, 1});
    } else {
      const Block one{1, 1, 0, 1};
      for (int64_t i = 0; i < inner_; ++i) {
        alignas(8) std::array<std::byte, 8> total, term;
        load_lanes(simd_, dtype, advance(entry, i, size_), one, total.data());
        load_lanes(simd_, dtype, advance(row, i, size_), one, term.data());
        accumulate_(total.data(), term.data(), one);
        store_lanes(simd_, total.data(), one, dtype, advance(entry, i, size_));
      }
    }
  }

  const Simd& simd_;
  bool gathers_;
  ir::Along along_;
  const View &table_, &indices_, &picked_;
  int64_t outer_, length_, inner_, count_;
  size_t size_;  // Of one element, in bytes.
  int workers_;
  Accumulate accumulate_;
};

}  // namespace

std::unique_ptr<Kernel> indexing_kernel(const KernelSpec& spec) {
  return std::make_unique<Indexing>(spec);
}

}  // namespace onnxgrad::cpu
