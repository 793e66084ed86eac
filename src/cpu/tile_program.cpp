// Instructions become operations, runs of float operations become chains, and values get places.
#include "cpu/tile_program.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Instruction;
using ir::ScalarOp;
using ir::View;

constexpr int64_t kLongestPeriod = 1024;

struct Operation {
  enum Kind : uint8_t { Product, Load, Apply, Convert, Round, Tally };
  Kind kind;
  DType dtype;
  ScalarOp op = ScalarOp::Cast;  // A Cast that is applied only copies.
  std::array<int, 3> operands{-1, -1, -1};
  const View* view = nullptr;  // What it loads, counts into, or may be computed straight into.
  float limit = 0;

  int last_use = -1;  // Past all operations for what is stored or reduced, and -1 for what is dead.
  int chain_end = -1;  // The last operation of its chain, if it is in one.
  bool leaves_registers = false;
  Place place{};
};

/// Chooses the operations. Narrow floats are computed as float32, and rounded only where that can
/// show: by a cast, for a comparison, and if they are also stored.
class Selection {
 public:
  explicit Selection(const Setting& setting)
      : simd_(setting.simd), expression_(setting.step.expression) {
    for (const Instruction& instruction : expression_.code) {
      const auto number = static_cast<int>(values_.size());
      values_.push_back(emit(instruction));
      for (const ir::Tally& tally : expression_.tallies) {
        if (tally.value != number) continue;
        add({Operation::Tally,
             DType::Float32,
             {},
             {values_.back(), -1, -1},
             &tally.view,
             tally.limit});
      }
      bool is_stored = false;
      for (const ir::Store& store : expression_.stores) {
        if (store.value != number) continue;
        emit_store(store, values_.back());
        is_stored = is_stored || (!store.reduces() && store.view.dtype == instruction.dtype);
      }
      if (is_stored) values_.back() = rounded(number);
    }
  }

  struct Result {
    int value;
    const ir::Store* store;
    Accumulate accumulate;
  };
  std::vector<Operation> operations;
  std::vector<Result> results;

 private:
  int add(const Operation& operation) {
    operations.push_back(operation);
    return static_cast<int>(operations.size()) - 1;
  }

  int rounded(int number) {
    const int value = values_[number];
    const DType dtype = expression_.code[number].dtype;
    const Operation& source = operations[value];
    const bool is_exact = source.dtype == dtype &&
                          (source.kind == Operation::Load || source.kind == Operation::Round);
    return !is_narrow(dtype) || is_exact ? value
                                         : add({Operation::Round, dtype, {}, {value, -1, -1}});
  }

  int emit(const Instruction& instruction) {
    const DType dtype = instruction.dtype;
    if (instruction.kind == Instruction::Product) return add({Operation::Product, DType::Float32});
    if (instruction.kind == Instruction::Load) {
      return add({.kind = Operation::Load,
                  .dtype = dtype,
                  .view = &expression_.loads[instruction.operands[0]]});
    }
    const bool casts = instruction.op == ScalarOp::Cast;
    Operation operation{casts ? Operation::Convert : Operation::Apply, dtype, instruction.op};
    for (int i = 0; i < ir::info(instruction.op).operands; ++i) {
      const int number = instruction.operands[i];
      operation.operands[i] = instruction.op == ScalarOp::Equal ? rounded(number) : values_[number];
    }
    const int first = operation.operands[0];
    const bool is_free = casts && conversion(lane_of(operations[first].dtype), dtype) == nullptr;
    const int value = is_free ? first : add(operation);
    const bool wraps = is_integer(dtype) && size_of(dtype) < 8;
    if (!wraps && !(casts && is_narrow(dtype))) return value;
    return add({Operation::Round, dtype, {}, {value, -1, -1}});
  }

  /// The float that `value` is a double of, or -1.
  int widened(int value) const {
    const Operation& operation = operations[value];
    const bool widens = operation.kind == Operation::Convert && operation.dtype == DType::Float64 &&
                        lane_of(operations[operation.operands[0]].dtype) == DType::Float32;
    return widens ? operation.operands[0] : -1;
  }

  void emit_store(const ir::Store& store, int value) {
    const DType lane = lane_of(store.view.dtype);
    Accumulate accumulate = store.reduces() ? accumulator(simd_, store.combiner, lane) : nullptr;
    const Operation source = operations[value];
    if (accumulate == simd_.sum_doubles && widened(value) >= 0) {
      value = widened(value);
      accumulate = simd_.sum_widened;
    } else if (accumulate == simd_.sum_doubles && source.op == ScalarOp::Mul &&
               source.operands[0] == source.operands[1] && widened(source.operands[0]) >= 0) {
      value = widened(source.operands[0]);
      accumulate = simd_.sum_widened_squares;
    } else if (source.kind == Operation::Round && source.dtype == store.view.dtype &&
               !store.reduces()) {
      value = source.operands[0];  // The store rounds.
    }
    // What was loaded may be a single group, or lie in memory that another store is to overwrite.
    if (const Operation& loaded = operations[value];
        loaded.kind == Operation::Load && (!store.reduces() || loaded.view->repeats())) {
      value = add({Operation::Apply, lane_of(loaded.dtype), ScalarOp::Cast, {value, -1, -1}});
    }
    Operation& stored = operations[value];
    if (!store.reduces() && store.view.dtype == lane && stored.kind != Operation::Product &&
        stored.view == nullptr) {
      stored.view = &store.view;
    }
    results.push_back({value, &store, accumulate});
  }

  const Simd& simd_;
  const ir::Expression& expression_;
  std::vector<int> values_;  // For each instruction, its operation.
};

class Compiler {
 public:
  Compiler(const Setting& setting, Kernel& owner, TileProgram& program)
      : setting_(setting), owner_(owner), program_(program), selection_(setting) {
    find_uses();
    for (Operation& operation : operations_) {
      if (operation.kind == Operation::Product) operation.place = {TileProgram::Product};
      if (operation.kind == Operation::Load && operation.last_use >= 0) place_source(operation);
    }
    find_chains();
    for (const int index : computed_) emit(index);
    for (const auto& [value, store, accumulate] : selection_.results) {
      const Operation& source = operations_[value];
      if (store->reduces()) {
        program_.reductions.push_back({store, source.place, lane_size(source.dtype), accumulate});
      } else {
        program_.stores.emplace_back(source.place, &store->view);
      }
    }
  }

 private:
  void find_uses() {
    const auto count = static_cast<int>(operations_.size());
    for (const Selection::Result& result : selection_.results)
      operations_[result.value].last_use = count;
    for (int index = count; index-- > 0;) {
      Operation& operation = operations_[index];
      if (operation.kind == Operation::Tally) operation.last_use = index;
      if (operation.last_use < 0 || operation.kind <= Operation::Load) continue;
      computed_.push_back(index);
      for (const int operand : operation.operands) {
        if (operand >= 0)
          operations_[operand].last_use = std::max(operations_[operand].last_use, index);
      }
    }
    std::ranges::reverse(computed_);
  }

  DType operand_lane(const Operation& operation) const {
    return lane_of(operations_[operation.operands[ir::info(operation.op).operands - 1]].dtype);
  }

  bool is_chained(const Operation& operation) const {
    if (operation.kind == Operation::Round)
      return is_narrow(operation.dtype) && size_of(operation.dtype) == 2;
    if (operation.kind != Operation::Apply) return operation.kind == Operation::Tally;
    return operand_lane(operation) == DType::Float32 &&
           (operation.op == ScalarOp::Cast ||
            setting_.simd.chained[static_cast<size_t>(operation.op)]);
  }

  /// Which operand is the running value, or -1.
  static int running_position(const Operation& operation, int running) {
    const auto found = std::ranges::find(operation.operands, running);
    return running < 0 || found == operation.operands.end()
               ? -1
               : static_cast<int>(found - operation.operands.begin());
  }

  static int running_after(const Operation& operation, int index) {
    return operation.kind == Operation::Tally ? operation.operands[0] : index;
  }

  void find_chains() {
    int end = -1;
    for (auto index = computed_.rbegin(); index != computed_.rend(); ++index) {
      end = !is_chained(operations_[*index]) ? -1 : end < 0 ? *index : end;
      operations_[*index].chain_end = end;
    }
    int running = -1;
    for (const int index : computed_) {
      Operation& operation = operations_[index];
      const int position = operation.chain_end < 0 ? -1 : running_position(operation, running);
      for (int i = 0; i < 3; ++i) {
        if (i != position && operation.operands[i] >= 0)
          operations_[operation.operands[i]].leaves_registers = true;
      }
      if (operation.last_use > operation.chain_end) operation.leaves_registers = true;
      running = operation.chain_end > index ? running_after(operation, index) : -1;
    }
  }

  void place_source(Operation& operation) {
    const View& view = *operation.view;
    const auto size = static_cast<int64_t>(lane_size(view.dtype));
    const int64_t period = view.size() / view.shape[0];
    TileProgram::Source source{TileProgram::Source::Load, &view, 0, period};
    if (view.buffer == ir::kIotaBuffer) {
      source.kind = TileProgram::Source::Index;
    } else if (view.strides[0] == 0 && period <= kLongestPeriod) {
      source.kind = TileProgram::Source::Repeating;
    }
    if (source.kind == TileProgram::Source::Repeating && period == 1) {
      operation.place = {TileProgram::SharedGroup, owner_.shared_bytes};
      source.repeated = {owner_.shared_bytes, kGroup * size};
    } else {
      source.copy = {owner_.worker_bytes, kTile * size};
      // It is written out far enough that any tile can read it from any phase.
      if (source.kind == TileProgram::Source::Repeating) {
        source.repeated = {owner_.shared_bytes, (period + kTile + kMostLanes) * size};
      }
      operation.place = {source.base = program_.bases++};
    }
    program_.sources.push_back(source);
  }

  void place_result(int index) {
    Operation& operation = operations_[index];
    const size_t lane = lane_size(operation.dtype);
    if (operation.view != nullptr) {
      operation.place = {program_.bases++};
      TileProgram::Target target{operation.view,
                                 operation.place.base,
                                 {owner_.worker_bytes, static_cast<int64_t>(kTile * lane)},
                                 {}};
      for (const Operation& other : operations_) {
        if (other.kind == Operation::Load && other.last_use > index)
          target.still_read.push_back(other.view->buffer);
      }
      program_.targets.push_back(std::move(target));
      return;
    }
    const bool is_local = operation.last_use <= operation.chain_end;
    const size_t bytes = (is_local ? kGroup : kTile) * lane;
    auto slot = std::ranges::find_if(
        slots_, [&](const Slot& old) { return old.bytes == bytes && old.busy_until < index; });
    if (slot == slots_.end()) {
      slot = slots_.insert(slot, {owner_.worker_bytes, bytes, 0});
      owner_.worker_bytes += bytes;
    }
    slot->busy_until = operation.last_use;
    operation.place = {is_local ? TileProgram::WorkerGroup : TileProgram::WorkerTile, slot->offset};
  }

  void emit(int index) {
    const Operation& operation = operations_[index];
    if (operation.leaves_registers && operation.kind != Operation::Tally) place_result(index);
    if (operation.chain_end >= 0) return emit_links(index);
    TileProgram::Action& action = program_.actions.emplace_back();
    for (int i = 0; i < 3; ++i)
      action.operands[i] = operations_[std::max(operation.operands[i], 0)].place;
    action.result = operation.place;
    if (operation.kind == Operation::Round) {
      action.via = operation.dtype;
    } else {
      action.function = operation.kind == Operation::Convert
                            ? conversion(operand_lane(operation), operation.dtype)
                            : tile_function(setting_.simd, operation.op, operand_lane(operation));
    }
  }

  void emit_links(int index) {
    const Operation& operation = operations_[index];
    if (running_ < 0) program_.actions.emplace_back();
    Link& link = program_.actions.back().links.emplace_back();
    int position = running_position(operation, running_);
    if (position < 0) link.source = operations_[operation.operands[position = 0]].place;
    const auto other = [&](int i) {
      return operations_[std::max(operation.operands[i < position ? i : i + 1], 0)].place;
    };
    if (operation.kind == Operation::Tally) {
      link.code = Link::Tally;
      link.limit = operation.limit;
      link.first = {program_.bases};
      program_.tallies.emplace_back(program_.bases++, operation.view);
    } else if (operation.kind == Operation::Round) {
      link.code = operation.dtype == DType::Float16 ? Link::RoundToFloat16 : Link::RoundToBFloat16;
    } else if (operation.op != ScalarOp::Cast) {
      const bool commutes =
          contains(std::array{ScalarOp::Add, ScalarOp::Mul, ScalarOp::Equal}, operation.op);
      link.code = Link::code_of(operation.op, commutes ? 0 : position);
      link.first = other(0);
      link.second = other(1);
    }
    if (operation.leaves_registers) link.target = operation.place;
    running_ = operation.chain_end > index ? running_after(operation, index) : -1;
  }

  struct Slot {
    size_t offset, bytes;
    int busy_until;
  };

  const Setting& setting_;
  Kernel& owner_;
  TileProgram& program_;
  Selection selection_;
  std::vector<Operation>& operations_ = selection_.operations;
  std::vector<int> computed_;  // The live operations that are not sources.
  std::vector<Slot> slots_;
  int running_ = -1;
};

}  // namespace

TileProgram::TileProgram(const Setting& setting, Kernel& owner) {
  const Compiler compiler(setting, owner, *this);
}

}  // namespace onnxgrad::cpu
