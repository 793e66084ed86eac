// The structs behind the C interface's opaque handles, and helpers that turn exceptions into error
// handles.
#pragma once

#include <atomic>
#include <mutex>

#include "core/fail.hpp"
#include "onnxgrad/onnxgrad.h"
#include "options/settings.hpp"

struct onnxgrad_error {
  int32_t code;
  std::string message;
};

struct onnxgrad_options {
  onnxgrad::settings::Settings settings;
  /// The topics that took each key. Some, such as "seed", are in more than one.
  std::map<std::string, std::vector<onnxgrad::settings::Topic>> given;
};

struct onnxgrad_bytes {
  std::string bytes;
};

struct onnxgrad_names {
  std::vector<std::string> names;
};

struct onnxgrad_tensors {
  onnxgrad::Tensors tensors;  // Each is contiguous, and is never written.
};

struct onnxgrad_data {
  onnxgrad::Data data;
};

struct onnxgrad_tokenizer {
  onnxgrad::Tokenizer tokenizer;
};

struct onnxgrad_model {
  onnxgrad::Model model;
  mutable std::map<std::string, onnxgrad::Shape> declared{};  // The shapes that were handed out.
  mutable std::mutex mutex{};
};

struct onnxgrad_trainer {
  onnxgrad::Trainer trainer;
  std::atomic<bool> is_cancelled = false;
  std::function<void(const onnxgrad::Metrics&)> on_batch{};
};

namespace onnxgrad::c {

/// Thrown to cancel a run. It does not derive from Error, so `fit` always saves its checkpoint.
struct Cancelled {};

/// An error handle for the exception that is being handled.
onnxgrad_error* current_error() noexcept;

template <class Work>
onnxgrad_error* guarded(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

template <class T>
T* needed(T* pointer, const char* name) {
  if (pointer == nullptr) fail("{} must not be NULL", name);
  return pointer;
}

/// Gives the caller a new handle, with what `make` returns in it.
template <class Handle, class Make>
onnxgrad_error* made(Handle** result, const Make& make) noexcept {
  return guarded([&] {
    *needed(result, "the place for the result") = nullptr;
    *result = new Handle{make()};  // NOLINT(bugprone-unhandled-exception-at-new)
  });
}

template <class T, class Value>
void give(T* result, const Value& value) {
  if (result != nullptr) *result = value;
}

inline std::string_view bytes_at(const void* bytes, size_t size) {
  return size == 0 ? "" : std::string_view(static_cast<const char*>(needed(bytes, "bytes")), size);
}

inline const Tensors& tensors_in(const onnxgrad_tensors* handle, const char* name) {
  return needed(handle, name)->tensors;
}

inline Model model_in(const onnxgrad_model* handle) { return needed(handle, "model")->model; }

inline std::vector<std::string> listed(const char* const* names, size_t count) {
  std::vector<std::string> list;
  for (size_t i = 0; i < count; ++i) list.emplace_back(needed(needed(names, "names")[i], "a name"));
  return list;
}

Tensors contiguous(Tensors tensors);
/// The settings in `options`, which may be null. Refuses any key outside `topics`.
settings::Settings settings_for(const onnxgrad_options* options, const char* call,
                                const std::vector<settings::Topic>& topics);

}  // namespace onnxgrad::c
