// The interpreter's loop over tiles, and the partial results of reductions.
#include "cpu/expression/runner.hpp"

#include <cstring>

#include "core/convert.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::View;
using Source = TileProgram::Source;

/// `each_block` of view_walk.hpp for several runs. They become a single block if the view allows.
template <class Visit>
void each_block(const View& view, const Runs& runs, const Visit& visit) {
  if (runs.rows == 1) return each_block(view, runs.row(0), visit);
  const int64_t stride = view.strides.back();
  if (view.shape.size() == 1) {
    return visit(runs.first * stride, 0, Block{runs.rows, runs.count, runs.pitch * stride, stride});
  }
  if (const int64_t width = view.shape[1]; view.shape.size() == 2 && runs.pitch % width == 0) {
    if (const std::optional<int64_t> offset = offset_of_run(view, runs.row(0))) {
      return visit(*offset, 0,
                   Block{runs.rows, runs.count, runs.pitch / width * view.strides[0], stride});
    }
  }
  for (int64_t row = 0; row < runs.rows; ++row) {
    each_block(view, runs.row(row), [&](int64_t offset, int64_t done, const Block& block) {
      visit(offset, row * runs.count + done, block);
    });
  }
}

/// Materializes a view of the iota buffer, in which each element is its own offset.
void write_indices(const View& view, const Runs& tile, int64_t* indices) {
  each_block(view, tile, [&](int64_t offset, int64_t done, const Block block) {
    int64_t* index = indices + done;
    for (int64_t row = 0; row < block.rows; ++row, index += block.columns) {
      int64_t value = view.offset + offset + row * block.row_stride;
      for (int64_t i = 0; i < block.columns; ++i, value += block.column_stride) index[i] = value;
    }
  });
}

}  // namespace

int64_t ExpressionRunner::reduction_span(const View& target) {
  return target.strides[0] == 0 ? target.size() : target.size() / target.shape[0];
}

ExpressionRunner::ExpressionRunner(const KernelSpec& spec, Kernel& owner, int64_t parts,
                                   int64_t part_length)
    : simd_(spec.simd),
      expression_(spec.launch.expression),
      parts_(parts),
      program_(spec, owner),
      jit_(JitLoop::compile(spec, owner)),
      bases_(owner.worker_bytes, static_cast<int64_t>(program_.bases)),
      own_totals_(owner.worker_bytes, std::ssize(program_.reductions)) {
  for (const TileProgram::Reduction& reduction : program_.reductions) {
    const View& view = reduction.store->view;
    const int64_t results = round_up(view.distinct_size(), kMostLanes);
    const bool apart = parts_ == 1 || (part_length != 0 && part_length % reduction_span(view) == 0);
    const bool direct = apart && view.dtype == lane_of(view.dtype);
    const int64_t count = direct ? 0 : results * (apart ? 1 : parts_);
    totals_.push_back({{owner.shared_bytes, count * static_cast<int64_t>(lane_size(view.dtype))},
                       apart ? 0 : results,
                       direct});
  }
  walks_.reserve(program_.sources.size() + program_.stores.size());
  const auto add_table = [&](const View& view) {
    if (std::optional<OffsetTable> table = OffsetTable::of(view)) tables_.push_back(*table);
  };
  std::ranges::for_each(expression_.loads, add_table);
  for (const ir::Store& store : expression_.stores) {
    if (!store.reduces() || store.view.strides.back() != 0) add_table(store.view);
  }
}

inline const OffsetTable* ExpressionRunner::table_of(const View& view) const {
  const auto found = std::ranges::find(tables_, &view, &OffsetTable::view);
  return found != tables_.end() ? &*found : nullptr;
}

std::byte* ExpressionRunner::totals_of(const Frame& frame, size_t reduction) const {
  return totals_[reduction].direct ? frame.at(program_.reductions[reduction].store->view)
                                   : totals_[reduction].copy.in(frame.shared_scratch);
}

float* ExpressionRunner::direct_target(const Frame& frame) const {
  if (!expression_.only_stores_product()) return nullptr;
  const View& view = expression_.stores[0].view;
  return view.dtype == DType::Float32 && !(jit_ && jit_->streams(view)) ? frame.at<float>(view)
                                                                        : nullptr;
}

void ExpressionRunner::begin(const Frame& frame) {
  if (jit_) jit_->begin(frame);
  for (const Source& source : program_.sources) {
    if (source.kind != Source::Repeating) continue;
    const View& view = *source.view;
    std::byte* values = source.repeated.in(frame.shared_scratch);
    if (source.period == 1) {
      load_lanes(simd_, view.dtype, frame.at(view), {1, std::min(kGroup, expression_.size), 0, 0},
                 values);
    } else {
      fetch(frame, view, {0, std::min(source.period + kTile, expression_.size)}, values);
    }
  }
  for (TileProgram::Target& target : program_.targets) {
    target.direct = std::ranges::none_of(target.still_read, [&](int buffer) {
      return frame.buffers[buffer] == frame.buffers[target.view->buffer];
    });
  }
  list_walks(frame);
  for (const auto& [base, view] : program_.overflow_counts) *frame.at<int64_t>(*view) = 0;
  for (size_t i = 0; i < totals_.size(); ++i) {
    const ir::Store& store = *program_.reductions[i].store;
    fill_neutral(
        store.combiner, lane_of(store.view.dtype), totals_of(frame, i),
        totals_[i].spacing != 0 ? totals_[i].spacing * parts_ : store.view.distinct_size());
  }
}

void ExpressionRunner::list_walks(const Frame& frame) {
  walks_.clear();
  const auto add = [&](const View& view, Prefetcher::Use use) {
    walks_.push_back({frame.at(view), static_cast<int64_t>(size_of(view.dtype)), use});
  };
  const auto is_walked = [](const View& view) {
    return view.is_plain() && view.buffer != ir::kIotaBuffer;
  };
  for (const Source& source : program_.sources) {
    if (source.kind != Source::Load || !is_walked(*source.view)) continue;
    const bool is_replaced = std::ranges::any_of(program_.stores, [&](const auto& store) {
      const auto& [place, target] = store;
      return is_walked(*target) && frame.at(*target) == frame.at(*source.view);
    });
    if (!is_replaced) add(*source.view, Prefetcher::Read);
  }
  for (const auto& [place, view] : program_.stores) {
    if (is_walked(*view) && !(jit_ && jit_->streams(*view))) add(*view, Prefetcher::Write);
  }
}

void ExpressionRunner::prefetch(const Runs& indices, Prefetcher& prefetcher) const {
  for (const auto& [start, size, use] : walks_) {
    prefetcher.add(start + indices.first * size, indices.count * size, indices.rows,
                   indices.pitch * size, use);
  }
}

/// Copies the elements of `view` at `indices` to `values`, contiguous and in their lane type.
void ExpressionRunner::fetch(const Frame& frame, const View& view, const Runs& indices,
                             std::byte* values) const {
  const size_t size = size_of(view.dtype);
  const size_t lane = lane_size(view.dtype);
  const std::byte* source = frame.at(view);
  if (const OffsetTable* table = table_of(view)) return table->load(simd_, source, indices, values);
  for (int64_t row = 0, done = 0; !view.picks.empty() && row < indices.rows; ++row) {
    for (Range left = indices.row(row); left.count > 0;) {
      const int64_t count = std::min(left.count, view.shape[1] - left.first % view.shape[1]);
      load_lanes(simd_, view.dtype, advance(source, picked_offset(frame, view, left.first), size),
                 {1, count, 0, 1}, values + done * lane);
      left = {left.first + count, left.count - count};
      done += count;
    }
  }
  if (!view.picks.empty()) return;
  each_block(view, indices, [&](int64_t offset, int64_t done, const Block& block) {
    load_lanes(simd_, view.dtype, advance(source, offset, size), block, values + done * lane);
  });
}

/// The tile's address in `view`, if it can be used in place: it must be contiguous, of its lane
/// type, and whole vectors. Otherwise null.
inline void* ExpressionRunner::in_memory(const Frame& frame, const View& view,
                                         const Runs& tile) const {
  if (tile.rows > 1 || view.strides.back() != 1 || view.dtype != lane_of(view.dtype) ||
      (tile.count & (simd_.lanes - 1)) != 0) {
    return nullptr;
  }
  const std::optional<int64_t> offset =
      view.shape.size() == 1 ? tile.first : offset_of_run(view, tile.row(0));
  if (!offset) return nullptr;
  return advance(frame.at(view),
                 view.picks.empty() ? *offset : picked_offset(frame, view, tile.first),
                 size_of(view.dtype));
}

/// A source's elements for this tile: in place if possible, and otherwise copied to scratch.
inline Argument ExpressionRunner::find(const Frame& frame, const Source& source, const Runs& tile,
                                       std::byte* scratch) const {
  const View& view = *source.view;
  if (source.kind == Source::Repeating && tile.rows == 1) {
    return {advance(source.repeated.in(frame.shared_scratch), tile.first % source.period,
                    lane_size(view.dtype)),
            kEvery};
  }
  std::byte* const copy = source.copy.in(scratch);
  if (source.kind == Source::Index) {
    write_indices(view, tile, reinterpret_cast<int64_t*>(copy));
    return {copy, kEvery};
  }
  if (const void* start = in_memory(frame, view, tile)) return {start, kEvery};
  if (view.strides.back() == 0 && tile.rows == 1) {
    if (const std::optional<int64_t> offset = offset_of_run(view, tile.row(0))) {
      load_lanes(simd_, view.dtype, advance(frame.at(view), *offset, size_of(view.dtype)),
                 {1, std::min(kGroup, round_up(tile.count, kMostLanes)), 0, 0}, copy);
      return {copy, 0};
    }
  }
  fetch(frame, view, tile, copy);
  return {copy, kEvery};
}

inline void ExpressionRunner::act(const TileProgram::Action& action, const Argument* bases,
                                  int64_t count) const {
  if (!action.instructions.empty())
    return simd_.run_register_program(action.instructions, bases, count);
  const auto& [a, b, c] = action.operands;
  const std::array operands{a.in(bases), b.in(bases), c.in(bases)};
  void* const result = const_cast<void*>(action.result.in(bases).data);
  if (action.function != nullptr) return action.function(result, operands.data(), count);
  alignas(kAlignment) std::array<std::byte, kTile * sizeof(int32_t)> stored;
  const int64_t stride = operands[0].mask == 0 ? 0 : 1;
  store_lanes(simd_, operands[0].data, {1, stride == 0 ? 1 : count, 0, 1}, action.via,
              stored.data());
  load_lanes(simd_, action.via, stored.data(), {1, count, 0, stride}, result);
}

/// Does the tile's reductions and stores.
inline void ExpressionRunner::write(const Frame& frame, std::byte* scratch, const Runs& tile,
                                    const Argument* bases) const {
  for (size_t i = 0; i < totals_.size(); ++i) {
    const TileProgram::Reduction& reduction = program_.reductions[i];
    const View& view = reduction.store->view;
    const size_t size = lane_size(view.dtype);
    void* totals = own_totals_.in(scratch)[i];
    const void* terms = reduction.terms.in(bases).data;
    if (const OffsetTable* table = table_of(view);
        table != nullptr && reduction.accumulate == simd_.sum_floats) {
      table->add(static_cast<const float*>(terms), tile, static_cast<float*>(totals));
      continue;
    }
    each_block(view, tile, [&](int64_t offset, int64_t before, const Block& block) {
      reduction.accumulate(advance(totals, offset, size),
                           advance(terms, before, reduction.term_size), block);
    });
  }
  for (const auto& [place, target] : program_.stores) {
    const View& view = *target;
    const void* source = place.in(bases).data;
    if (view.buffer == ir::kIotaBuffer) {
      simd_.store_run(static_cast<const float*>(source), tile.size(), DType::Float32,
                      const_cast<void*>(bases[TileProgram::Product].data));
      continue;
    }
    if (source == in_memory(frame, view, tile)) continue;  // It was computed there.
    if (const OffsetTable* table = table_of(view)) {
      table->store(simd_, source, tile, frame.at(view));
      continue;
    }
    each_block(view, tile, [&](int64_t offset, int64_t before, const Block& block) {
      store_lanes(simd_, advance(source, before, lane_size(view.dtype)), block, view.dtype,
                  advance(frame.at(view), offset, size_of(view.dtype)));
    });
  }
}

inline void ExpressionRunner::run_tile(const Frame& frame, std::byte* scratch,
                                       const Runs& tile) const {
  Argument* const bases = bases_.in(scratch);
  for (const Source& source : program_.sources) {
    if (source.base >= TileProgram::FirstFree)
      bases[source.base] = find(frame, source, tile, scratch);
  }
  for (const TileProgram::Target& target : program_.targets) {
    void* const start = target.direct ? in_memory(frame, *target.view, tile) : nullptr;
    bases[target.base] = {start != nullptr ? start : target.copy.in(scratch), kEvery};
  }
  for (const TileProgram::Action& action : program_.actions) act(action, bases, tile.size());
  write(frame, scratch, tile, bases);
}

void ExpressionRunner::run(const Frame& frame, int worker, int64_t part, Runs indices,
                           const float* product) const {
  std::byte* const scratch = frame.scratch_of(worker);
  if (indices.pitch == indices.count) indices = {indices.first, indices.size()};
  void** const totals = own_totals_.in(scratch);
  for (size_t i = 0; i < totals_.size(); ++i) {
    totals[i] = advance(totals_of(frame, i), part * totals_[i].spacing,
                        lane_size(program_.reductions[i].store->view.dtype));
  }
  if (jit_) {
    const int64_t done = jit_->run({frame, scratch, totals}, indices, product);
    if (done == indices.count) return;
    indices = {indices.first + done, indices.count - done, indices.rows, indices.pitch};
    if (product != nullptr) product += done;
  }
  Argument* const bases = bases_.in(scratch);
  bases[TileProgram::WorkerGroup] = {scratch, 0};
  bases[TileProgram::WorkerTile] = {scratch, kEvery};
  bases[TileProgram::SharedGroup] = {frame.shared_scratch, 0};
  for (const auto& [base, view] : program_.overflow_counts) bases[base] = {frame.at(*view), 0};
  // Several short rows are gathered into one tile, which costs less than a tile for each.
  const int64_t together = indices.count < kGroup ? kTile / std::max<int64_t>(indices.count, 1) : 1;
  for (int64_t row = 0; row < indices.rows; row += together) {
    for (int64_t done = 0; done < indices.count; done += kTile) {
      if (product != nullptr)
        bases[TileProgram::Product] = {product + row * indices.count + done, kEvery};
      run_tile(frame, scratch,
               {indices.row(row).first + done, std::min(indices.count - done, kTile),
                std::min(indices.rows - row, together), indices.pitch});
    }
  }
}

void ExpressionRunner::take(const Frame& frame, int worker, int64_t part, const Runs& indices,
                            float* product, int64_t pitch) const {
  if (float* direct = direct_target(frame); direct != nullptr) {
    return simd_.load_block(DType::Float32, product, {indices.rows, indices.count, pitch, 1},
                            direct + indices.first, indices.pitch);
  }
  for (int64_t row = 1; pitch != indices.count && row < indices.rows; ++row)
    std::memmove(product + row * indices.count, product + row * pitch,
                 indices.count * sizeof(float));
  run(frame, worker, part, indices, product);
}

void ExpressionRunner::finish(const Frame& frame) const {
  for (size_t i = 0; i < totals_.size(); ++i) {
    if (totals_[i].direct) continue;
    const ir::Store& store = *program_.reductions[i].store;
    const DType lane = lane_of(store.view.dtype);
    std::byte* totals = totals_of(frame, i);
    if (const int64_t spacing = totals_[i].spacing; spacing != 0) {
      accumulator(simd_, store.combiner, lane)(totals, advance(totals, spacing, size_of(lane)),
                                               {parts_ - 1, spacing, 0, 1});
    }
    store_lanes(simd_, totals, {1, store.view.distinct_size(), 0, 1}, store.view.dtype,
                frame.at(store.view));
  }
}

}  // namespace onnxgrad::cpu
