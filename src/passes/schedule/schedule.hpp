// What a graph becomes once every value has a place: steps that read and write buffers.
#pragma once

#include <array>

#include "graph/primitives.hpp"

namespace onnxgrad::ir {

struct Buffer {
  enum Kind : uint8_t { Temporary, Input, Output, Constant, State };
  Kind kind = Temporary;
  size_t bytes = 0;  // Of a temporary.
  int slot = 0;      // Of an input or output.
  Tensor tensor;     // Of a constant or state.
};

/// The first buffer has no memory: each of its elements is its own offset. It also stands for the
/// place between a prologue and its kernel.
constexpr int kIotaBuffer = 0;

struct View {
  int buffer = -1;
  int64_t offset = 0;
  DType dtype = DType::Undefined;
  Shape shape;
  Strides strides;
  /// For an operand of a matmul or convolution: the kernel rounds it to this type as it packs.
  DType rounding = DType::Undefined;
  /// For a load of two axes: perhaps the int64 numbers of the rows to read, of `table_rows`.
  std::vector<View> picks{};
  int64_t table_rows = 0;

  int64_t size() const { return element_count(shape); }
  /// A whole buffer's elements in their own order. Only meaningful once coalesced.
  bool is_plain() const { return offset == 0 && shape.size() == 1 && strides[0] == 1; }
  /// Without the repeats along axes of stride 0.
  int64_t distinct_size() const;
  bool repeats() const { return distinct_size() < size(); }
  /// The type whose values a kernel sees.
  DType seen_as() const { return rounding != DType::Undefined ? rounding : dtype; }
  bool operator==(const View&) const = default;
};

/// The same elements, walked in `order`, on as few axes as possible but at least one.
View coalesced(const View& view, const Axes& order);

struct Instruction {
  /// Product is what the kernel that owns the expression has just computed.
  enum Kind : uint8_t { Load, Product, Apply };
  Kind kind = Apply;
  DType dtype = DType::Undefined;
  ScalarOp op = ScalarOp::Cast;
  std::array<int, 3> operands{-1, -1, -1};  // Earlier instructions, or for a Load its view.
  bool operator==(const Instruction&) const = default;
};

struct Store {
  int value;
  View view;
  Combiner combiner = Combiner::Replace;  // Any other reduces over the axes of stride 0.

  bool reduces() const { return combiner != Combiner::Replace; }
  bool operator==(const Store&) const = default;
};

/// Counts, into one int64, the floats that are not smaller in size than `limit`.
struct OverflowCount {
  int value;
  View view;
  float limit;
  bool operator==(const OverflowCount&) const = default;
};

/// Runs once for each index below `size`. Every view has that many elements, and is walked in
/// row-major order, so views of different shapes can meet. For each index, all loads come before
/// all stores.
struct Expression {
  int64_t size = 0;
  std::vector<View> loads;
  std::vector<Instruction> code;
  std::vector<Store> stores;
  std::vector<OverflowCount> overflow_counts;

  /// These return an instruction's number, which is an earlier one's if that is equal.
  int load(View view);
  int add(const Instruction& instruction);
  /// Gives the instruction that stands for a view. By default, it is loaded.
  using Loader = std::function<int(View)>;
  /// Adds the code and loads of another, and returns each of its instructions' new numbers.
  std::vector<int> append_code(std::span<const Instruction> source, std::vector<View> views,
                               const Loader& loader = nullptr);
  void append_overflow_counts(std::vector<OverflowCount> more, const std::vector<int>& numbers);
  /// With its stores and tallies.
  void append(Expression source, const Loader& loader);
  /// Whether all it does is to store the product.
  bool only_stores_product() const;
  bool operator==(const Expression&) const = default;
};

/// One kernel. Elementwise steps are their expression alone. Matmuls, convolutions and pools hand
/// their first result to theirs, while it is still in cache.
struct Launch {
  Op op = Op::Elementwise;
  Attributes attributes;
  std::vector<View> inputs, outputs;
  View product;  // Its strides lead from the result's coordinates to the expression's index.
  Expression expression;
  /// Unless its size is 0, this makes the first input as floats, piece by piece as it is needed.
  Expression prologue;
  Phase phase = Phase::Forward;
  bool commits = false;  // It writes state. This is set only for preparing its kernel.
  std::shared_ptr<const std::string> origin;

  /// A check, a guard, or a user's kernel, which may throw.
  bool can_fail() const { return (is_effect(op) && op != Op::Send) || op == Op::HostCall; }

  template <class Visit>
  void each_read(Visit&& visit) const {
    each_read_of(*this, visit);
  }
  template <class Visit>
  void each_read(Visit&& visit) {
    each_read_of(*this, visit);
  }
  template <class Visit>
  void each_write(Visit&& visit) const {
    for (const View& view : outputs) visit(view);
    for (const Store& store : expression.stores) visit(store.view);
    for (const OverflowCount& overflow_count : expression.overflow_counts)
      visit(overflow_count.view);
  }

 private:
  template <class Self, class Visit>
  static void each_read_of(Self& self, Visit& visit) {
    for (auto& view : self.inputs) visit(view);
    for (auto& view : self.prologue.loads) visit(view);
    for (auto& view : self.expression.loads) {
      visit(view);
      for (auto& picks : view.picks) visit(picks);
    }
  }
};

struct Schedule {
  std::vector<Buffer> buffers{{Buffer::Constant, 0, 0, {}}};
  std::vector<Launch> launches;
  std::vector<Type> inputs, outputs;  // By slot. An input that nothing reads may be undefined.

  /// A Send counts, since the other replicas add to what it sends.
  bool writes_state(const Launch& launch) const;
};

}  // namespace onnxgrad::ir
