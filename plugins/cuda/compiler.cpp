// Compiles generated CUDA source to a cubin, with NVRTC.
#include <dlfcn.h>
#include <nvrtc.h>

#include <filesystem>

#include "driver.hpp"

namespace onnxgrad::cuda {
namespace {

void check_nvrtc(nvrtcResult status, const char* call, const std::string& log = "") {
  if (status != NVRTC_SUCCESS)
    throw Error(std::string(call) + " failed: " + nvrtcGetErrorString(status) + log);
}

/// FMA contraction is off, so that fusing two launches into one kernel does not change any bit.
std::vector<std::string> options_for(int architecture) {
  return {"--gpu-architecture=sm_" + std::to_string(architecture), "--std=c++17", "--fmad=false",
          "--minimal", "--no-cache"};
}

std::string nvrtc_version() {
  int major = 0, minor = 0;
  check_nvrtc(nvrtcVersion(&major, &minor), "nvrtcVersion");
  return std::to_string(major) + "." + std::to_string(minor);
}

}  // namespace

void load_nvrtc_builtins() {
  Dl_info nvrtc{};
  if (dladdr(reinterpret_cast<void*>(&nvrtcVersion), &nvrtc) == 0) return;
  const std::filesystem::path folder = std::filesystem::path(nvrtc.dli_fname).parent_path();
  dlopen((folder / ("libnvrtc-builtins.so." + nvrtc_version())).c_str(), RTLD_LAZY);
}

std::string describe_compiler(int architecture) {
  std::string text = nvrtc_version();
  for (const std::string& option : options_for(architecture)) text += " " + option;
  return text;
}

std::string compile_source(const std::string& source, int architecture) {
  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr),
              "nvrtcCreateProgram");
  const std::shared_ptr<nvrtcProgram> destroys(&program, nvrtcDestroyProgram);
  const std::vector<std::string> options = options_for(architecture);
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());
  const nvrtcResult status =
      nvrtcCompileProgram(program, static_cast<int>(pointers.size()), pointers.data());
  size_t size = 0;
  if (status != NVRTC_SUCCESS) {
    check_nvrtc(nvrtcGetProgramLogSize(program, &size), "nvrtcGetProgramLogSize");
    std::string log(size, '\0');
    check_nvrtc(nvrtcGetProgramLog(program, log.data()), "nvrtcGetProgramLog");
    check_nvrtc(status, "nvrtcCompileProgram", ": " + log);
  }
  check_nvrtc(nvrtcGetCUBINSize(program, &size), "nvrtcGetCUBINSize");
  std::string binary(size, '\0');
  check_nvrtc(nvrtcGetCUBIN(program, binary.data()), "nvrtcGetCUBIN");
  return binary;
}

}  // namespace onnxgrad::cuda
