// Windows' own header, without its macros that clash with ordinary names.
#pragma once

#ifndef NOMINMAX
#define NOMINMAX
#endif
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
// These need that one first.
#include <psapi.h>
#include <shellapi.h>

#include <memory>

namespace onnxgrad {

struct CloseWin32Handle {
  void operator()(HANDLE handle) const {
    if (handle != INVALID_HANDLE_VALUE) CloseHandle(handle);
  }
};
using Win32Handle = std::unique_ptr<void, CloseWin32Handle>;

}  // namespace onnxgrad
