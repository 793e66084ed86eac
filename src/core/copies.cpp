// Tasks are split at huge page boundaries, so that no two threads fault on the same page.
#include "core/copies.hpp"

#include <cstring>
#include <utility>

#include "core/thread_pool.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kHugePage = 2 << 20;
// Limits on a batch. Its source and target are both resident while it is copied, and each pending
// copy may keep a file mapped.
constexpr size_t kMostBytes = 32 << 20, kMostCopies = 1024;

}  // namespace

void Copies::add(Tensor target, std::string_view source, std::shared_ptr<const MappedFile> file) {
  waiting_.push_back({std::move(target), source, std::move(file)});
  bytes_ += source.size();
  if (bytes_ >= kMostBytes || waiting_.size() >= kMostCopies) finish();
}

void Copies::finish() {
  std::vector<std::pair<char*, std::string_view>> pieces;
  for (const Copy& copy : waiting_) {
    for (size_t done = 0; done < copy.source.size(); done += pieces.back().second.size()) {
      char* const target = static_cast<char*>(copy.target.data()) + done;
      const size_t room = kHugePage - reinterpret_cast<uintptr_t>(target) % kHugePage;
      pieces.emplace_back(target, copy.source.substr(done, room));
    }
  }
  run_without_pool(std::ssize(pieces), static_cast<int64_t>(bytes_ / kHugePage), [&](int64_t task) {
    const auto& [target, source] = pieces[task];
    std::memcpy(target, source.data(), source.size());
  });
  const MappedFile* released = nullptr;
  for (const Copy& copy : waiting_) {
    if (copy.file && std::exchange(released, copy.file.get()) != copy.file.get())
      copy.file->release_pages();
  }
  waiting_.clear();
  bytes_ = 0;
}

}  // namespace onnxgrad
