// The low-level IR. A Schedule is an ordered list of kernel launches that read and write buffers
// through strided views. The layout pass builds it from a graph, the fusion passes rewrite it, and
// the runtime picks a kernel for each launch. Elementwise work is an Expression: straight-line
// scalar code that runs as a kernel of its own, or as the prologue or epilogue of another.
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

/// Buffer 0 has no memory: loading from it yields the element's offset, which implements Iota. It
/// is also the placeholder for the value that a prologue passes to its kernel.
constexpr int kIotaBuffer = 0;

/// A strided view of a buffer. The offset and the strides are in elements.
struct View {
  int buffer = -1;
  int64_t offset = 0;
  DType dtype = DType::Undefined;
  Shape shape;
  Strides strides;
  /// For an operand of a matmul or convolution: the kernel rounds it to this type as it packs.
  DType rounding = DType::Undefined;
  /// Row indices, for a 2-D load with a fused Gather. It is empty, or holds one int64 view that
  /// selects rows from a table of `table_rows` rows.
  std::vector<View> picks{};
  int64_t table_rows = 0;

  int64_t size() const { return element_count(shape); }
  /// Whether the view is contiguous from the start of its buffer. Only meaningful once coalesced.
  bool is_plain() const { return offset == 0 && shape.size() == 1 && strides[0] == 1; }
  /// The number of elements, not counting broadcast axes (those of stride 0).
  int64_t distinct_size() const;
  bool repeats() const { return distinct_size() < size(); }
  /// The type whose values a kernel sees.
  DType seen_as() const { return rounding != DType::Undefined ? rounding : dtype; }
  bool operator==(const View&) const = default;
};

/// The view with its axes permuted to `order` (outermost first), and then merged wherever the
/// strides allow. At least one axis remains.
View coalesced(const View& view, const Axes& order);

/// One scalar operation in SSA form. Its value is named by its index in `Expression::code`.
struct Instruction {
  /// Load reads a view, and Apply computes `op`. Product occurs in epilogues, and yields the
  /// element that the matmul, convolution or pooling has just computed.
  enum Kind : uint8_t { Load, Product, Apply };
  Kind kind = Apply;
  DType dtype = DType::Undefined;
  ScalarOp op = ScalarOp::Cast;
  std::array<int, 3> operands{-1, -1, -1};  // Earlier instructions. A Load's indexes `loads`.
  bool operator==(const Instruction&) const = default;
};

/// Writes the result of instruction `value` to `view`.
struct Store {
  int value;
  View view;
  Combiner combiner = Combiner::Replace;  // Any other reduces over the axes of stride 0.

  bool reduces() const { return combiner != Combiner::Replace; }
  bool operator==(const Store&) const = default;
};

/// Counts the results x of instruction `value` with |x| >= limit, or NaN, into one int64.
struct OverflowCount {
  int value;
  View view;
  float limit;
  bool operator==(const OverflowCount&) const = default;
};

/// A fused elementwise loop, whose code runs once for each index below `size`. Every view has that
/// many elements and is walked in its own row-major order, so the views' shapes may differ. For
/// each index, all loads come before all stores.
struct Expression {
  int64_t size = 0;
  std::vector<View> loads;
  std::vector<Instruction> code;
  std::vector<Store> stores;
  std::vector<OverflowCount> overflow_counts;

  /// These two return the instruction's index. An equal earlier instruction is reused.
  int load(View view);
  int add(const Instruction& instruction);
  /// Returns the index of the instruction that supplies a view's values. Fusion uses it to replace
  /// a load by the code that computes it. A null Loader just loads the view.
  using Loader = std::function<int(View)>;
  /// Appends another expression's code and loads, and returns the new index of each instruction.
  std::vector<int> append_code(std::span<const Instruction> source, std::vector<View> views,
                               const Loader& loader = nullptr);
  void append_overflow_counts(std::vector<OverflowCount> more, const std::vector<int>& numbers);
  /// Like `append_code`, but also takes over the stores and overflow counts.
  void append(Expression source, const Loader& loader);
  /// Whether this is the trivial epilogue, which only stores the kernel's result contiguously.
  bool only_stores_product() const;
  bool operator==(const Expression&) const = default;
};

/// One kernel launch, or one effect. An Elementwise launch is just its `expression`. For matmul,
/// convolution and pooling, `expression` is the epilogue: it receives the first result while that
/// is still in cache, and `outputs` lists only the other results.
struct Launch {
  Op op = Op::Elementwise;
  Attributes attributes;
  std::vector<View> inputs, outputs;
  View product;  // The first result. Its strides map coordinates to the epilogue's index.
  Expression expression;
  /// Unless its size is 0, this computes the first input as float32, block by block, as the kernel
  /// needs it.
  Expression prologue;
  Phase phase = Phase::Forward;
  bool commits = false;  // It writes state. This is set only for preparing its kernel.
  /// Rows of zeros at the end of a matmul's operands are only room, and need not be multiplied.
  bool has_spare_rows = false;
  std::shared_ptr<const std::string> origin;

  /// True for checks, guards and host calls, which may run a user's code that throws.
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
