// From instructions to operations on registers, and the loop over tiles.
#include "cpu/interpreter.hpp"

#include <cstring>
#include <numeric>

#include "core/convert.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Instruction;
using ir::ScalarOp;
using ir::View;

constexpr int64_t kTile = 512;
constexpr int64_t kLongestPeriod = 1024;
constexpr size_t kEvery = ~size_t{0};

size_t lane_size(DType dtype) { return size_of(lane_of(dtype)); }

}  // namespace

int64_t Interpreter::reduction_span(const View& target) {
  return target.strides[0] == 0 ? target.size() : target.size() / target.shape[0];
}

int64_t Interpreter::reduction_results(const View& target) {
  int64_t count = 1;
  for (size_t axis = 0; axis < target.shape.size(); ++axis) {
    if (target.strides[axis] != 0) count *= target.shape[axis];
  }
  return count;
}

Interpreter::Interpreter(const Setting& setting, Kernel& owner, int64_t parts, int64_t part_length)
    : simd_(setting.simd), expression_(setting.step.expression), parts_(parts) {
  std::vector<int> values;
  for (const Instruction& instruction : expression_.code) {
    if (instruction.kind == Instruction::Product) {
      values.push_back(emit({Kind::Product, DType::Float32}));
    } else if (instruction.kind == Instruction::Load) {
      values.push_back(emit_load(setting, expression_.loads[instruction.operands[0]]));
    } else {
      values.push_back(emit_apply(instruction, values));
    }
    for (const ir::Store& store : expression_.stores) {
      if (store.value + 1 == std::ssize(values)) emit_store(store, values.back());
    }
  }
  for (const auto& [value, view] : stores_) {
    operations_[value].last_use = static_cast<int>(operations_.size());
  }
  assign_registers(owner);
  assign_shared(owner, part_length);
}

int Interpreter::emit(const Operation& operation) {
  const auto index = static_cast<int>(operations_.size());
  for (const int operand : operation.operands) {
    if (operand >= 0) operations_[operand].last_use = index;
  }
  operations_.push_back(operation);
  return operations_.back().last_use = index;
}

int Interpreter::emit_load(const Setting& setting, const View& view) {
  Operation operation{.kind = Kind::Load, .dtype = view.dtype, .view = &view};
  const int64_t period = view.size() / view.shape[0];
  if (setting.schedule.buffers[view.buffer].kind == ir::Buffer::Iota) {
    operation.kind = Kind::Index;
  } else if (view.strides[0] == 0 && period <= kLongestPeriod) {
    operation.kind = Kind::Repeating;
    operation.period = period;
  }
  operation.in_memory = lane_of(view.dtype) == view.dtype;
  return emit(operation);
}

int Interpreter::emit_apply(const Instruction& instruction, const std::vector<int>& values) {
  Operation operation{Kind::Apply, instruction.dtype};
  DType lane = DType::Undefined;
  for (int i = 0; i < ir::info(instruction.op).operands; ++i) {
    operation.operands[i] = values[instruction.operands[i]];
    lane = lane_of(operations_[operation.operands[i]].dtype);
  }
  const bool casts = instruction.op == ScalarOp::Cast;
  operation.function = casts ? conversion(simd_, lane, instruction.dtype)
                             : tile_function(simd_, instruction.op, lane);
  const int value = operation.function != nullptr ? emit(operation) : operation.operands[0];
  // Short integers wrap after each operation. Narrow floats are rounded only by a cast or a store.
  const bool wraps = is_integer(instruction.dtype) && size_of(instruction.dtype) < 8;
  if (!wraps && !(casts && is_narrow(instruction.dtype))) return value;
  return emit({Kind::Narrow, instruction.dtype, {value, -1, -1}});
}

void Interpreter::emit_store(const ir::Store& store, int value) {
  const DType lane = lane_of(store.view.dtype);
  const Operation& source = operations_[value];
  // What was loaded may be a single vector, or lie in memory that another store is to overwrite.
  const bool loaded =
      source.kind == Kind::Load || source.kind == Kind::Index || source.kind == Kind::Repeating;
  if (loaded && (!store.reduces() || source.view->repeats())) {
    value = emit({Kind::Apply, lane, {value, -1, -1}, tile_function(simd_, ScalarOp::Cast, lane)});
  }
  if (store.reduces()) {
    emit({.kind = Kind::Reduce,
          .dtype = lane,
          .operands = {value, -1, -1},
          .view = &store.view,
          .combiner = store.combiner,
          .accumulate = accumulator(simd_, store.combiner, lane)});
    return;
  }
  Operation& stored = operations_[value];
  if (stored.kind == Kind::Apply && stored.view == nullptr && store.view.dtype == lane) {
    stored.view = &store.view;
  }
  stores_.emplace_back(value, &store.view);
}

void Interpreter::assign_registers(Kernel& owner) {
  values_ = {owner.worker_bytes, std::ssize(operations_)};
  std::array<std::vector<Scratch<std::byte>>, 2> unused;  // Of 4 and of 8 bytes a lane.
  const auto has_register = [](const Operation& operation) {
    return operation.kind != Kind::Product && operation.kind != Kind::Repeating &&
           operation.kind != Kind::Reduce;
  };
  for (int index = 0; index < std::ssize(operations_); ++index) {
    Operation& operation = operations_[index];
    if (has_register(operation)) {
      auto& pool = unused[lane_size(operation.dtype) / 8];
      if (pool.empty()) pool.emplace_back(owner.worker_bytes, kTile * lane_size(operation.dtype));
      operation.place = pool.back();
      pool.pop_back();
    }
    for (const Operation& earlier : std::span(operations_).first(index + 1)) {
      if (earlier.last_use == index && has_register(earlier)) {
        unused[lane_size(earlier.dtype) / 8].push_back(earlier.place);
      }
    }
  }
}

void Interpreter::assign_shared(Kernel& owner, int64_t part_length) {
  for (Operation& operation : operations_) {
    const auto size = static_cast<int64_t>(lane_size(operation.dtype));
    if (operation.kind == Kind::Repeating) {
      // Written out far enough that any tile can read it from any phase.
      const int64_t count = operation.period == 1 ? 0 : operation.period + kTile;
      operation.place = {owner.shared_bytes, (count + kMostLanes) * size};
    } else if (operation.kind == Kind::Reduce) {
      const int64_t results = round_up(reduction_results(*operation.view), kMostLanes);
      const bool apart =
          parts_ == 1 || (part_length != 0 && part_length % reduction_span(*operation.view) == 0);
      operation.period = apart ? 0 : results;
      operation.in_memory = apart && operation.view->dtype == operation.dtype;
      if (!operation.in_memory) {
        operation.place = {owner.shared_bytes, results * (apart ? 1 : parts_) * size};
      }
    }
  }
}

std::byte* Interpreter::totals_of(const Frame& frame, const Operation& operation) const {
  return operation.in_memory ? frame.at(*operation.view) : operation.place.in(frame.shared_scratch);
}

float* Interpreter::direct_target(const Frame& frame) const {
  if (!expression_.only_stores_product()) return nullptr;
  const View& view = expression_.stores[0].view;
  return view.dtype == DType::Float32 ? frame.at<float>(view) : nullptr;
}

void Interpreter::begin(const Frame& frame) {
  for (int index = 0; index < std::ssize(operations_); ++index) {
    Operation& operation = operations_[index];
    if (operation.kind == Kind::Repeating) {
      const View& view = *operation.view;
      std::byte* values = operation.place.in(frame.shared_scratch);
      if (operation.period == 1) {
        load_lanes(simd_, view.dtype, frame.at(view), {1, kMostLanes, 0, 0}, values);
      } else {
        fetch(frame, view, {0, std::min(operation.period + kTile, expression_.size)}, values);
      }
    } else if (operation.kind == Kind::Reduce) {
      fill_neutral(
          operation.combiner, operation.dtype, totals_of(frame, operation),
          operation.period != 0 ? operation.period * parts_ : reduction_results(*operation.view));
    } else if (operation.kind == Kind::Apply && operation.view != nullptr) {
      // A result goes straight to memory unless that still holds an operand that is needed.
      operation.in_memory = std::ranges::none_of(operations_, [&](const Operation& other) {
        return other.kind == Kind::Load && other.last_use > index &&
               frame.buffers[other.view->buffer] == frame.buffers[operation.view->buffer];
      });
    }
  }
}

void Interpreter::fetch(const Frame& frame, const View& view, Range indices,
                        std::byte* values) const {
  const size_t size = size_of(view.dtype);
  const size_t lane = lane_size(view.dtype);
  const std::byte* source = frame.at(view);
  each_block(view, indices, [&](int64_t offset, int64_t done, const Block& block) {
    load_lanes(simd_, view.dtype, advance(source, offset, size), block, values + done * lane);
  });
}

Argument Interpreter::load(const Frame& frame, const Operation& operation, Range tile,
                           std::byte* place) const {
  const View& view = *operation.view;
  if (operation.kind == Kind::Index) {
    each_block(view, tile, [&](int64_t offset, int64_t done, const Block block) {
      int64_t* index = reinterpret_cast<int64_t*>(place) + done;
      for (int64_t row = 0; row < block.rows; ++row, index += block.columns) {
        int64_t value = view.offset + offset + row * block.row_stride;
        for (int64_t i = 0; i < block.columns; ++i, value += block.column_stride) index[i] = value;
      }
    });
    return {place, kEvery};
  }
  if (const std::optional<int64_t> offset = offset_of_run(view, tile)) {
    const void* start = advance(frame.at(view), *offset, size_of(view.dtype));
    if (view.strides.back() == 0) {
      load_lanes(simd_, view.dtype, start, {1, kMostLanes, 0, 0}, place);
      return {place, 0};
    }
    if (view.strides.back() == 1 && operation.in_memory && tile.count % kMostLanes == 0) {
      return {start, kEvery};
    }
  }
  fetch(frame, view, tile, place);
  return {place, kEvery};
}

void Interpreter::narrow(const Operation& operation, Argument source, int64_t count,
                         std::byte* place) const {
  alignas(kAlignment) std::array<std::byte, kTile * sizeof(int32_t)> stored;
  const int64_t stride = source.mask == 0 ? 0 : 1;
  store_lanes(simd_, source.data, {1, stride == 0 ? 1 : count, 0, 1}, operation.dtype,
              stored.data());
  load_lanes(simd_, operation.dtype, stored.data(), {1, count, 0, stride}, place);
}

void Interpreter::run(const Frame& frame, int worker, int64_t part, Range indices,
                      const float* product) const {
  std::byte* const scratch = frame.scratch_of(worker);
  Argument* const values = values_.in(scratch);
  for (int64_t done = 0; done < indices.count; done += kTile) {
    const Range tile{indices.first + done, std::min(indices.count - done, kTile)};
    Argument* value = values;
    for (const Operation& operation : operations_) {
      std::byte* place = operation.place.in(scratch);
      switch (operation.kind) {
        case Kind::Product: *value = {product + done, kEvery}; break;
        case Kind::Load:
        case Kind::Index: *value = load(frame, operation, tile, place); break;
        case Kind::Repeating:
          *value = {operation.place.in(frame.shared_scratch), 0};
          if (operation.period == 1) break;
          *value = {advance(value->data, tile.first % operation.period, lane_size(operation.dtype)),
                    kEvery};
          break;
        case Kind::Apply: {
          if (operation.in_memory && operation.view->strides.back() == 1 &&
              tile.count % kMostLanes == 0) {
            if (const std::optional<int64_t> offset = offset_of_run(*operation.view, tile)) {
              place = static_cast<std::byte*>(
                  advance(frame.at(*operation.view), *offset, size_of(operation.view->dtype)));
            }
          }
          const auto& [a, b, c] = operation.operands;
          const std::array operands{values[a], values[std::max(b, 0)], values[std::max(c, 0)]};
          operation.function(place, operands.data(), tile.count);
          *value = {place, kEvery};
          break;
        }
        case Kind::Narrow:
          narrow(operation, values[operation.operands[0]], tile.count, place);
          *value = {place, kEvery};
          break;
        case Kind::Reduce: {
          const size_t size = size_of(operation.dtype);
          void* totals = advance(totals_of(frame, operation), part * operation.period, size);
          const void* terms = values[operation.operands[0]].data;
          each_block(*operation.view, tile,
                     [&](int64_t offset, int64_t before, const Block& block) {
                       operation.accumulate(advance(totals, offset, size),
                                            advance(terms, before, size), block);
                     });
        }
      }
      ++value;
    }
    for (const auto& [index, target] : stores_) {
      const View& view = *target;
      const void* source = values[index].data;
      const Operation& operation = operations_[index];
      if (operation.view == target && source != operation.place.in(scratch)) continue;
      each_block(view, tile, [&](int64_t offset, int64_t before, const Block& block) {
        store_lanes(simd_, advance(source, before, lane_size(view.dtype)), block, view.dtype,
                    advance(frame.at(view), offset, size_of(view.dtype)));
      });
    }
  }
}

void Interpreter::finish(const Frame& frame) const {
  for (const Operation& operation : operations_) {
    if (operation.kind != Kind::Reduce || operation.in_memory) continue;
    std::byte* totals = totals_of(frame, operation);
    if (operation.period != 0) {
      operation.accumulate(totals, advance(totals, operation.period, size_of(operation.dtype)),
                           {parts_ - 1, operation.period, 0, 1});
    }
    store_lanes(simd_, totals, {1, reduction_results(*operation.view), 0, 1}, operation.view->dtype,
                frame.at(*operation.view));
  }
}

}  // namespace onnxgrad::cpu
