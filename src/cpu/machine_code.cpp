// Vector code as a loop of AVX2 or AVX-512 instructions.
#include "cpu/vector_code.hpp"

#if defined(__x86_64__)
#include <xbyak/xbyak.h>

#include <algorithm>

namespace onnxgrad::cpu {
namespace {

using Array = VectorCode::Array;
using Line = VectorCode::Line;
using Xbyak::Address;
using Xbyak::Operand;
using Xbyak::Reg64;
using Xbyak::Xmm;
using Xbyak::Ymm;
using enum VectorCode::Code;

constexpr int kMostCopies = 4, kMaskRegisters = 7;

bool is_wide(const VectorCode& code) { return code.lanes == 16; }
/// The last two are for the moment.
int free_registers(const VectorCode& code) { return is_wide(code) ? 30 : 14; }
bool is_in_mask_register(const VectorCode& code, int line) {
  return is_wide(code) && code.lines[line].code >= Equal && code.lines[line].code <= Unordered;
}

uint8_t predicate_of(VectorCode::Code comparison) {
  return std::array<uint8_t, 5>{0, 1, 2, 5, 3}[comparison - Equal];
}

bool sums_rows(const Array& array) { return array.kind >= Array::RowSums; }

/// Which register holds each line's value. Constants and whole vectors of floats stay in memory.
struct Registers {
  explicit Registers(const VectorCode& code) : of(code.lines.size(), -1), last_use(of) {
    for (size_t index = of.size(); index-- > 0;) {
      if (code.lines[index].code >= Sum) last_use[index] = static_cast<int>(index);
      for (const int operand : code.lines[index].operands) {
        if (operand >= 0 && last_use[index] >= 0)
          last_use[operand] = std::max(last_use[operand], static_cast<int>(index));
      }
    }
    std::vector<int> vectors{-1}, masks;  // Until which line each is busy.
    for (int index = 0; index < std::ssize(of); ++index) {
      const Line& line = code.lines[index];
      if (last_use[index] <= index || line.code <= Scalar) continue;
      if (line.code == Load && code.arrays[line.number].dtype == DType::Float32) continue;
      std::vector<int>& busy_until = is_in_mask_register(code, index) ? masks : vectors;
      // Only the first operand is read before the result is written, in every instruction.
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

  std::vector<int> of, last_use;
  int count = 0, mask_count = 0;
};

class Assembler : public Xbyak::CodeGenerator {
 public:
  /// `copies` vectors go through each line together, so that they hide each other's latency.
  Assembler(const VectorCode& code, const Registers& registers, int copies)
      : CodeGenerator(1024 + 64 * (copies + 3) * code.lines.size(), Xbyak::DontSetProtectRWE),
        code_(code),
        registers_(registers),
        lanes_(static_cast<int>(code.lanes)),
        spare_(vector(free_registers(code))),
        other_spare_(vector(free_registers(code) + 1)) {
    const size_t held = std::min(code.arrays.size(), pointers_.size());
    for (size_t i = 0; i < held; ++i) push(pointers_[i]);
    for (size_t i = 0; i < held; ++i) mov(pointers_[i], cursor(i));
    for (size_t i = 0, next = free_registers(code); i < code.arrays.size(); ++i) {
      const Ymm sum =
          sums_.emplace_back(vector(sums_rows(code.arrays[i]) ? static_cast<int>(--next) : 0));
      vxorps(sum, sum, sum);
    }
    Xbyak::Label row;
    L(row);
    emit_row(copies);
    dec(rows_);
    jnz(row, T_NEAR);
    for (size_t i = 0; i < sums_.size(); ++i) {
      if (code.arrays[i].kind == Array::Tally) vmovups(ptr[pointer(i)], sums_[i]);
    }
    for (size_t i = held; i-- > 0;) pop(pointers_[i]);
    vzeroupper();
    ret();
    align(vector_bytes());
    L(constants_);
    for (const uint32_t word : words_) {
      for (int lane = 0; lane < lanes_; ++lane) dd(word);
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
  Reg64 pointer(size_t array) {
    if (array < pointers_.size()) return pointers_[array];
    mov(rax, cursor(array));
    return rax;
  }
  Address element(size_t array, int extra_bytes = 0) {
    const auto size = static_cast<int>(size_of(code_.arrays[array].dtype));
    return ptr[pointer(array) + column_ * size + (copy_ * lanes_ * size + extra_bytes)];
  }
  Address constant(uint32_t word) {
    const auto index = static_cast<int>(std::ranges::find(words_, word) - words_.begin());
    if (index == std::ssize(words_)) words_.push_back(word);
    return ptr[rip + constants_ + index * vector_bytes()];
  }
  Ymm register_of(int line) const { return vector(copy_ * registers_.count + registers_.of[line]); }
  Xbyak::Opmask mask_of(int line) const {
    return Xbyak::Opmask(1 + copy_ * registers_.mask_count + registers_.of[line]);
  }

  /// A line's value, which may be put in `spare`. It holds until the next call.
  const Operand& anywhere(int index, const Ymm& spare) {
    const Line& line = code_.lines[index];
    if (registers_.of[index] >= 0) return register_ = register_of(index);
    if (line.code == Constant) return address_ = constant(line.number);
    if (line.code == Scalar) return address_ = ptr[scalars_ + line.number * vector_bytes()];
    const ir::View* view = code_.arrays[line.number].view;
    if (view == nullptr || view->strides.back() != 0) return address_ = element(line.number);
    vbroadcastss(spare, ptr[pointer(line.number)]);
    return register_ = spare;
  }
  Ymm in_register(int index, const Ymm& spare) {
    const Operand& found = anywhere(index, spare);
    if (!found.isMEM()) return register_;
    vmovups(spare, found);
    return spare;
  }

  void emit_row(int copies) {
    xor_(column_, column_);
    if (copies > 1) emit_columns(copies);
    emit_columns(1);
    for (size_t i = 0; i < sums_.size(); ++i) {
      if (code_.arrays[i].kind == Array::Tally) continue;
      if (code_.arrays[i].kind == Array::RowSums) {
        vmovups(ptr[pointer(i)], sums_[i]);
        vxorps(sums_[i], sums_[i], sums_[i]);
      }
      const Address step = cursor(i, offsetof(Cursor, step));
      if (i >= pointers_.size()) mov(rax, step);
      i < pointers_.size() ? add(pointers_[i], step) : add(cursor(i), rax);
    }
  }

  void emit_columns(int copies) {
    Xbyak::Label start, test;
    jmp(test, T_NEAR);
    L(start);
    for (int index = 0; index < std::ssize(code_.lines); ++index) {
      const Line& line = code_.lines[index];
      for (copy_ = 0; copy_ < copies; ++copy_) {
        if (line.code == Store) {
          emit_store(line);
        } else if (line.code >= Sum) {
          emit_sum(line);
        } else if (registers_.of[index] >= 0 && is_in_mask_register(code_, index)) {
          const Ymm a = in_register(line.operands[0], other_spare_);
          vcmpps(mask_of(index), a, anywhere(line.operands[1], spare_), predicate_of(line.code));
        } else if (registers_.of[index] >= 0) {
          line.code == Load ? emit_load(line, register_of(index)) : emit(line, register_of(index));
        }
      }
    }
    add(column_, copies * lanes_);
    L(test);
    lea(rax, ptr[column_ + copies * lanes_]);
    cmp(rax, columns_);
    jle(start, T_NEAR);
  }

  void emit_load(const Line& line, const Ymm& y) {
    const DType dtype = code_.arrays[line.number].dtype;
    if (dtype == DType::Float16) return vcvtph2ps(y, element(line.number));
    if (dtype == DType::BFloat16) {
      vpmovzxwd(y, element(line.number));
      return vpslld(y, y, 16);
    }
    vpmovzxbd(y, element(line.number));
    vpminud(y, y, constant(1));
    vcvtdq2ps(y, y);
  }

  void emit_store(const Line& line) {
    const Array& array = code_.arrays[line.number];
    const auto put = [&](const Xmm& x) {
      array.streamed ? vmovntps(element(line.number), x) : vmovups(element(line.number), x);
    };
    Ymm x = register_of(line.operands[0]);
    if (array.dtype == DType::Float32) return put(x);
    if (array.dtype == DType::Bool) vcvttps2dq(spare_, std::exchange(x, spare_));
    if (array.dtype == DType::Bool && is_wide(code_)) return vpmovdb(element(line.number), x);
    const Xmm halves = lower_half(spare_);
    if (array.dtype == DType::Float16) {
      vcvtps2ph(halves, x, 0);
    } else if (is_wide(code_)) {
      vpmovdw(halves, x);
    } else {
      vextracti128(lower_half(other_spare_), x, 1);
      vpackusdw(halves, lower_half(x), lower_half(other_spare_));
    }
    if (array.dtype != DType::Bool) return put(halves);
    vpackuswb(halves, halves, halves);
    vmovq(element(line.number), halves);
  }

  void emit_sum(const Line& line) {
    const Array& array = code_.arrays[line.number];
    const Ymm& sum = sums_[line.number];
    if (line.code == Count) {
      return is_wide(code_) ? vpaddd(sum | mask_of(line.operands[0]), sum, constant(1))
                            : vpsubd(sum, sum, register_of(line.operands[0]));
    }
    const Ymm x = in_register(line.operands[0], other_spare_);
    if (array.dtype == DType::Float32) {
      if (sums_rows(array)) return vaddps(sum, sum, x);
      vaddps(spare_, x, element(line.number));
      return vmovups(element(line.number), spare_);
    }
    for (const int half : {0, 1}) {
      const Xmm part = lower_half(half == 1 ? spare_ : x);
      if (half == 1)
        is_wide(code_) ? vextractf32x8(part, Xbyak::Zmm(x.getIdx()), 1) : vextractf128(part, x, 1);
      vcvtps2pd(spare_, part);
      if (sums_rows(array)) {
        line.code == Sum ? vaddpd(sum, sum, spare_) : vfmadd231pd(sum, spare_, spare_);
        continue;
      }
      const Address total = element(line.number, half * vector_bytes());
      line.code == Sum ? vaddpd(spare_, spare_, total) : vfmadd213pd(spare_, spare_, total);
      vmovups(total, spare_);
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
        const uint8_t mode = line.code == Floor ? 9 : 10;
        return is_wide(code_) ? vrndscaleps(y, a, mode) : vroundps(y, a, mode);
      }
      case ToHalf: vcvtps2ph(lower_half(spare_), a, 0); return vcvtph2ps(y, lower_half(spare_));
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

  const VectorCode& code_;  // These two are needed only by the constructor.
  const Registers& registers_;
  int lanes_;
  Ymm spare_, other_spare_;
  // The arguments of the System V calling convention, and what is left.
  const Reg64 cursors_ = rdi, rows_ = rsi, columns_ = rdx, scalars_ = rcx, column_ = r8;
  const std::array<Reg64, 9> pointers_{r9, r10, r11, rbx, rbp, r12, r13, r14, r15};
  std::vector<Ymm> sums_;  // For each array that sums rows.
  std::vector<uint32_t> words_;
  Xbyak::Label constants_;
  int copy_ = 0;
  Ymm register_;
  Address address_ = ptr[rax];
};

}  // namespace

MachineCode to_machine_code(const VectorCode& code) {
  const Registers registers(code);
  const auto free =
      free_registers(code) - static_cast<int>(std::ranges::count_if(code.arrays, sums_rows));
  const int copies = std::min(
      {free / registers.count, kMaskRegisters / std::max(registers.mask_count, 1), kMostCopies});
  if (copies <= 0) return {};
  try {
    const auto owner = std::make_shared<Assembler>(code, registers, copies);
    return {owner->getCode<decltype(MachineCode::run)>(), owner};
  } catch (const Xbyak::Error& error) {
    if (error != Xbyak::ERR_CANT_PROTECT && error != Xbyak::ERR_CANT_ALLOC) throw;
    return {};
  }
}

}  // namespace onnxgrad::cpu
#else
onnxgrad::cpu::MachineCode onnxgrad::cpu::to_machine_code(const VectorCode& /*code*/) { return {}; }
#endif
