// Batches copies into freshly allocated tensors, until there is enough work for all threads.
#pragma once

#include <string_view>
#include <vector>

#include "core/platform/files.hpp"
#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

/// Most of the time goes to first-touch page faults, which threads can take in parallel.
class Copies {
 public:
  /// `source` must last until `finish`, or lie in `file`, whose pages are then released.
  void add(Tensor target, std::string_view source, std::shared_ptr<const MappedFile> file);
  /// Only after this do the tensors hold their values.
  void finish();

 private:
  struct Copy {
    Tensor target;
    std::string_view source;
    std::shared_ptr<const MappedFile> file;
  };

  std::vector<Copy> waiting_;
  size_t bytes_ = 0;
};

}  // namespace onnxgrad
