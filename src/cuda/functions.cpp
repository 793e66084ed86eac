// A cache file holds a checksum and then the cubin. It is named by a digest of the source and of
// the compiler's version and options.
#include "cuda/functions.hpp"

#include <mutex>

#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "core/random.hpp"
#include "core/thread_pool.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr std::string_view kPrelude =
#include <cuda_prelude.inc>
    ;

std::string digest_of(std::string_view text) {
  std::array<uint64_t, 2> halves{1, 2};
  for (const char byte : text) {
    for (uint64_t& half : halves) half = random_bits(half, static_cast<unsigned char>(byte));
  }
  return fmt::format("{:016x}", fmt::join(halves, ""));
}

/// Empty if there is none.
std::filesystem::path cache_folder() {
  for (const auto& [variable, rest] : {std::pair("ONNXGRAD_CACHE", "."),
                                       {"XDG_CACHE_HOME", "onnxgrad"},
                                       {"HOME", ".cache/onnxgrad"}}) {
    if (const char* given = std::getenv(variable); given != nullptr && given[0] != '\0')
      return std::filesystem::path(given) / rest;
  }
  return {};
}

/// Empty if the file is absent or damaged.
std::string read_cached(const std::filesystem::path& path) try {
  const MappedFile file(path);
  const size_t length = std::min(digest_of("").size(), file.bytes().size());
  const std::string_view binary = file.bytes().substr(length);
  return std::string(file.bytes().substr(0, length) == digest_of(binary) ? binary : "");
} catch (const Error&) {
  return {};
}

void write_cached(const std::filesystem::path& path, const std::string& binary) try {
  std::filesystem::create_directories(path.parent_path());
  AtomicFile file(path);
  file.write(digest_of(binary) + binary);
  file.commit();
} catch (const std::runtime_error&) {
  // A cache that cannot be written costs only time.
}

struct Binary {
  std::string name, bytes;
};

Binary binary_of(const Gpu& gpu, const Function& function) {
  const std::string start = function.head + std::string(kPrelude);
  Binary binary{"kernel_" + digest_of(gpu.compiler() + start + function.body), {}};
  const std::filesystem::path folder = cache_folder(), path = folder / (binary.name + ".cubin");
  if (!folder.empty()) binary.bytes = read_cached(path);
  if (!binary.bytes.empty()) return binary;
  binary.bytes =
      gpu.compile(fmt::format("{}\nextern \"C\" __global__ void __launch_bounds__(256) {}(const "
                              "__grid_constant__ Jobs jobs) {{\n"
                              "const Words& words = jobs.at[kJobs > 1 ? blockIdx.z : 0];\n{}}}\n",
                              start, binary.name, function.body));
  if (!folder.empty()) write_cached(path, binary.bytes);
  return binary;
}

}  // namespace

Function& function_for(const Gpu& gpu, const std::string& head, const std::string& body) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::pair<int, std::string>, Function>;
  const std::lock_guard lock(mutex);
  const auto [found, is_new] = all.try_emplace({gpu.ordinal(), head + body});
  if (is_new) {
    found->second.head = head;
    found->second.body = body;
  }
  return found->second;
}

void load_all(Gpu& gpu, std::vector<Function*> functions) {
  std::erase_if(functions, [](const Function* each) { return each->loaded != nullptr; });
  std::ranges::sort(functions);
  functions.erase(std::unique(functions.begin(), functions.end()), functions.end());
  std::vector<Binary> binaries(functions.size());
  run_without_pool(std::ssize(functions), get_threads(),
                   [&](int64_t i) { binaries[i] = binary_of(gpu, *functions[i]); });
  for (size_t i = 0; i < functions.size(); ++i)
    functions[i]->loaded = gpu.load(binaries[i].bytes, binaries[i].name);
}

}  // namespace onnxgrad::cuda
