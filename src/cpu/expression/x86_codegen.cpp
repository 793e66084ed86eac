// The JIT's x86 code generator: turns vector IR into one AVX2 or AVX-512 loop, with the Xbyak
// assembler. `Registers` allocates registers for the loop body, `Held` gives the remaining ones to
// accumulators and loop invariants, and `Assembler` emits the code. The body is unrolled into up to
// four "copies". Nothing is spilled: if the registers do not suffice, the expression is not
// JIT-compiled.
#include "cpu/expression/vector_ir.hpp"

#if defined(__x86_64__)
#include <xbyak/xbyak.h>

#include <algorithm>

namespace onnxgrad::cpu {
namespace {

using Array = VectorIr::Array;
using Line = VectorIr::Line;
using Xbyak::Address;
using Xbyak::Operand;
using Xbyak::Reg64;
using Xbyak::Xmm;
using Xbyak::Ymm;
using enum VectorIr::Code;

// The largest unroll factor, and the AVX-512 mask registers k1 to k7.
constexpr int kMostCopies = 4, kMaskRegisters = 7;

/// Whether the code is AVX-512.
bool is_wide(const VectorIr& code) { return code.lanes == 16; }
/// The vector registers that can be allocated. Two more are temporaries. Masked tails take a third
/// temporary, and one register for their mask.
int free_registers(const VectorIr& code) {
  return (is_wide(code) ? 30 : 14) - (code.has_tails ? 2 : 0);
}
bool is_in_mask_register(const VectorIr& code, int line) {
  return is_wide(code) && code.lines[line].code >= Equal && code.lines[line].code <= Unordered;
}

/// The immediate of vcmpps: EQ, LT, LE, NLT or UNORD.
uint8_t predicate_of(VectorIr::Code comparison) {
  return std::array<uint8_t, 5>{0, 1, 2, 5, 3}[comparison - Equal];
}

bool sums_rows(const Array& array) { return array.kind >= Array::RowSums; }
/// The accumulators for one vector of floats. Sums in double need two.
int vectors_of(const Array& sums) { return sums.dtype == DType::Float32 ? 1 : 2; }
/// Whether it has one value for each row, which is broadcast along the row.
bool is_per_row(const Array& array) {
  return array.kind == Array::Source && array.view->strides.back() == 0;
}
bool is_per_column(const VectorIr& code, const Line& line) {
  return line.code == Load && code.arrays[line.number].stays;
}

/// Linear-scan register allocation for one copy of the loop body. Constants, scalars and float32
/// loads get no register, since they can be memory operands.
struct Registers {
  explicit Registers(const VectorIr& code) : of(code.lines.size(), -1), last_use(of) {
    for (size_t index = of.size(); index-- > 0;) {
      if (code.lines[index].code >= Sum) last_use[index] = static_cast<int>(index);
      for (const int operand : code.lines[index].operands) {
        if (operand >= 0 && last_use[index] >= 0)
          last_use[operand] = std::max(last_use[operand], static_cast<int>(index));
      }
    }
    std::vector<int> vectors{-1}, masks;  // For each register, the last line that needs it.
    for (int index = 0; index < std::ssize(of); ++index) {
      const Line& line = code.lines[index];
      if (last_use[index] <= index || line.code <= Scalar) continue;
      if (line.code == Load && code.arrays[line.number].dtype == DType::Float32) continue;
      std::vector<int>& busy_until = is_in_mask_register(code, index) ? masks : vectors;
      // The result may reuse only the first operand's register. That is the only operand which
      // every instruction sequence reads before it writes the result.
      const int first = line.operands[0];
      const bool takes_over =
          &busy_until == &vectors && first >= 0 && of[first] >= 0 && last_use[first] == index;
      const auto free = std::ranges::find_if(busy_until, [&](int end) { return end < index; });
      of[index] = takes_over ? of[first] : static_cast<int>(free - busy_until.begin());
      if (of[index] == std::ssize(busy_until)) busy_until.emplace_back();
      busy_until[of[index]] = last_use[index];
    }
    count = static_cast<int>(vectors.size());
    mask_count = static_cast<int>(masks.size());
  }

  std::vector<int> of, last_use;  // For each line: its register and its last reader, or -1.
  int count = 0, mask_count = 0;
};

/// Gives the registers that the loop body leaves free to accumulators, and then to loop invariants.
/// Row sums must get one. Everything else can stay in memory.
struct Held {
  /// `copy_count` is the unroll factor. The copies are interleaved line by line, so that they hide
  /// each other's latency.
  Held(const VectorIr& code, const Registers& registers, int copy_count)
      : copies(copy_count), of_line(code.lines.size(), -1), of_sum(code.arrays.size(), -1) {
    int next = copies * registers.count;
    const auto take = [&](int count, bool is_needed = false) {
      const bool fits = next + count <= free_registers(code);
      is_possible = is_possible && (fits || !is_needed);
      return fits ? std::exchange(next, next + count) : -1;
    };
    take(0, true);
    for (size_t i = 0; i < code.arrays.size(); ++i) {
      if (sums_rows(code.arrays[i])) of_sum[i] = take(1, true);
    }
    for (size_t i = 0; i < code.arrays.size(); ++i) {
      const Array& array = code.arrays[i];
      if (array.kind != Array::ColumnSums || !array.stays) continue;
      of_sum[i] = take(copies * vectors_of(array));
      has_columns = has_columns && of_sum[i] >= 0;
    }
    for (const VectorIr::Code kind : {Load, Scalar, Constant}) {
      for (size_t i = 0; i < code.lines.size(); ++i) {
        const Line& line = code.lines[i];
        if (line.code != kind || registers.last_use[i] < 0 || registers.of[i] >= 0) continue;
        const bool per_copy = is_per_column(code, line);
        if (kind == Load && !per_copy &&
            (code.by_columns() || !is_per_row(code.arrays[line.number])))
          continue;
        of_line[i] = take(per_copy ? copies : 1);
        has_columns = has_columns && (!per_copy || of_line[i] >= 0);
      }
    }
  }

  int copies;
  // `has_columns` says that every array that `stays` has got its registers.
  bool is_possible = true, has_columns = true;
  std::vector<int> of_line, of_sum;  // For each line and each array: its first register, or -1.
};

/// Code becomes read-only by the page, and on Windows it lies in the heap.
size_t whole_pages(size_t bytes) { return (bytes | 4095) + 1; }

/// The constructor emits the whole function, X86Code::run, followed by its constant pool.
class Assembler : public Xbyak::CodeGenerator {
 public:
  Assembler(const VectorIr& code, const Registers& registers, const Held& kept)
      : CodeGenerator(whole_pages(2560 + 112 * (kept.copies + 5) * code.lines.size()),
                      Xbyak::DontSetProtectRWE),
        code_(code),
        registers_(registers),
        held_(kept),
        lanes_(static_cast<int>(code.lanes)),
        spare_(vector(free_registers(code))),
        other_spare_(vector(free_registers(code) + 1)) {
    if (code.has_tails) {
      tail_spare_ = vector(free_registers(code) + 2);
      tail_ = vector(free_registers(code) + 3);
      for (const uint32_t word : {~0U, 0U}) constant(word);
    }
    const size_t held = std::min(code.arrays.size(), pointers_.size());
    for (size_t i = 0; i < held; ++i) push(pointers_[i]);
    for (size_t i = 0; i < held; ++i) mov(pointers_[i], cursor(i));
    for (size_t i = 0; i < code.arrays.size(); ++i) {
      if (sums_rows(code.arrays[i])) vxorps(sum_of(i), sum_of(i), sum_of(i));
    }
    load_held(1, false);
    if (code.by_columns()) {
      push(rows_);
      across_columns([&](int copies) { emit_column(copies); });
      pop(rows_);
    } else {
      down_rows([&] { emit_row(); });
    }
    for (size_t i = 0; i < code.arrays.size(); ++i) {
      if (code.arrays[i].kind == Array::OverflowCount) vmovups(ptr[pointer(i)], sum_of(i));
    }
    for (size_t i = held; i-- > 0;) pop(pointers_[i]);
    vzeroupper();
    ret();
    align(vector_bytes());
    L(constants_);
    for (const std::vector<uint32_t>& words : tables_) {
      for (const uint32_t word : words) dd(word);
    }
    setProtectModeRE();
  }

 private:
  Ymm vector(int index) const { return is_wide(code_) ? Xbyak::Zmm(index) : Ymm(index); }
  Xmm lower_half(const Ymm& x) const { return is_wide(code_) ? Ymm(x.getIdx()) : Xmm(x.getIdx()); }
  int vector_bytes() const { return 4 * lanes_; }
  Address cursor(size_t array, size_t field = 0) {
    return qword[cursors_ + array * sizeof(Cursor) + field];
  }
  /// The register with an array's current row. Arrays that have none of their own are loaded to
  /// rax.
  Reg64 pointer(size_t array) {
    if (array < pointers_.size()) return pointers_[array];
    mov(rax, cursor(array));
    return rax;
  }
  Address element(size_t array, int extra_bytes = 0) {
    const auto size = static_cast<int>(size_of(code_.arrays[array].dtype));
    return ptr[pointer(array) + column_ * size + (copy_ * lanes_ * size + extra_bytes)];
  }
  /// The address, in the constant pool, of the vector whose lanes are `word_of(lane)`.
  template <class Word>
  Address table(const Word& word_of) {
    std::vector<uint32_t> words(lanes_);
    for (int lane = 0; lane < lanes_; ++lane) words[lane] = word_of(lane);
    const auto index = static_cast<int>(std::ranges::find(tables_, words) - tables_.begin());
    if (index == std::ssize(tables_)) tables_.push_back(words);
    return ptr[rip + constants_ + index * vector_bytes()];
  }
  Address constant(uint32_t word) {
    return table([=](uint32_t /*lane*/) { return word; });
  }
  Ymm register_of(int line) const { return vector(copy_ * registers_.count + registers_.of[line]); }
  Xbyak::Opmask mask_of(int line) const {
    return Xbyak::Opmask(1 + copy_ * registers_.mask_count + registers_.of[line]);
  }

  /// Makes the mask for a row's last, partial vector, in `tail_` and with AVX-512 also in k7. There
  /// k6 is a temporary. The pool starts with a vector of ones and a vector of zeros, and the mask
  /// is a load that straddles the two.
  void begin_tail() {
    lea(rax, constant(0));
    lea(rax, ptr[rax + column_ * 4]);
    neg(columns_);
    vmovups(tail_, ptr[rax + columns_ * 4]);
    neg(columns_);
    if (is_wide(code_)) vpmovd2m(k7, tail_);
  }
  template <class Target>
  Target masked(const Target& target) const {
    return is_in_tail_ ? target | k7 : target;
  }
  Xmm zeroed(const Xmm& x) const { return is_in_tail_ ? x | k7 | T_z : x; }

  /// Loads or stores one vector of an array, masked in a tail. An array of doubles takes two
  /// vectors, and `half` picks one.
  void transfer(const Ymm& x, size_t array, bool stores, int half = 0) {
    const Address place = element(array, half * vector_bytes());
    if (!is_in_tail_) return stores ? vmovups(place, x) : vmovups(x, place);
    const bool is_double = code_.arrays[array].dtype == DType::Float64;
    if (is_wide(code_) && is_double) {
      kshiftrw(k6, k7, 8 * half);
      return stores ? vmovupd(place | k6, x) : vmovupd(x | k6 | T_z, place);
    }
    if (is_wide(code_)) return stores ? vmovups(masked(place), x) : vmovups(zeroed(x), place);
    if (is_double) {
      vextracti128(lower_half(tail_spare_), tail_, half);
      vpmovsxdq(tail_spare_, lower_half(tail_spare_));
    }
    const Ymm mask = is_double ? tail_spare_ : tail_;
    stores ? vmaskmovps(place, mask, x) : vmaskmovps(x, mask, place);
  }
  /// That vector as an operand: its address, or in a tail `spare` after a masked load.
  const Operand& in_array(size_t array, const Ymm& spare, int half = 0) {
    if (!is_in_tail_) return address_ = element(array, half * vector_bytes());
    transfer(spare, array, false, half);
    return register_ = spare;
  }

  Ymm held_register(int line) const {
    return vector(held_.of_line[line] + (is_per_column(code_, code_.lines[line]) ? copy_ : 0));
  }
  Ymm sum_of(size_t array, int half = 0) const {
    const Array& sums = code_.arrays[array];
    return vector(held_.of_sum[array] + (sums_rows(sums) ? 0 : copy_ * vectors_of(sums) + half));
  }

  /// A line's value as a register or memory operand. It may be loaded to `spare`. The reference is
  /// valid until the next call.
  const Operand& anywhere(int index, const Ymm& spare) {
    if (registers_.of[index] >= 0) return register_ = register_of(index);
    if (held_.of_line[index] >= 0) return register_ = held_register(index);
    return from_memory(code_.lines[index], spare);
  }
  const Operand& from_memory(const Line& line, const Ymm& spare) {
    if (line.code == Constant) return address_ = constant(line.number);
    if (line.code == Scalar) return address_ = ptr[scalars_ + line.number * vector_bytes()];
    if (!is_per_row(code_.arrays[line.number])) return in_array(line.number, spare);
    vbroadcastss(spare, ptr[pointer(line.number)]);
    return register_ = spare;
  }
  Ymm in_register(int index, const Ymm& spare) {
    const Operand& found = anywhere(index, spare);
    if (!found.isMEM()) return register_;
    vmovups(spare, found);
    return spare;
  }

  /// Loads the loop invariants to their registers: those from arrays, or else the constants and
  /// scalars.
  void load_held(int copies, bool from_arrays) {
    for (int index = 0; index < std::ssize(code_.lines); ++index) {
      const Line& line = code_.lines[index];
      if (held_.of_line[index] < 0 || (line.code == Load) != from_arrays) continue;
      for (copy_ = 0; copy_ < copies; ++copy_) {
        const Operand& found = from_memory(line, held_register(index));
        if (found.isMEM()) vmovups(held_register(index), found);
      }
    }
  }

  /// Loads the column sums that are held in registers, or with `back` stores them.
  void move_column_sums(int copies, bool back) {
    for (size_t i = 0; i < code_.arrays.size(); ++i) {
      if (!code_.arrays[i].stays || held_.of_sum[i] < 0) continue;
      for (copy_ = 0; copy_ < copies; ++copy_) {
        for (int half = 0; half < vectors_of(code_.arrays[i]); ++half)
          transfer(sum_of(i, half), i, back, half);
      }
    }
  }

  bool moves(size_t array) const {
    return code_.arrays[array].kind != Array::OverflowCount && !code_.arrays[array].stays;
  }
  Address step_of(size_t array) { return cursor(array, offsetof(Cursor, step)); }

  template <class Body>
  void down_rows(const Body& body) {
    Xbyak::Label row;
    L(row);
    body();
    for (size_t i = 0; i < code_.arrays.size(); ++i) {
      if (!moves(i)) continue;
      if (i >= pointers_.size()) mov(rax, step_of(i));
      i < pointers_.size() ? add(pointers_[i], step_of(i)) : add(cursor(i), rax);
    }
    dec(rows_);
    jnz(row, T_NEAR);
  }

  /// Emits the loops over columns: the unrolled one, less unrolled ones for the remainder, and the
  /// masked tail.
  template <class Body>
  void across_columns(const Body& body) {
    xor_(column_, column_);
    for (int copies = held_.copies; copies > 0; copies /= 2) {
      Xbyak::Label start, test;
      jmp(test, T_NEAR);
      L(start);
      body(copies);
      add(column_, copies * lanes_);
      L(test);
      lea(rax, ptr[column_ + copies * lanes_]);
      cmp(rax, columns_);
      jle(start, T_NEAR);
    }
    if (!code_.has_tails) return;
    Xbyak::Label end;
    cmp(column_, columns_);
    je(end, T_NEAR);
    begin_tail();
    is_in_tail_ = true;
    body(1);
    is_in_tail_ = false;
    L(end);
  }

  void emit_row() {
    load_held(1, true);
    across_columns([&](int copies) { emit_lines(copies); });
    for (size_t i = 0; i < code_.arrays.size(); ++i) {
      if (code_.arrays[i].kind != Array::RowSums) continue;
      vmovups(ptr[pointer(i)], sum_of(i));
      vxorps(sum_of(i), sum_of(i), sum_of(i));
    }
  }

  /// Emits the loop down all rows for `copies` vectors of columns, and then rewinds the pointers.
  /// The number of rows is saved on the stack.
  void emit_column(int copies) {
    load_held(copies, true);
    move_column_sums(copies, false);
    down_rows([&] { emit_lines(copies); });
    move_column_sums(copies, true);
    mov(rows_, qword[rsp]);
    for (size_t i = 0; i < code_.arrays.size(); ++i) {
      if (!moves(i)) continue;
      mov(rax, rows_);
      imul(rax, step_of(i));
      i < pointers_.size() ? sub(pointers_[i], rax) : sub(cursor(i), rax);
    }
  }

  /// Software prefetch is needed because the hardware prefetcher stops at each page boundary.
  void emit_prefetch(int copies) {
    for (size_t i = 0; i < code_.arrays.size(); ++i) {
      const Array& array = code_.arrays[i];
      const bool is_tensor = array.kind == Array::Source || array.kind == Array::Target;
      if (!is_tensor || array.streamed || !array.view->is_plain()) continue;
      const auto size = static_cast<int>(size_of(array.dtype));
      const Prefetcher::Hint hint =
          Prefetcher::kHints[array.kind == Array::Target ? Prefetcher::Write : Prefetcher::Read];
      mov(rax, pointer(i));
      add(rax, cursor(i, offsetof(Cursor, lead)));
      for (int at = 0; at < copies * lanes_ * size; at += 64) {
        const Address line = ptr[rax + column_ * size + at];
        hint == Prefetcher::ToL1Exclusive ? prefetchw(line)
        : hint == Prefetcher::ToL1        ? prefetcht0(line)
                                          : prefetcht1(line);
      }
    }
  }

  void emit_lines(int copies) {
    if (code_.prefetches) emit_prefetch(copies);
    for (int index = 0; index < std::ssize(code_.lines); ++index) {
      const Line& line = code_.lines[index];
      for (copy_ = 0; copy_ < copies; ++copy_) {
        if (line.code >= Store) {
          emit_store(line);
        } else if (line.code >= Sum) {
          emit_sum(index);
        } else if (registers_.of[index] >= 0 && is_in_mask_register(code_, index)) {
          const Ymm a = in_register(line.operands[0], other_spare_);
          vcmpps(mask_of(index), a, anywhere(line.operands[1], spare_), predicate_of(line.code));
        } else if (registers_.of[index] >= 0) {
          line.code == Load ? emit_load(line, register_of(index)) : emit(line, register_of(index));
        }
      }
    }
  }

  /// Widens 16 bf16 in the lower half of `y` to float32. The upper half must be zero, since its
  /// last word fills the low bits of each lane.
  void spread_halves(const Ymm& y) {
    vmovups(spare_, table([](uint32_t lane) { return lane << 16 | 31; }));
    vpermw(y, spare_, y);
  }

  /// Loads fp16, bf16 or bool, and converts it to float32.
  void emit_load(const Line& line, const Ymm& y) {
    const DType dtype = code_.arrays[line.number].dtype;
    if (dtype == DType::Float16) return vcvtph2ps(zeroed(y), element(line.number));
    if (dtype == DType::BFloat16 && is_wide(code_)) {
      vmovdqu16(zeroed(lower_half(y)), element(line.number));
      return spread_halves(y);
    }
    if (dtype == DType::BFloat16) {
      vpmovzxwd(y, element(line.number));
      return vpslld(y, y, 16);
    }
    vpmovzxbd(zeroed(y), element(line.number));
    vpminud(y, y, constant(1));
    vcvtdq2ps(y, y);
  }

  void emit_store(const Line& line) {
    const Array& array = code_.arrays[line.number];
    const auto put = [&](const Xmm& x) {
      if (is_in_tail_) return vmovdqu16(masked(element(line.number)), x);
      array.streamed ? vmovntps(element(line.number), x) : vmovups(element(line.number), x);
    };
    Ymm x = in_register(line.operands[0], other_spare_);
    if (line.code == RoundAndStore) {
      vcvtneps2bf16(lower_half(spare_), Xbyak::Zmm(x.getIdx()));
      return put(lower_half(spare_));
    }
    if (array.dtype == DType::BFloat16 && is_wide(code_)) {
      // Gather the odd 16-bit words, which are the upper halves of the floats.
      vmovups(spare_, table([](uint32_t lane) { return lane * 0x40004 + 0x30001; }));
      vpermw(spare_, spare_, x);
      return put(lower_half(spare_));
    }
    if (array.dtype == DType::Float32) return is_in_tail_ ? transfer(x, line.number, true) : put(x);
    if (array.dtype == DType::BFloat16) vpsrld(spare_, std::exchange(x, spare_), 16);
    if (array.dtype == DType::Bool) vcvttps2dq(spare_, std::exchange(x, spare_));
    if (array.dtype == DType::Bool && is_wide(code_))
      return vpmovdb(masked(element(line.number)), x);
    const Xmm halves = lower_half(spare_);
    if (array.dtype == DType::Float16) {
      vcvtps2ph(halves, x, 0);
    } else {
      vextracti128(lower_half(other_spare_), x, 1);
      vpackusdw(halves, lower_half(x), lower_half(other_spare_));
    }
    if (array.dtype != DType::Bool) return put(halves);
    vpackuswb(halves, halves, halves);
    vmovq(element(line.number), halves);
  }

  /// Whether this line and the next are the sum and the sum of squares of one value in double, as
  /// for a variance, with both in registers. They then share one conversion to double.
  bool shares_widening(int index) const {
    if (index < 0 || index + 1 == std::ssize(code_.lines)) return false;
    const Line &first = code_.lines[index], &second = code_.lines[index + 1];
    return first.code == Sum && second.code == SumSquares && first.operands == second.operands &&
           code_.arrays[first.number].kind == code_.arrays[second.number].kind &&
           code_.arrays[first.number].dtype == DType::Float64 && held_.of_sum[first.number] >= 0 &&
           held_.of_sum[second.number] >= 0;
  }

  void emit_sum(int index) {
    if (shares_widening(index - 1)) return;
    const Line& line = code_.lines[index];
    const Array& array = code_.arrays[line.number];
    const bool is_held = held_.of_sum[line.number] >= 0;
    if (line.code == Count && is_wide(code_)) {
      const Xbyak::Opmask counted = mask_of(line.operands[0]);
      if (is_in_tail_) kandw(k6, k7, counted);
      const Ymm sum = sum_of(line.number);
      return vpaddd(sum | (is_in_tail_ ? k6 : counted), sum, constant(1));
    }
    Ymm x = in_register(line.operands[0], other_spare_);
    if (is_in_tail_ && sums_rows(array))
      vandps(other_spare_, std::exchange(x, other_spare_), tail_);
    if (line.code == Count) return vpsubd(sum_of(line.number), sum_of(line.number), x);
    if (array.dtype == DType::Float32) {
      if (is_held) return vaddps(sum_of(line.number), sum_of(line.number), x);
      vaddps(spare_, x, in_array(line.number, tail_spare_));
      return transfer(spare_, line.number, true);
    }
    for (const int half : {0, 1}) {
      const Xmm part = lower_half(half == 1 ? spare_ : x);
      if (half == 1)
        is_wide(code_) ? vextractf32x8(part, Xbyak::Zmm(x.getIdx()), 1) : vextractf128(part, x, 1);
      vcvtps2pd(spare_, part);
      if (is_held) {
        const Ymm sum = sum_of(line.number, half);
        line.code == Sum ? vaddpd(sum, sum, spare_) : vfmadd231pd(sum, spare_, spare_);
        if (shares_widening(index))
          vfmadd231pd(sum_of(code_.lines[index + 1].number, half), spare_, spare_);
        continue;
      }
      const Operand& total = in_array(line.number, tail_spare_, half);
      line.code == Sum ? vaddpd(spare_, spare_, total) : vfmadd213pd(spare_, spare_, total);
      transfer(spare_, line.number, true, half);
    }
  }

  void emit(const Line& line, const Ymm& y) {
    const auto [first, second, third] = line.operands;
    const Ymm a = in_register(first, y);
    if (line.code == MulAdd) {
      if (a.getIdx() != y.getIdx()) vmovaps(y, a);
      const Ymm factor = in_register(second, spare_);
      return vfmadd213ps(y, factor, anywhere(third, other_spare_));
    }
    if (is_wide(code_) && line.code == Keep) return vmovaps(y | mask_of(second) | T_z, a);
    if (is_wide(code_) && line.code == Blend)
      return vblendmps(y | mask_of(third), a, anywhere(second, spare_));
    const Ymm mask = third >= 0 ? in_register(third, other_spare_) : a;
    const Operand& b = second >= 0 ? anywhere(second, spare_) : a;
    const auto count = static_cast<uint8_t>(line.number);
    switch (line.code) {
      case Add: return vaddps(y, a, b);
      case Sub: return vsubps(y, a, b);
      case Mul: return vmulps(y, a, b);
      case Div: return vdivps(y, a, b);
      case Min: return vminps(y, a, b);
      case Max: return vmaxps(y, a, b);
      case Sqrt: return vsqrtps(y, a);
      case Scale: return vscalefps(y, a, b);
      case Floor:
      case Ceil: {
        const uint8_t mode = line.code == Floor ? 9 : 10;  // Round down or up, without exceptions.
        return is_wide(code_) ? vrndscaleps(y, a, mode) : vroundps(y, a, mode);
      }
      case ToHalf: vcvtps2ph(lower_half(spare_), a, 0); return vcvtph2ps(y, lower_half(spare_));
      case ToBfloat16:
        vcvtneps2bf16(lower_half(y), Xbyak::Zmm(a.getIdx()));
        return spread_halves(y);
      case Keep:
      case And: return vandps(y, a, b);
      case Or: return vorps(y, a, b);
      case Xor: return vxorps(y, a, b);
      case Equal:
      case Less:
      case LessEqual:
      case NotLess:
      case Unordered: return vcmpps(y, a, b, predicate_of(line.code));
      case Blend: return vblendvps(y, a, b, mask);
      case AddWords: return vpaddd(y, a, b);
      case SubWords: return vpsubd(y, a, b);
      case ShiftLeft: return vpslld(y, a, count);
      case ShiftRight: return vpsrld(y, a, count);
      default: return vmovaps(y, a);
    }
  }

  const VectorIr& code_;  // These three are needed only by the constructor.
  const Registers& registers_;
  const Held& held_;
  int lanes_;
  Ymm spare_, other_spare_, tail_spare_, tail_;
  // The four arguments, in the System V calling convention. The other registers hold the column
  // index and the row pointers of the first nine arrays.
  const Reg64 cursors_ = rdi, rows_ = rsi, columns_ = rdx, scalars_ = rcx, column_ = r8;
  const std::array<Reg64, 9> pointers_{r9, r10, r11, rbx, rbp, r12, r13, r14, r15};
  std::vector<std::vector<uint32_t>> tables_;
  Xbyak::Label constants_;
  int copy_ = 0;  // The unrolled copy that is being emitted.
  bool is_in_tail_ = false;
  Ymm register_;
  Address address_ = ptr[rax];
};

}  // namespace

X86Code generate_x86(const VectorIr& code) {
  const Registers registers(code);
  const auto is_narrow_array = [](const Array& array) { return size_of(array.dtype) < 4; };
  if (code.has_tails && (is_wide(code) ? registers.mask_count > kMaskRegisters - 2
                                       : std::ranges::any_of(code.arrays, is_narrow_array)))
    return {};
  int copies = std::min(kMaskRegisters / std::max(registers.mask_count, 1), kMostCopies);
  for (; copies > 1; --copies) {
    const Held held(code, registers, copies);
    // A loop down columns should cover whole cache lines, which takes two AVX2 vectors. That gains
    // more than keeping everything in registers.
    const int for_a_line = code.by_columns() && !is_wide(code) ? 2 : 1;
    if (held.is_possible && copies % for_a_line == 0 && (held.has_columns || copies == for_a_line))
      break;
  }
  const Held held(code, registers, copies);
  if (copies == 0 || !held.is_possible) return {};
  try {
    const auto owner = std::make_shared<Assembler>(code, registers, held);
    return {owner->getCode<decltype(X86Code::run)>(), owner, copies * code.lanes};
  } catch (const Xbyak::Error& error) {
    if (error != Xbyak::ERR_CANT_PROTECT && error != Xbyak::ERR_CANT_ALLOC) throw;
    return {};
  }
}

}  // namespace onnxgrad::cpu
#else
onnxgrad::cpu::X86Code onnxgrad::cpu::generate_x86(const VectorIr& /*code*/) { return {}; }
#endif
