// Devices, memory, streams, events and graphs.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <queue>
#include <set>

#include "stand_in.hpp"

struct Line {
  std::deque<std::function<void()>> waiting;
  size_t done = 0;

  void run_until(size_t end) {
    while (done < end) {
      const std::function<void()> work = std::move(waiting.front());
      waiting.pop_front();
      ++done;
      work();
    }
  }
  size_t end() const { return done + waiting.size(); }
};

struct CUevent_st {
  std::shared_ptr<Line> line = std::make_shared<Line>();
  size_t end = 0;
};

/// A node's handle is its number, from 1.
struct CUgraph_st {
  struct Node {
    std::function<void()> work;
    CUevent event;
    std::vector<CUgraphNode> after;
  };
  std::vector<Node> nodes;
  std::vector<CUgraphNode> ends;  // What the next node follows.

  void add(std::function<void()> work, CUevent event = nullptr) {
    nodes.push_back({std::move(work), event, ends});
    ends = {std::bit_cast<CUgraphNode>(nodes.size())};
  }

  /// Always the last node that can run, so that a missing edge shows.
  std::vector<Node> in_worst_order() const {
    std::vector<std::vector<size_t>> followers(nodes.size());
    std::vector<size_t> waiting;
    std::priority_queue<size_t> ready;
    for (size_t i = 0; i < nodes.size(); ++i) {
      for (CUgraphNode earlier : nodes[i].after)
        followers[std::bit_cast<size_t>(earlier) - 1].push_back(i);
      if (waiting.emplace_back(nodes[i].after.size()) == 0) ready.push(i);
    }
    std::vector<Node> ordered;
    while (!ready.empty()) {
      const size_t next = ready.top();
      ready.pop();
      ordered.push_back(nodes[next]);
      for (const size_t follower : followers[next]) {
        if (--waiting[follower] == 0) ready.push(follower);
      }
    }
    return ordered;
  }
};
struct CUgraphExec_st : CUgraph_st {
  int launches = 0;
};

struct CUstream_st {
  std::shared_ptr<Line> line = std::make_shared<Line>();
  std::optional<CUgraph_st> captured;
};

namespace stand_in {
namespace {

struct Machine {
  std::recursive_mutex mutex;
  std::map<std::string, int64_t> counts;
  std::map<const char*, size_t> memory, pinned;
  std::set<std::shared_ptr<Line>> lines;
  size_t used = 0;
};
Machine& machine = *new Machine;
thread_local int contexts = 0, captures = 0;

size_t capacity() { return is("small") ? size_t{64} << 20 : size_t{16} << 30; }
size_t rounded_up(size_t bytes, size_t grain) { return (bytes + grain - 1) / grain * grain; }
char* host(CUdeviceptr address) { return std::bit_cast<char*>(address); }

bool lies_in(const std::map<const char*, size_t>& blocks, const void* start, size_t bytes) {
  const auto* first = static_cast<const char*>(start);
  const auto after = blocks.upper_bound(first);
  return after != blocks.begin() &&
         first + bytes <= std::prev(after)->first + std::prev(after)->second;
}

void finish(CUstream stream) {
  REQUIRE(captures == 0 && !stream->captured);
  stream->line->run_until(stream->line->end());
}

void finish_all() {
  REQUIRE(captures == 0);
  for (const auto& line : machine.lines) line->run_until(line->end());
  std::erase_if(machine.lines, [](const auto& line) { return line.use_count() == 1; });
}

/// With memory that is not pinned, the driver waits.
CUresult copy(void* target, const void* source, size_t bytes, CUstream stream,
              const void* on_host) {
  queue(stream, [=] { std::memcpy(target, source, bytes); });
  if (on_host != nullptr && !lies_in(machine.pinned, on_host, bytes)) finish(stream);
  return CUDA_SUCCESS;
}

}  // namespace

Call::Call() : lock(machine.mutex) { REQUIRE(contexts > 0); }

void count(const char* name, int64_t amount) {
  const std::lock_guard lock(machine.mutex);
  machine.counts[name] += amount;
}

void queue(CUstream stream, std::function<void()> work) {
  stream->captured ? stream->captured->add(std::move(work))
                   : stream->line->waiting.push_back(std::move(work));
}

bool is_capturing() { return captures > 0; }

void require_memory(const void* start, size_t bytes, size_t alignment) {
  REQUIRE(lies_in(machine.memory, start, bytes));
  REQUIRE(reinterpret_cast<uintptr_t>(start) % alignment == 0);
}

}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int64_t stand_in_count(const char* name) {
  const std::lock_guard lock(machine.mutex);
  int64_t waiting = 0;
  for (const auto& line : machine.lines) waiting += std::ssize(line->waiting);
  machine.counts["waiting"] = waiting;
  machine.counts["used"] = static_cast<int64_t>(machine.used);
  return machine.counts[name];
}

CUresult cuInit(unsigned) { return is("no_gpu") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "an error", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) {
  return *version = is("old_driver") ? 11080 : CUDA_VERSION, CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) { return *count = is("one_gpu") ? 1 : 4, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return std::strncpy(name, "Stand-in", size), CUDA_SUCCESS;
}
CUresult cuDeviceGetUuid(CUuuid* id, CUdevice device) {
  return *id = {{static_cast<char>(device)}}, CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value =
      std::map<int, int>{{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, is("old_gpu") ? 7 : 9},
                         {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
                         {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
                         {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, kMostSharedBytes}}
          .at(which);
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return *context = reinterpret_cast<CUcontext>(&machine), CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext) { return ++contexts, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return REQUIRE(contexts-- > 0), CUDA_SUCCESS; }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  const Call call;
  *free = (*total = capacity()) - machine.used;
  return CUDA_SUCCESS;
}
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  const Call call;
  REQUIRE(bytes > 0 && captures == 0);
  if (machine.used + bytes > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  const size_t page = getpagesize(), usable = rounded_up(bytes, page);
  auto* block = static_cast<char*>(
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  REQUIRE(block != MAP_FAILED && mprotect(block + usable, page, PROT_NONE) == 0);
  if (!is("dry")) std::memset(block, 0xFF, usable);
  block += usable - rounded_up(bytes, 256);
  machine.used += machine.memory[block] = bytes;
  count("allocations");
  *address = reinterpret_cast<CUdeviceptr>(block);
  return CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) {
  const Call call;
  finish_all();
  const size_t page = getpagesize(), bytes = machine.memory.at(host(address));
  machine.used -= bytes;
  machine.memory.erase(host(address));
  munmap(host(address / page * page), rounded_up(bytes, page) + page);
  return CUDA_SUCCESS;
}
CUresult cuMemAllocHost(void** address, size_t bytes) {
  const Call call;
  REQUIRE(bytes > 0 && captures == 0);
  *address = std::memset(std::malloc(bytes), 0xFF, bytes);
  machine.pinned[static_cast<char*>(*address)] = bytes;
  count("allocations");
  return CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* address) {
  const Call call;
  finish_all();
  REQUIRE(machine.pinned.erase(static_cast<char*>(address)) == 1);
  std::free(address);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  const Call call;
  require_memory(host(target), bytes);
  REQUIRE(!lies_in(machine.memory, source, 1));
  count("uploaded", static_cast<int64_t>(bytes));
  return copy(host(target), source, bytes, stream, source);
}
CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  const Call call;
  require_memory(host(source), bytes);
  REQUIRE(!lies_in(machine.memory, target, 1));
  count("downloaded", static_cast<int64_t>(bytes));
  return copy(target, host(source), bytes, stream, target);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  const Call call;
  for (const CUdeviceptr each : {target, source}) require_memory(host(each), bytes);
  return copy(host(target), host(source), bytes, stream, nullptr);
}
CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream) {
  const Call call;
  require_memory(host(target), bytes);
  queue(stream, [=] { std::memset(host(target), value, bytes); });
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  const Call call;
  machine.lines.insert((*stream = new CUstream_st)->line);
  return CUDA_SUCCESS;
}
CUresult cuStreamDestroy(CUstream stream) { return Call(), delete stream, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) {
  const Call call;
  if (stream != CU_STREAM_LEGACY) finish(stream);
  return CUDA_SUCCESS;
}
/// Each query lets one piece of work be done.
CUresult cuStreamQuery(CUstream stream) {
  const Call call;
  if (stream->line->waiting.empty()) return CUDA_SUCCESS;
  stream->line->run_until(stream->line->done + 1);
  return CUDA_ERROR_NOT_READY;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  const Call call;
  REQUIRE(!stream->captured);
  queue(stream, [recorded = *event] { recorded.line->run_until(recorded.end); });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return Call(), *event = new CUevent_st, CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { return Call(), delete event, CUDA_SUCCESS; }
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  const Call call;
  REQUIRE(stream->captured.has_value() == (flags == CU_EVENT_RECORD_EXTERNAL));
  if (stream->captured) {
    stream->captured->add(nullptr, event);
  } else {
    *event = {stream->line, stream->line->end()};
  }
  return CUDA_SUCCESS;
}
CUresult cuEventSynchronize(CUevent event) {
  const Call call;
  REQUIRE(captures == 0);
  event->line->run_until(event->end);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  const Call call;
  REQUIRE(captures++ == 0);
  stream->captured.emplace();
  return CUDA_SUCCESS;
}
CUresult cuStreamUpdateCaptureDependencies_v2(CUstream stream, CUgraphNode* nodes,
                                              const CUgraphEdgeData*, size_t count,
                                              unsigned flags) {
  const Call call;
  REQUIRE(flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES &&
          std::set(nodes, nodes + count).size() == count);
  stream->captured->ends.assign(nodes, nodes + count);
  return CUDA_SUCCESS;
}
CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                   const CUgraphNode** nodes, const CUgraphEdgeData**,
                                   size_t* count) {
  const Call call;
  *nodes = stream->captured->ends.data();
  *count = stream->captured->ends.size();
  return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const Call call;
  REQUIRE(captures-- == 1);
  *graph = new CUgraph_st(*std::exchange(stream->captured, {}));
  std::vector<int64_t> depths{0};  // Nodes are numbered from 1.
  for (const CUgraph_st::Node& node : (*graph)->nodes) {
    int64_t depth = 0;
    for (CUgraphNode earlier : node.after)
      depth = std::max(depth, depths[std::bit_cast<size_t>(earlier)]);
    depths.push_back(depth + 1);
  }
  count("nodes", std::ssize((*graph)->nodes));
  count("longest chains", std::ranges::max(depths));
  return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long) {
  return Call(), *made = new CUgraphExec_st{*graph}, CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return Call(), delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return Call(), delete graph, CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  const Call call;
  count("graphs");
  for (const auto& node : graph->launches++ == 0 ? graph->in_worst_order() : graph->nodes) {
    if (node.event != nullptr) *node.event = {stream->line, stream->line->end()};
    if (node.work) queue(stream, node.work);
  }
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
