// Vector code as a loop of AVX2 instructions.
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

constexpr int kLanes = VectorCode::kLanes, kVectorBytes = kLanes * sizeof(float);
constexpr int kFreeRegisters = 14;  // Two more are for the moment.
constexpr int kMostCopies = 4;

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
    std::vector<int> busy_until;
    for (int index = 0; index < std::ssize(of); ++index) {
      const Line& line = code.lines[index];
      if (last_use[index] <= index || line.code <= Scalar) continue;
      if (line.code == Load && code.arrays[line.number].dtype == DType::Float32) continue;
      // Only the first operand is read before the result is written, in every instruction.
      const int first = line.operands[0];
      const bool takes_over = first >= 0 && of[first] >= 0 && last_use[first] == index;
      const auto free = std::ranges::find_if(busy_until, [&](int end) { return end < index; });
      of[index] = takes_over ? of[first] : static_cast<int>(free - busy_until.begin());
      count = std::max(count, of[index] + 1);
      busy_until.resize(count);
      busy_until[of[index]] = last_use[index];
    }
  }

  std::vector<int> of, last_use;
  int count = 1;
};

class Assembler : public Xbyak::CodeGenerator {
 public:
  /// `copies` vectors go through each line together, so that they hide each other's latency.
  Assembler(const VectorCode& code, const Registers& registers, int copies)
      : CodeGenerator(512 + 64 * (copies + 2) * code.lines.size(), Xbyak::DontSetProtectRWE),
        code_(code),
        registers_(registers) {
    const size_t held = std::min(code.arrays.size(), pointers_.size());
    for (size_t i = 0; i < held; ++i) push(pointers_[i]);
    for (size_t i = 0; i < held; ++i) mov(pointers_[i], cursor(i));
    for (size_t i = 0, next = kFreeRegisters; i < code.arrays.size(); ++i) {
      const Ymm sum = sums_.emplace_back(sums_rows(code.arrays[i]) ? static_cast<int>(--next) : 0);
      vxorps(sum, sum, sum);
    }
    Xbyak::Label row;
    L(row);
    emit_row(copies);
    dec(rows_);
    jnz(row, T_NEAR);
    for (size_t i = held; i-- > 0;) pop(pointers_[i]);
    vzeroupper();
    ret();
    align(kVectorBytes);
    L(constants_);
    for (const uint32_t word : words_) {
      for (int lane = 0; lane < kLanes; ++lane) dd(word);
    }
    setProtectModeRE();
  }

 private:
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
    return ptr[pointer(array) + column_ * size + (copy_ * kLanes * size + extra_bytes)];
  }
  Address constant(uint32_t word) {
    const auto index = static_cast<int>(std::ranges::find(words_, word) - words_.begin());
    if (index == std::ssize(words_)) words_.push_back(word);
    return ptr[rip + constants_ + index * kVectorBytes];
  }
  Ymm register_of(int line) const { return Ymm(copy_ * registers_.count + registers_.of[line]); }

  /// A line's value, which may be put in `spare`. It holds until the next call.
  const Operand& anywhere(int index, const Ymm& spare) {
    const Line& line = code_.lines[index];
    if (registers_.of[index] >= 0) return register_ = register_of(index);
    if (line.code == Constant) return address_ = constant(line.number);
    if (line.code == Scalar) return address_ = ptr[scalars_ + line.number * kVectorBytes];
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
      if (sums_rows(code_.arrays[i])) vmovups(ptr[pointer(i)], sums_[i]);
      if (code_.arrays[i].kind == Array::RowSums) vxorps(sums_[i], sums_[i], sums_[i]);
      mov(rax, cursor(i, offsetof(Cursor, step)));
      i < pointers_.size() ? add(pointers_[i], rax) : add(cursor(i), rax);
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
        } else if (registers_.of[index] >= 0) {
          line.code == Load ? emit_load(line, register_of(index)) : emit(line, register_of(index));
        }
      }
    }
    add(column_, copies * kLanes);
    L(test);
    lea(rax, ptr[column_ + copies * kLanes]);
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
    const DType dtype = code_.arrays[line.number].dtype;
    Ymm x = register_of(line.operands[0]);
    if (dtype == DType::Float32) return vmovups(element(line.number), x);
    if (dtype == DType::Float16) return vcvtps2ph(element(line.number), x, 0);
    if (dtype == DType::Bool) vcvttps2dq(ymm14, std::exchange(x, ymm14));
    vextracti128(xmm15, x, 1);
    vpackusdw(xmm14, Xmm(x.getIdx()), xmm15);
    if (dtype == DType::BFloat16) return vmovups(element(line.number), xmm14);
    vpackuswb(xmm14, xmm14, xmm14);
    vmovq(element(line.number), xmm14);
  }

  void emit_sum(const Line& line) {
    const Array& array = code_.arrays[line.number];
    const Ymm& sum = sums_[line.number];
    const Ymm x = in_register(line.operands[0], ymm15);
    if (array.dtype == DType::Float32) {
      if (sums_rows(array)) return vaddps(sum, sum, x);
      vaddps(ymm14, x, element(line.number));
      return vmovups(element(line.number), ymm14);
    }
    for (const int half : {0, 1}) {
      if (half == 1) vextractf128(xmm14, x, 1);
      vcvtps2pd(ymm14, half == 1 ? xmm14 : Xmm(x.getIdx()));
      if (sums_rows(array)) {
        line.code == Sum ? vaddpd(sum, sum, ymm14) : vfmadd231pd(sum, ymm14, ymm14);
        continue;
      }
      const Address total = element(line.number, half * kVectorBytes);
      line.code == Sum ? vaddpd(ymm14, ymm14, total) : vfmadd213pd(ymm14, ymm14, total);
      vmovups(total, ymm14);
    }
  }

  void emit(const Line& line, const Ymm& y) {
    const auto [first, second, third] = line.operands;
    const Ymm a = in_register(first, y);
    if (line.code == MulAdd) {
      if (a.getIdx() != y.getIdx()) vmovaps(y, a);
      const Ymm factor = in_register(second, ymm14);
      return vfmadd213ps(y, factor, anywhere(third, ymm15));
    }
    const Ymm mask = third >= 0 ? in_register(third, ymm15) : a;
    const Operand& b = second >= 0 ? anywhere(second, ymm14) : a;
    const auto count = static_cast<uint8_t>(line.number);
    switch (line.code) {
      case Add: return vaddps(y, a, b);
      case Sub: return vsubps(y, a, b);
      case Mul: return vmulps(y, a, b);
      case Div: return vdivps(y, a, b);
      case Min: return vminps(y, a, b);
      case Max: return vmaxps(y, a, b);
      case Sqrt: return vsqrtps(y, a);
      case Floor: return vroundps(y, a, 9);
      case Ceil: return vroundps(y, a, 10);
      case ToHalf: vcvtps2ph(xmm14, a, 0); return vcvtph2ps(y, xmm14);
      case And: return vandps(y, a, b);
      case Or: return vorps(y, a, b);
      case Xor: return vxorps(y, a, b);
      case Equal: return vcmpeqps(y, a, b);
      case Less: return vcmpltps(y, a, b);
      case LessEqual: return vcmpleps(y, a, b);
      case NotLess: return vcmpnltps(y, a, b);
      case Unordered: return vcmpunordps(y, a, b);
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
      kFreeRegisters - static_cast<int>(std::ranges::count_if(code.arrays, sums_rows));
  if (registers.count > free) return {};
  try {
    const auto owner =
        std::make_shared<Assembler>(code, registers, std::min(free / registers.count, kMostCopies));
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
