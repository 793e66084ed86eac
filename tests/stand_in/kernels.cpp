// Generated kernels. The real NVRTC compiles each for sm_90, and some for sm_80 too, and the host's
// compiler makes the copy that runs.
#include <nvrtc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <future>

#include "threads.hpp"

struct CUfunc_st {
  void (*entry)(const void*);
  size_t bytes;
  unsigned shared_bytes = 0;
};

namespace stand_in {
namespace {

const std::string kNvrtc = fmt::format("libnvrtc.so.{}", CUDA_VERSION / 1000);

thread_local std::string last_source;

std::string library_of(const std::string& name) { return KERNEL_FOLDER "/" + name + ".so"; }

/// Misaligned accesses and overflowing indices trap.
bool compile_for_host(const std::string& source) {
  const size_t start = source.rfind("kernel_");
  const std::string name = source.substr(start, source.find('(', start) - start);
  const std::string own = fmt::format("{}.{}", library_of(name), gettid());
  std::filesystem::create_directories(KERNEL_FOLDER);
  std::ofstream(own + ".cu") << source << "extern \"C\" void entry(const Jobs* jobs) { " << name
                             << "(*jobs); }\nextern \"C\" const long bytes = sizeof(Jobs);\n";
  const std::string command = fmt::format(
      "'{}' -std=c++17 -Og -w -pipe -shared -fPIC -nostdlib -fvisibility-inlines-hidden "
      "-fno-strict-aliasing -ffp-contract=off "
      "-fsanitize=alignment,signed-integer-overflow,integer-divide-by-zero "
      "-fsanitize-undefined-trap-on-error "
      "-include '{}' -x c++ '{}.cu' -o '{}'",
      HOST_COMPILER, HOST_HEADER, own, own);
  if (std::system(command.c_str()) != 0) return false;
  std::filesystem::rename(own + ".cu", KERNEL_FOLDER "/" + name + ".cu");
  std::filesystem::rename(own, library_of(name));
  return true;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int count, const char* const* headers, const char* const* names) {
  last_source = source;
  return REAL(kNvrtc.c_str(), nvrtcCreateProgram)(program, source, name, count, headers, names);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* given) {
  stand_in::count("compiled");
  std::future<bool> for_host = std::async(std::launch::async, compile_for_host, last_source);
  const auto compile = REAL(kNvrtc.c_str(), nvrtcCompileProgram);
  if (const nvrtcResult status = compile(program, count, given); status != NVRTC_SUCCESS)
    return status;
  std::vector options(given, given + count);
  REQUIRE(options[0] == std::string_view("--gpu-architecture=sm_90") && for_host.get());
  // Only attention and LSTM have instructions or resources that an older GPU could lack.
  const std::string_view body = std::string_view(last_source).substr(last_source.rfind("kernel_"));
  if (body.find("attention<") == body.npos && body.find("lstm") == body.npos &&
      std::hash<std::string_view>()(body) % 8 != 0)
    return NVRTC_SUCCESS;
  options[0] = "--gpu-architecture=sm_80";
  nvrtcProgram other = nullptr;
  REAL(kNvrtc.c_str(), nvrtcCreateProgram)(&other, last_source.c_str(), "", 0, nullptr, nullptr);
  REQUIRE(compile(other, count, options.data()) == NVRTC_SUCCESS);
  REAL(kNvrtc.c_str(), nvrtcDestroyProgram)(&other);
  return NVRTC_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const Call call;
  REQUIRE(!is_capturing() && std::string_view(static_cast<const char*>(image) + 1, 3) == "ELF");
  *module = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  const Call call;
  void* const library = dlopen(library_of(name).c_str(), RTLD_NOW);
  if (library == nullptr) broken(dlerror(), __FILE__, __LINE__);
  *function = new CUfunc_st{reinterpret_cast<void (*)(const void*)>(dlsym(library, "entry")),
                            *static_cast<size_t*>(dlsym(library, "bytes"))};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  const Call call;
  REQUIRE(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= kMostSharedBytes);
  function->shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned bytes, CUstream stream, void** arguments,
                        void** extra) {
  const Call call;
  const Place grid{blocks_x, blocks_y, blocks_z}, block{threads_x, threads_y};
  REQUIRE(grid.x > 0 && grid.x < 1U << 31 && grid.y > 0 && grid.y < 1U << 16 && grid.z > 0 &&
          grid.z < 1U << 16);
  REQUIRE(std::has_single_bit(block.x * block.y) && block.x * block.y <= kMostThreads &&
          threads_z == 1);
  REQUIRE(bytes <= function->shared_bytes && extra == nullptr && function->bytes <= 32764);
  count("launches");
  if (is("dry")) return queue(stream, [] {}), CUDA_SUCCESS;
  const auto* first = static_cast<const int64_t*>(arguments[0]);
  queue(stream, [=, words = std::vector(first, first + function->bytes / sizeof(int64_t))] {
    run_grid(grid, block, bytes, [&] { function->entry(words.data()); });
  });
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
