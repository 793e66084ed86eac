// Large tensors whose elements need not stay in memory.
//
// Such a tensor keeps its address for life, so compiled programs and views do not notice where its
// elements are kept. If that is elsewhere, they are resident only while a Pin holds them. An
// executor pins what each launch uses. All other access goes through Tensor, which keeps the last
// two that a thread has used: a pointer from `data()` lasts until two others have been used.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "core/platform/files.hpp"
#include "core/platform/pages.hpp"
#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

/// Smaller tensors always stay in memory.
constexpr size_t kSmallestPageable = 256 << 10;

/// The memory of one such tensor.
class Pageable {
 public:
  /// Where the elements are kept. Those of an Origin can be made again, as from the model's file.
  enum Home : uint8_t { Memory, ScratchFile, Origin, Replicas };

  /// How they come from a home other than memory.
  class Store {
   public:
    virtual ~Store() = default;
    virtual Home home() const = 0;
    /// May start to load, without waiting. `poll` then keeps that going.
    virtual void prefetch(Bytes /*memory*/) {}
    virtual void poll() {}
    virtual void load(Bytes memory, bool will_write) = 0;
    virtual void drop(Bytes memory) = 0;
  };

  explicit Pageable(size_t bytes);
  ~Pageable();
  Pageable(const Pageable&) = delete;
  Pageable& operator=(const Pageable&) = delete;

  /// Zeros, which are pageable unless they are few. `strides` are dense.
  static Tensor zeros(DType dtype, const Shape& shape, const Strides& strides);
  /// Null unless `tensor` is a view of pageable memory.
  static std::shared_ptr<Pageable> of(const Tensor& tensor);
  static Home home_of(const Tensor& tensor);
  /// Whether any in this process has another home than memory.
  static bool are_any_out();
  /// Changes whenever one is made or moved.
  static uint64_t revision();

  Bytes memory() const { return memory_; }
  Home home() const { return home_; }
  const Store* store() const { return store_.get(); }

  /// Gives it another home, which already has its elements.
  void move_to(std::unique_ptr<Store> store);
  void move_to_scratch_file();
  /// Only from an Origin. Writing to such a tensor does this too.
  void move_to_memory();
  /// Drops what is loaded even if it is pinned, since its home has newer elements.
  void invalidate();

 private:
  friend class Pin;
  void load(bool will_write);
  void set_store(std::unique_ptr<Store> store);
  void drop();

  std::shared_ptr<void> block_;
  Bytes memory_;
  std::recursive_mutex mutex_;
  std::unique_ptr<Store> store_;
  std::atomic<Home> home_ = Memory;
  int pins_ = 0;
  enum : uint8_t { Absent, Coming, Loaded } presence_ = Loaded;
};

class Pin {
 public:
  Pin() = default;
  /// It loads nothing yet.
  explicit Pin(const std::shared_ptr<Pageable>& pageable);
  ~Pin();
  Pin(Pin&& other) noexcept = default;
  Pin& operator=(Pin&& other) noexcept;

  /// Starts to load, or keeps that going.
  void prefetch() const;
  void load(bool will_write) const;

  /// Must precede the host's access to a tensor's elements.
  static void use(const Tensor& tensor, bool will_write);
  /// Lets go of what this thread has used last.
  static void release_recent();

 private:
  std::weak_ptr<Pageable> pageable_;
};

/// A tensor that `fill` writes whenever it is needed, or at once if it is small.
Tensor on_demand(DType dtype, const Shape& shape, const Strides& strides,
                 std::function<void(const Tensor&)> fill);
/// `source` with another type or layout, as it is at the time of each use.
Tensor copy_on_demand(const Tensor& source, DType dtype, const Strides& strides);
/// The row-major elements at `start`, which lies in `file` and may be misaligned.
Tensor read_on_demand(DType dtype, const Shape& shape, const void* start,
                      std::shared_ptr<const MappedFile> file);
/// The same view, which loads nothing. Its elements must be ones that never leave memory.
Tensor without_paging(const Tensor& view);

}  // namespace onnxgrad
