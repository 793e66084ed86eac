// Compiles Operations to a tile program: finds live ranges, joins consecutive float32 operations
// into register programs, and gives scratch slots to the values that must be in memory.
#include "cpu/expression/tile_program.hpp"

#include "cpu/expression/operations.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::ScalarOp;
using ir::View;

constexpr int64_t kLongestPeriod = 1024;  // Of a Repeating source.

class Compiler {
 public:
  Compiler(const KernelSpec& spec, Kernel& owner, TileProgram& program)
      : setting_(spec), owner_(owner), program_(program), selection_(select_operations(spec)) {
    find_uses();
    for (Operation& operation : operations_) {
      if (operation.kind == Operation::Product) operation.place = {TileProgram::Product};
      if (operation.kind == Operation::Load && operation.last_use >= 0) place_source(operation);
    }
    find_register_programs();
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
  /// Liveness analysis: sets each `last_use`, and lists the live operations in `computed_`.
  void find_uses() {
    const auto count = static_cast<int>(operations_.size());
    for (const Selection::Result& result : selection_.results)
      operations_[result.value].last_use = count;
    for (int index = count; index-- > 0;) {
      Operation& operation = operations_[index];
      if (operation.kind == Operation::OverflowCount) operation.last_use = index;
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

  /// Whether a register program can run it.
  bool is_in_registers(const Operation& operation) const {
    if (operation.kind == Operation::Round)
      return is_narrow(operation.dtype) && size_of(operation.dtype) == 2;
    if (operation.kind != Operation::Apply) return operation.kind == Operation::OverflowCount;
    return operand_lane(operation) == DType::Float32 &&
           (operation.op == ScalarOp::Cast ||
            setting_.simd.has_instruction[static_cast<size_t>(operation.op)]);
  }

  /// Which operand is the running value, or -1.
  static int running_position(const Operation& operation, int running) {
    const auto found = std::ranges::find(operation.operands, running);
    return running < 0 || found == operation.operands.end()
               ? -1
               : static_cast<int>(found - operation.operands.begin());
  }

  static int running_after(const Operation& operation, int index) {
    return operation.kind == Operation::OverflowCount ? operation.operands[0] : index;
  }

  /// Makes each maximal run of such operations one program, and marks the values that must be
  /// stored: those that are read other than as the running value.
  void find_register_programs() {
    int end = -1;
    for (auto index = computed_.rbegin(); index != computed_.rend(); ++index) {
      end = !is_in_registers(operations_[*index]) ? -1 : end < 0 ? *index : end;
      operations_[*index].program_end = end;
    }
    int running = -1;
    for (const int index : computed_) {
      Operation& operation = operations_[index];
      const int position = operation.program_end < 0 ? -1 : running_position(operation, running);
      for (int i = 0; i < 3; ++i) {
        if (i != position && operation.operands[i] >= 0)
          operations_[operation.operands[i]].leaves_registers = true;
      }
      if (operation.last_use > operation.program_end) operation.leaves_registers = true;
      running = operation.program_end > index ? running_after(operation, index) : -1;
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
      // It is expanded to a period plus a tile, so that a tile can start anywhere in the period.
      if (source.kind == TileProgram::Source::Repeating) {
        source.repeated = {owner_.shared_bytes, (period + kTile + kMostLanes) * size};
      }
      operation.place = {source.base = program_.bases++};
    }
    program_.sources.push_back(source);
  }

  /// Places a value in its output tensor, or in a free scratch slot. A value that dies within its
  /// register program needs room for only one group.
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
    const bool is_local = operation.last_use <= operation.program_end;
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
    if (operation.leaves_registers && operation.kind != Operation::OverflowCount)
      place_result(index);
    if (operation.program_end >= 0) return emit_instructions(index);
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

  void emit_instructions(int index) {
    const Operation& operation = operations_[index];
    if (running_ < 0) program_.actions.emplace_back();
    RegisterInstruction& instruction = program_.actions.back().instructions.emplace_back();
    int position = running_position(operation, running_);
    if (position < 0) instruction.source = operations_[operation.operands[position = 0]].place;
    const auto other = [&](int i) {
      return operations_[std::max(operation.operands[i < position ? i : i + 1], 0)].place;
    };
    if (operation.kind == Operation::OverflowCount) {
      instruction.code = RegisterInstruction::OverflowCount;
      instruction.limit = operation.limit;
      instruction.first = {program_.bases};
      program_.overflow_counts.emplace_back(program_.bases++, operation.view);
    } else if (operation.kind == Operation::Round) {
      instruction.code = operation.dtype == DType::Float16 ? RegisterInstruction::RoundToFloat16
                                                           : RegisterInstruction::RoundToBFloat16;
    } else if (operation.op != ScalarOp::Cast) {
      const bool commutes =
          contains(std::array{ScalarOp::Add, ScalarOp::Mul, ScalarOp::Equal}, operation.op);
      instruction.code = RegisterInstruction::code_of(operation.op, commutes ? 0 : position);
      instruction.first = other(0);
      instruction.second = other(1);
    }
    if (operation.leaves_registers) instruction.target = operation.place;
    running_ = operation.program_end > index ? running_after(operation, index) : -1;
  }

  struct Slot {
    size_t offset, bytes;
    int busy_until;
  };

  const KernelSpec& setting_;
  Kernel& owner_;
  TileProgram& program_;
  Selection selection_;
  std::vector<Operation>& operations_ = selection_.operations;
  std::vector<int> computed_;  // The live operations that are not sources.
  std::vector<Slot> slots_;
  int running_ = -1;
};

}  // namespace

TileProgram::TileProgram(const KernelSpec& spec, Kernel& owner) {
  const Compiler compiler(spec, owner, *this);
}

}  // namespace onnxgrad::cpu
