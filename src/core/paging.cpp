// A pageable tensor's owner has a deleter of its own type, through which any view finds it.
#include "core/paging.hpp"

#include <array>
#include <cstring>

#include "core/device_copy.hpp"
#include "core/platform/memory.hpp"
#include "core/platform/threads.hpp"
#include "core/shape.hpp"
#include "core/thread_pool.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad {
namespace {

std::atomic<int64_t> pageables_out = 0;
std::atomic<uint64_t> paging_revision = 0;

/// The latest is last.
std::array<Pin, 2>& recent_pins() {
  return per_thread([] { return std::array<Pin, 2>(); });
}

struct PageableOwner {
  std::shared_ptr<Pageable> pageable;
  void operator()(const void* /*start*/) { pageable.reset(); }
};

class InScratchFile : public Pageable::Store {
 public:
  Pageable::Home home() const override { return Pageable::ScratchFile; }
  void prefetch(Bytes memory) override { prefetch_file_pages(memory); }
  void load(Bytes memory, bool will_write) override {
    if (!will_write) return;
    // The file system's work for each page is most of what such a tensor costs.
    constexpr int64_t kTask = 512 << 10;
    const int64_t bytes = std::ssize(memory), tasks = ceil_div(bytes, kTask);
    const int64_t threads = std::min<int64_t>(get_threads(), tasks),
                  share = ceil_div(tasks, threads) * kTask;
    parallel_for(ceil_div(bytes, share), get_threads(), [&](int64_t task, int /*worker*/) {
      populate_file_pages(memory.subspan(task * share, std::min(share, bytes - task * share)));
    });
  }
  void drop(Bytes memory) override { release_file_pages(memory); }
};

class FromOrigin : public Pageable::Store {
 public:
  explicit FromOrigin(std::function<void()> fill) : fill_(std::move(fill)) {}
  Pageable::Home home() const override { return Pageable::Origin; }
  void load(Bytes memory, bool /*will_write*/) override {
    allow_pages(memory);
    // What filling uses must not push out what the caller has just used.
    std::array<Pin, 2> callers = std::move(recent_pins());
    fill_();
    recent_pins() = std::move(callers);
  }
  void drop(Bytes memory) override { discard_pages(memory); }

 private:
  std::function<void()> fill_;
};

}  // namespace

Pageable::Pageable(size_t bytes)
    : block_(allocate_pages(bytes)), memory_(static_cast<char*>(block_.get()), bytes) {
  ++paging_revision;
}

Pageable::~Pageable() { pageables_out -= store_ ? 1 : 0; }

Tensor Pageable::zeros(DType dtype, const Shape& shape, const Strides& strides) {
  check_shape(shape);
  const size_t bytes = element_count(shape) * size_of(dtype);
  if (bytes < kSmallestPageable) return Tensor::zeros(dtype, shape).view(shape, strides);
  const auto pageable = std::make_shared<Pageable>(bytes);
  const void* start = pageable->memory_.data();
  return {dtype, shape, strides, start,
          std::shared_ptr<const void>(start, PageableOwner{pageable})};
}

std::shared_ptr<Pageable> Pageable::of(const Tensor& tensor) {
  const auto* owner = std::get_deleter<PageableOwner>(tensor.owner_);
  return owner != nullptr ? owner->pageable : nullptr;
}

Pageable::Home Pageable::home_of(const Tensor& tensor) {
  const std::shared_ptr<Pageable> pageable = of(tensor);
  return pageable ? pageable->home() : Memory;
}

bool Pageable::are_any_out() { return pageables_out.load(std::memory_order_relaxed) > 0; }

uint64_t Pageable::revision() { return paging_revision; }

void Pageable::set_store(std::unique_ptr<Store> store) {
  pageables_out += (store ? 1 : 0) - (store_ ? 1 : 0);
  store_ = std::move(store);
  home_ = store_ ? store_->home() : Memory;
  presence_ = Loaded;
  ++paging_revision;
}

void Pageable::move_to(std::unique_ptr<Store> store) {
  const std::lock_guard lock(mutex_);
  set_store(std::move(store));
  drop();
}

void Pageable::move_to_scratch_file() {
  const std::lock_guard lock(mutex_);
  load(false);
  onnxgrad::move_to_scratch_file(memory_);
  move_to(std::make_unique<InScratchFile>());
}

void Pageable::move_to_memory() {
  const std::lock_guard lock(mutex_);
  load(false);
  set_store(nullptr);
}

void Pageable::invalidate() {
  const std::lock_guard lock(mutex_);
  drop();
}

void Pageable::load(bool will_write) {
  const std::lock_guard lock(mutex_);
  if (!store_) return;
  if (will_write && home_ == Origin) return move_to_memory();
  if (presence_ == Loaded) return;
  store_->load(memory_, will_write);
  presence_ = Loaded;
}

void Pageable::drop() {
  if (store_ && std::exchange(presence_, Absent) != Absent) store_->drop(memory_);
}

Pin::Pin(const std::shared_ptr<Pageable>& pageable) : pageable_(pageable) {
  const std::lock_guard lock(pageable->mutex_);
  ++pageable->pins_;
}

Pin::~Pin() {
  const std::shared_ptr<Pageable> pageable = pageable_.lock();
  if (!pageable) return;
  const std::lock_guard lock(pageable->mutex_);
  if (--pageable->pins_ == 0) pageable->drop();
}

Pin& Pin::operator=(Pin&& other) noexcept {
  Pin old(std::move(other));
  pageable_.swap(old.pageable_);
  return *this;
}

void Pin::prefetch() const {
  const std::shared_ptr<Pageable> pageable = pageable_.lock();
  const std::lock_guard lock(pageable->mutex_);
  if (!pageable->store_) return;
  if (pageable->presence_ != Pageable::Absent) return pageable->store_->poll();
  pageable->store_->prefetch(pageable->memory_);
  pageable->presence_ = Pageable::Coming;
}

void Pin::load(bool will_write) const { pageable_.lock()->load(will_write); }

void Pin::use(const Tensor& tensor, bool will_write) {
  if (!Pageable::are_any_out()) return;
  const std::shared_ptr<Pageable> pageable = Pageable::of(tensor);
  if (!pageable || pageable->home() == Pageable::Memory) return;
  if (recent_pins()[1].pageable_.lock() != pageable)
    recent_pins()[0] = std::exchange(recent_pins()[1], Pin(pageable));
  pageable->load(will_write);
}

void Pin::release_recent() { recent_pins() = {}; }

Tensor on_demand(DType dtype, const Shape& shape, const Strides& strides,
                 std::function<void(const Tensor&)> fill) {
  Tensor tensor = Pageable::zeros(dtype, shape, strides);
  if (const std::shared_ptr<Pageable> pageable = Pageable::of(tensor)) {
    const Tensor target(dtype, shape, strides, pageable->memory().data());
    pageable->move_to(
        std::make_unique<FromOrigin>([fill = std::move(fill), target] { fill(target); }));
  } else {
    fill(tensor);
  }
  return tensor;
}

Tensor copy_on_demand(const Tensor& source, DType dtype, const Strides& strides) {
  return on_demand(dtype, source.shape(), strides,
                   [source](const Tensor& target) { target.copy_from(source); });
}

Tensor read_on_demand(DType dtype, const Shape& shape, const void* start,
                      std::shared_ptr<const MappedFile> file) {
  const auto read = [start, file = std::move(file)](const Tensor& target) {
    constexpr int64_t kTask = 2 << 20, kRound = 4 * kTask;  // Only a round's source is resident.
    file->check_unchanged();
    const auto bytes = static_cast<int64_t>(target.bytes());
    char* const elements = target.data<char>();
    for (int64_t done = 0; done < bytes; done += kRound) {
      const int64_t tasks = ceil_div(std::min(bytes - done, kRound), kTask);
      parallel_for(tasks, get_threads(), [&](int64_t task, int /*worker*/) {
        const int64_t first = done + task * kTask;
        std::memcpy(elements + first, static_cast<const char*>(start) + first,
                    std::min(bytes - first, kTask));
      });
      file->release_pages();
    }
  };
  return on_demand(dtype, shape, row_major(shape), read);
}

Tensor without_paging(const Tensor& view) {
  return {view.dtype(), view.shape(), view.strides(), DeviceCopy::identity_of(view),
          std::make_shared<const Tensor>(view)};
}

}  // namespace onnxgrad
