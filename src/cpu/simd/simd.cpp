// Run-time dispatch: detects the CPU's instruction sets, and fills a Simd table for each.
#include "cpu/simd/simd.hpp"

#include <cstdlib>

#include "core/fail.hpp"
#include "cpu/simd/amx.hpp"
#include "cpu/simd/targets.hpp"
#include "onnxgrad/threads.hpp"

// This must come after targets.hpp, which configures Highway.
#include <hwy/targets.h>

namespace onnxgrad::cpu {

namespace {

/// The instruction sets other than AMX. Detecting AMX asks the operating system for permission to
/// use it, which changes the process's state, so that is done only when needed.
std::vector<Isa> vector_isas() {
  const auto supported = hwy::SupportedTargets() & HWY_TARGETS;
  std::vector<Isa> isas{Isa::Portable};
  if ((supported & HWY_NEON) != 0) isas.push_back(Isa::Neon);
  if ((supported & HWY_AVX2) != 0) isas.push_back(Isa::Avx2);
  if ((supported & HWY_AVX3) != 0) isas.push_back(Isa::Avx512);
  return isas;
}

}  // namespace

std::vector<Isa> available_isas() {
  std::vector<Isa> isas = vector_isas();
  if (isas.back() == Isa::Avx512 && has_amx()) isas.push_back(Isa::Amx);
  return isas;
}

const Simd& simd_for(Isa isa) {
  static const std::array<Simd, 5> tables = [] {
    std::array<Simd, 5> filled{};
    for (const Isa available : vector_isas()) {
      const auto index = static_cast<size_t>(available);
      filled[index].name = std::array{"portable", "neon", "avx2", "avx512"}[index];
      filled[index].has_jit = available >= Isa::Avx2;
      for (const Fillers* family :
           {&kMultiply, &kNibbles, &kSmallM, &kBlocks, &kRegisterPrograms, &kTiles, &kRows,
            &kMaskedSoftmax, &kMaxPool, &kDepthwiseRows, &kGroups, &kWinograd, &kAmxPacking}) {
        (*family)[index](filled[index]);
      }
    }
    filled.back() = filled[static_cast<size_t>(Isa::Avx512)];
    filled.back().name = "amx";
    fill_amx(filled.back());
    return filled;
  }();
  return tables[static_cast<size_t>(isa)];
}

const Simd& default_simd() {
  static const Simd& chosen = []() -> const Simd& {
    const char* wanted = std::getenv("ONNXGRAD_ISA");
    if (wanted == nullptr || *wanted == '\0') return simd_for(available_isas().back());
    std::vector<std::string> names;
    for (const auto list : {vector_isas, available_isas}) {
      names.clear();
      for (const Isa isa : list()) {
        if (names.emplace_back(simd_for(isa).name) == wanted) return simd_for(isa);
      }
    }
    fail("ONNXGRAD_ISA is \"{}\", but this CPU has only {}", wanted, quoted_list(names));
  }();
  return chosen;
}

}  // namespace onnxgrad::cpu

const char* onnxgrad::instruction_set() { return cpu::default_simd().name; }
