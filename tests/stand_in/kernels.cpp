// Generated kernels. The real NVRTC compiles each for sm_90, and some for sm_80 too, and the host's
// compiler makes the copy that runs. The threads of a block take turns at each barrier.
#include <nvrtc.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <csetjmp>
#include <filesystem>
#include <fstream>
#include <future>

#include "stand_in.hpp"

struct Place {
  unsigned x, y, z = 0;
};
extern "C" {
Place threadIdx, blockIdx, blockDim, gridDim;
char* block_memory;
}

struct CUfunc_st {
  void (*entry)(const void*);
  size_t bytes;
  unsigned shared_bytes = 0;
};

namespace stand_in {
namespace {

constexpr int kMostThreads = 256;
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

struct Fiber {
  std::jmp_buf place;
  bool has_ended = true;
  alignas(64) std::array<char, 1 << 16> stack;
};

std::vector<Fiber> fibers;
Fiber* running = nullptr;  // Null for a thread that has none.
std::jmp_buf scheduler;
std::function<void()> thread_body;

void yield() {
  if (_setjmp(running->place) == 0) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (yield();; yield()) {
    thread_body();
    running->has_ended = true;
  }
}

/// Only this first switch is slow.
void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  makecontext(&context, fiber_main, 0);
  running = &fiber;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

/// Returns whether it has ended.
bool resume(Fiber& fiber) {
  running = &fiber;
  fiber.has_ended = false;
  if (_setjmp(scheduler) == 0) _longjmp(fiber.place, 1);
  return std::exchange(running, nullptr)->has_ended;
}

/// All threads of a block must reach the same barriers.
void run_block(bool backwards) {
  const unsigned count = blockDim.x * blockDim.y;
  bool has_ended = false;
  for (int round = 0; !has_ended; ++round) {
    for (unsigned i = 0; i < count; ++i) {
      const unsigned own = backwards ? count - 1 - i : i;
      threadIdx = {own & (blockDim.x - 1), own >> std::countr_zero(blockDim.x)};
      if (i == 0) {
        has_ended = resume(fibers[0]);
      } else if (round == 0 && has_ended) {
        thread_body();
      } else {
        REQUIRE(resume(fibers[i]) == has_ended);
      }
    }
  }
}

/// Every other launch runs in the opposite order, so that a race shows.
void run_grid(Place grid, Place block, std::function<void()> body) {
  static bool backwards = false;
  backwards = !backwards;
  if (fibers.empty()) {
    fibers = std::vector<Fiber>(kMostThreads);
    for (Fiber& fiber : fibers) start(fiber);
  }
  gridDim = grid;
  blockDim = block;
  thread_body = std::move(body);
  for (unsigned i = 0, count = grid.x * grid.y * grid.z; i < count; ++i) {
    const unsigned own = backwards ? count - 1 - i : i;
    blockIdx = {own % grid.x, own / grid.x % grid.y, own / grid.x / grid.y};
    run_block(backwards);
  }
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" void __syncthreads() {
  REQUIRE(running != nullptr);
  yield();
}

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
    std::vector<char> shared(bytes + 64, -1);
    block_memory = shared.data();
    run_grid(grid, block, [&] { function->entry(words.data()); });
    REQUIRE(std::count(shared.end() - 64, shared.end(), char(-1)) == 64);
  });
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
