// Stands in for libascendcl and libopapi. The vendor's header checks the signatures.
#include "runtime.h"

#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr aclError kNoContext = 107002, kBadArgument = 100000, kTaskFailed = 507018;
// Two devices, so that a call can find the wrong one current.
char contexts[2];
thread_local char* context = nullptr;
std::atomic<bool> finalized = false;

// The work of all its streams, in the order in which it was captured.
struct Graph {
  std::mutex mutex;
  std::vector<std::function<void()>> work;
  bool ended = false;
};

class Stream {
 public:
  std::atomic<bool> failed = false, destroyed = false;
  std::atomic<Graph*> capture = nullptr;

  void push(std::function<void()> work) {
    std::lock_guard lock(mutex_);
    if (!std::exchange(started_, true)) std::thread([this] { serve(); }).detach();
    queue_.push_back(std::move(work));
    changed_.notify_all();
  }

  bool idle() {
    std::lock_guard lock(mutex_);
    return queue_.empty();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return queue_.empty(); });
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [this] { return !queue_.empty(); });
      auto& work = queue_.front();
      lock.unlock();
      work();
      lock.lock();
      queue_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool started_ = false;
};

std::mutex streams_mutex;
auto& streams = *new std::vector<Stream*>;

// The start and the length of each allocation.
auto& pinned = *new std::map<const char*, size_t, std::greater<>>;

bool is_pinned(const void* memory) {
  std::lock_guard lock(streams_mutex);
  const auto found = pinned.lower_bound(static_cast<const char*>(memory));
  return found != pinned.end() && memory < found->first + found->second;
}

struct Event {
  std::shared_future<void> reached;
  // The capture in which it was last recorded.
  Graph* graph = nullptr;
};

// Every use of a stream asks this first, so it also finds the use of a destroyed one.
Graph* capture_of(aclrtStream stream) {
  if (static_cast<Stream*>(stream)->destroyed) {
    std::fputs("CANN was given a destroyed stream\n", stderr);
    std::abort();
  }
  return static_cast<Stream*>(stream)->capture;
}

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

struct Tensor {
  int64_t count;
  float* data;
};
auto& tensor_types = *new std::string;

void dawdle() { std::this_thread::sleep_for(std::chrono::milliseconds(150)); }

}  // namespace

void enqueue(aclrtStream stream, std::function<void()> work) {
  Graph* graph = capture_of(stream);
  if (!graph) return static_cast<Stream*>(stream)->push(std::move(work));
  std::lock_guard lock(graph->mutex);
  graph->work.push_back(std::move(work));
}

bool is_capturing(aclrtStream stream) { return capture_of(stream); }

void note_failure(aclrtStream stream) { static_cast<Stream*>(stream)->failed = true; }

bool has_context() {
  if (finalized) {
    std::fputs("CANN was called after aclFinalize\n", stderr);
    std::abort();
  }
  return context;
}

bool is_chip(const char* prefix) { return std::string(aclrtGetSocName()).starts_with(prefix); }

extern "C" {

const char* aclrtGetSocName() { return std::getenv("STAND_IN_CHIP"); }
const char* aclGetRecentErrMsg() { return ""; }
aclError aclFinalize() { return finalized = true, 0; }

aclError aclrtGetDeviceCount(uint32_t* count) { return *count = sizeof contexts, 0; }
aclError aclrtGetDevicesTopo(uint32_t, uint32_t, uint64_t* links) {
  return *links = setting("STAND_IN_LINKS", ACL_RT_DEVS_TOPOLOGY_HCCS), 0;
}
aclError aclsysGetVersionStr(char* package, char* version) {
  const char* chosen = std::getenv("STAND_IN_CANN");
  if (std::string(package) != "runtime") return kBadArgument;
  return std::strcpy(version, chosen ? chosen : "9.0.0"), 0;
}
aclError aclrtSetDevice(int32_t device) { return context = contexts + device, 0; }
aclError aclrtGetDevice(int32_t* device) {
  return context ? (*device = context - contexts, 0) : kNoContext;
}
aclError aclrtGetCurrentContext(aclrtContext* out) {
  return context ? (*out = context, 0) : kNoContext;
}
aclError aclrtSetCurrentContext(aclrtContext in) { return context = static_cast<char*>(in), 0; }

aclError aclrtMalloc(void** memory, size_t size, aclrtMemMallocPolicy) {
  return posix_memalign(memory, 512, size);
}
aclError aclrtMallocAlign32(void** memory, size_t size, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(memory, size, policy);
}
aclError aclrtMallocHost(void** memory, size_t size) {
  if (const aclError error = aclrtMalloc(memory, size, {})) return error;
  std::lock_guard lock(streams_mutex);
  return pinned[static_cast<const char*>(*memory)] = size, 0;
}
aclError aclrtFreeHost(void* memory) {
  std::lock_guard lock(streams_mutex);
  return pinned.erase(static_cast<const char*>(memory)) ? 0 : kBadArgument;
}
aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) {
  return *free = *total = size_t{8} << 30, 0;
}
aclError aclrtMemcpy(void* target, size_t room, const void* source, size_t count, aclrtMemcpyKind) {
  return count > room ? kBadArgument : (std::memcpy(target, source, count), 0);
}
aclError aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  if (!has_context()) return kNoContext;
  if (count > room || !count || !stream) return kBadArgument;
  enqueue(stream, [=] { std::memcpy(target, source, count); });
  if (kind == ACL_MEMCPY_DEVICE_TO_DEVICE) return 0;
  // A graph may hold a copy of pinned memory, and of no other.
  if (capture_of(stream) && is_pinned(kind == ACL_MEMCPY_HOST_TO_DEVICE ? source : target))
    return 0;
  return aclrtSynchronizeStreamWithTimeout(stream, -1);
}

aclError aclrtCreateStream(aclrtStream* stream) {
  std::lock_guard lock(streams_mutex);
  return *stream = streams.emplace_back(new Stream), 0;
}
aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) {
  return aclrtCreateStream(stream);
}
aclError aclrtDestroyStream(aclrtStream stream) {
  auto* queue = static_cast<Stream*>(stream);
  return queue->wait(), queue->destroyed = true, 0;
}
aclError aclrtSynchronizeStream(aclrtStream stream) {
  if (capture_of(stream)) return ACL_ERROR_RT_STREAM_CAPTURED;
  auto* queue = static_cast<Stream*>(stream);
  return queue->wait(), queue->failed.exchange(false) ? kTaskFailed : 0;
}
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) {
  if (capture_of(stream)) return ACL_ERROR_RT_STREAM_CAPTURED;
  return static_cast<Stream*>(stream)->wait(), 0;  // torch_npu's, which would end the rank
}
aclError aclrtSynchronizeDevice() {
  std::unique_lock lock(streams_mutex);
  auto all = streams;
  lock.unlock();
  for (auto* stream : all) stream->wait();
  return 0;
}
aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }
aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status) {
  if (capture_of(stream)) return ACL_ERROR_RT_STREAM_CAPTURED;
  bool idle = static_cast<Stream*>(stream)->idle();
  *status = idle ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  return has_context() ? 0 : kNoContext;
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) { return *event = new Event, 0; }
aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) { return *event = new Event, 0; }
aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream) {
  auto& event = *static_cast<Event*>(handle);
  if ((event.graph = capture_of(stream))) return 0;
  auto reached = std::make_shared<std::promise<void>>();
  event.reached = reached->get_future();
  return enqueue(stream, [reached] { reached->set_value(); }), 0;
}
// No event crosses into or out of a capture. A stream joins one by waiting for one of its events.
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent handle) {
  auto event = *static_cast<Event*>(handle);
  if (event.graph && event.graph->ended) return ACL_ERROR_RT_EVENT_CAPTURED;
  if (capture_of(stream) && capture_of(stream) != event.graph)
    return ACL_ERROR_RT_CAPTURE_DEPENDENCY;
  if (event.graph)
    static_cast<Stream*>(stream)->capture = event.graph;
  else if (event.reached.valid())
    enqueue(stream, [event] { event.reached.wait(); });
  return 0;
}
aclError aclrtSynchronizeEvent(aclrtEvent handle) {
  auto event = *static_cast<Event*>(handle);
  if (event.graph) return ACL_ERROR_RT_EVENT_CAPTURED;
  if (event.reached.valid()) event.reached.wait();
  return 0;
}
aclError aclrtQueryEventStatus(aclrtEvent handle, aclrtEventRecordedStatus* status) {
  auto [reached, graph] = *static_cast<Event*>(handle);
  if (graph) return ACL_ERROR_RT_EVENT_CAPTURED;
  bool done =
      !reached.valid() || reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  *status = done ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  return 0;
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode) {
  if (capture_of(stream)) return ACL_ERROR_RT_STREAM_CAPTURED;
  return static_cast<Stream*>(stream)->capture = new Graph, 0;
}
aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status,
                                aclmdlRI* graph) {
  *graph = capture_of(stream);
  return *status = *graph ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE,
         0;
}
aclError aclmdlRICaptureEnd(aclrtStream origin, aclmdlRI* out) {
  Graph* graph = capture_of(origin);
  if (!graph) return ACL_ERROR_RT_STREAM_NOT_CAPTURED;
  std::lock_guard lock(streams_mutex);
  for (auto* stream : streams)
    if (stream->capture == graph) stream->capture = nullptr;
  return graph->ended = true, *out = graph, 0;
}
aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
  for (auto& work : static_cast<Graph*>(graph)->work) enqueue(stream, work);
  return 0;
}

Tensor* aclCreateTensor(const int64_t* shape, uint64_t dims, aclDataType type, const int64_t*,
                        int64_t offset, aclFormat, const int64_t*, uint64_t, void* memory) {
  std::lock_guard lock(streams_mutex);
  tensor_types += std::to_string(type) + " ";
  auto* tensor = new Tensor{1, static_cast<float*>(memory) + offset};
  while (dims--) tensor->count *= shape[dims];
  return tensor;
}
int aclDestroyTensor(Tensor* tensor) { return delete tensor, 0; }

// The aclDataType of each tensor that torch_npu has described to CANN since the last call.
const char* StandInTensorTypes() {
  static std::string taken;
  std::lock_guard lock(streams_mutex);
  return (taken = std::exchange(tensor_types, "")).c_str();
}

// Holds the stream up for a while, so that work which fails to wait for it gets there first.
void StandInDelay(aclrtStream stream) { enqueue(stream, dawdle); }

// For an op that Python computes: it runs in its place in the stream, or in a graph.
void StandInQueue(aclrtStream stream, void (*work)()) { enqueue(stream, work); }

// The one op that computes by way of torch_npu's task queue, on contiguous float32. It is slow to
// launch and slow to run, so that work which fails to wait for it gets there first.
int aclnnInplaceCoshGetWorkspaceSize(Tensor* x, uint64_t* workspace, Tensor** executor) {
  return *workspace = 0, *executor = new Tensor(*x), 0;
}
int aclnnInplaceCosh(void*, uint64_t, Tensor* executor, aclrtStream stream) {
  dawdle();
  enqueue(stream, [x = *executor] {
    dawdle();
    for (int64_t i = 0; i < x.count; ++i) x.data[i] = std::cosh(x.data[i]);
  });
  return delete executor, 0;
}

}  // extern "C"
