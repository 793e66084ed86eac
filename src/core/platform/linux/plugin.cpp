// Finding plug-ins, and loading them with dlopen.
#include "core/platform/plugin.hpp"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "core/fail.hpp"

namespace onnxgrad {
namespace {

/// The folder of the executable, module or library that this code is linked into.
std::filesystem::path own_folder() {
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_folder), &info, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool is_program = object == nullptr || object->l_name[0] == '\0';
  std::error_code ignored;
  return std::filesystem::canonical(is_program ? "/proc/self/exe" : object->l_name, ignored)
      .parent_path();
}

}  // namespace

void* plugin_entry(const std::string& name) {
  const std::string file = fmt::format("libonnxgrad_{}.so", name);
  std::filesystem::path path = file;
  std::error_code ignored;
  for (const char* folder : {"../onnxgrad", "../lib/onnxgrad", "libs", "."}) {
    if (exists(own_folder() / folder / file, ignored)) path = own_folder() / folder / file;
  }
  // Open MPI's own plug-ins need its symbols to be global.
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) fail("{}", dlerror());
  const auto* release = static_cast<const char*>(dlsym(library, "onnxgrad_plugin_release"));
  void* const entry = dlsym(library, ("onnxgrad_" + name).c_str());
  if (entry == nullptr || release == nullptr || release != std::string_view(ONNXGRAD_VERSION))
    fail("{} is not of this release, {}", path.string(), ONNXGRAD_VERSION);
  return entry;
}

}  // namespace onnxgrad
