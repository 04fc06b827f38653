// Stands in for libhccl: it moves data over Unix sockets, and refuses what HCCL's manual rules out.
// The vendor's header checks the signatures.
#include <sys/socket.h>
#include <sys/un.h>
#include <third_party/hccl/inc/hccl/hccl.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "runtime.h"

namespace {

struct Comm {
  std::string name;
  uint32_t rank;
  std::vector<int> sockets;
  uint32_t megabytes;
  std::set<std::string> links;
  std::atomic<HcclResult> error = HCCL_SUCCESS;
  std::atomic<int> queued = 0, calls = 0;
  size_t size() const { return sockets.size(); }
};

std::mutex mutex;
auto& comms = *new std::map<std::string, Comm*>;
auto& counts = *new std::map<std::string, int>;

// A device takes one call at a time. This holds the one that is under way.
std::atomic<void*> caller = nullptr;

struct Serial {
  void* none = nullptr;
  const bool is_alone = caller.compare_exchange_strong(none, this);
  ~Serial() {
    void* self = this;
    caller.compare_exchange_strong(self, nullptr);
  }
};

// The token lies behind NULs at the end, so only a whole copy of the root info connects.
constexpr size_t kTokenAt = HCCL_ROOT_INFO_BYTES - 32;

sockaddr_un address(const std::string& name, uint32_t rank) {
  sockaddr_un result{AF_UNIX, {}};
  (name + "/" + std::to_string(rank)).copy(result.sun_path + 1, sizeof result.sun_path - 1);
  return result;
}

bool write_all(int socket, const void* data, size_t nbytes) {
  return send(socket, data, nbytes, MSG_NOSIGNAL) == ssize_t(nbytes);
}

bool read_all(int socket, void* data, size_t nbytes) {
  return recv(socket, data, nbytes, MSG_WAITALL) == ssize_t(nbytes);
}

// 0 for a type that this chip cannot move.
size_t itemsize(HcclDataType type) {
  switch (type) {
    case HCCL_DATA_TYPE_INT8:
    case HCCL_DATA_TYPE_UINT8:
      return 1;
    case HCCL_DATA_TYPE_INT16:
    case HCCL_DATA_TYPE_UINT16:
    case HCCL_DATA_TYPE_FP16:
    case HCCL_DATA_TYPE_BFP16:
      return 2;
    case HCCL_DATA_TYPE_INT32:
    case HCCL_DATA_TYPE_UINT32:
    case HCCL_DATA_TYPE_FP32:
      return 4;
    case HCCL_DATA_TYPE_INT64:
    case HCCL_DATA_TYPE_UINT64:
    case HCCL_DATA_TYPE_FP64:
      return 8;
    default:
      return type >= HCCL_DATA_TYPE_HIF8 && type <= HCCL_DATA_TYPE_FP8E8M0 && is_chip("Ascend950");
  }
}

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

using Fold = void (*)(void*, const void*, size_t, HcclReduceOp);

template <class T>
void fold(void* total, const void* part, size_t count, HcclReduceOp op) {
  auto* a = static_cast<T*>(total);
  for (auto* b = static_cast<const T*>(part); count--; ++a, ++b)
    *a = op == HCCL_REDUCE_SUM                  ? T(*a + *b)
         : op == HCCL_REDUCE_PROD               ? T(*a * *b)
         : (op == HCCL_REDUCE_MAX) == (*b > *a) ? *b
                                                : *a;
}

// Null for what this chip cannot reduce.
Fold fold_for(HcclDataType type, HcclReduceOp op) {
  bool prod = op == HCCL_REDUCE_PROD, newest = is_chip("Ascend950");
  std::map<HcclDataType, Fold> folds = {
      {HCCL_DATA_TYPE_INT8, fold<int8_t>},
      {HCCL_DATA_TYPE_INT16, prod ? nullptr : fold<int16_t>},
      {HCCL_DATA_TYPE_INT32, fold<int32_t>},
      {HCCL_DATA_TYPE_INT64, fold<int64_t>},
      {HCCL_DATA_TYPE_FP16, fold<_Float16>},
      {HCCL_DATA_TYPE_FP32, fold<float>},
      {HCCL_DATA_TYPE_BFP16, prod ? nullptr : fold<BFloat16>},
      {HCCL_DATA_TYPE_UINT64, newest ? fold<uint64_t> : nullptr},
      {HCCL_DATA_TYPE_FP64, newest ? fold<double> : nullptr},
  };
  return unsigned(op) <= HCCL_REDUCE_MIN ? folds[type] : nullptr;
}

using Items = std::vector<HcclSendRecvItem>;

// Sends do not wait for receives. Each must meet one of the same count and type.
void transfer(Comm& comm, const Items& items) {
  auto move = [&](HcclSendRecvType kind, uint32_t peer) {
    for (auto& item : items) {
      if (item.sendRecvType != kind || item.remoteRank != peer || comm.error) continue;
      uint64_t label = item.count << 8 | item.dataType, found = 0;
      size_t nbytes = item.count * itemsize(item.dataType);
      int socket = comm.sockets[peer];
      if (kind == HCCL_SEND ? !write_all(socket, &label, 8) || !write_all(socket, item.buf, nbytes)
                            : !read_all(socket, &found, 8) || found != label ||
                                  !read_all(socket, item.buf, nbytes))
        comm.error = HCCL_E_REMOTE;
    }
  };
  std::vector<std::jthread> senders;
  for (uint32_t peer = 0; peer < comm.size(); ++peer)
    if (peer != comm.rank) senders.emplace_back(move, HCCL_SEND, peer);
  for (uint32_t peer = 0; peer < comm.size(); ++peer) move(HCCL_RECV, peer);
}

// Rank p gets `count` elements from `p * step` on, and they arrive in rank order.
void swap(Comm& comm, void* source, size_t step, void* target, size_t count, HcclDataType type) {
  Items items;
  for (uint32_t peer = 0; peer < comm.size(); ++peer) {
    char* from = static_cast<char*>(source) + peer * step * itemsize(type);
    char* to = static_cast<char*>(target) + peer * count * itemsize(type);
    if (peer == comm.rank)
      std::memmove(to, from, count * itemsize(type));
    else
      items.insert(items.end(),
                   {{HCCL_SEND, from, count, type, peer}, {HCCL_RECV, to, count, type, peer}});
  }
  transfer(comm, items);
}

// The first call of an op and algorithm makes its links. That holds the host until the peers have
// made the same call, or for HCCL_CONNECT_TIMEOUT, whatever has become of them.
HcclResult link(Comm& comm, const std::string& tag, const std::set<uint32_t>& peers) {
  using Clock = std::chrono::steady_clock;
  const char* seconds = std::getenv("HCCL_CONNECT_TIMEOUT");
  auto deadline = Clock::now() + std::chrono::seconds(seconds ? std::atoi(seconds) : 120);
  auto place = [&](uint32_t own, uint32_t peer) {
    return address(comm.name + "/" + tag + "/" + std::to_string(own), peer);
  };
  for (uint32_t peer : peers) {
    if (peer == comm.rank || !comm.links.insert(tag + "/" + std::to_string(peer)).second) continue;
    int channel = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), other = -1;
    auto meeting = place(std::min(peer, comm.rank), std::max(peer, comm.rank));
    auto* at = reinterpret_cast<sockaddr*>(&meeting);
    bool listens = comm.rank < peer, met = false;
    if (listens && (bind(channel, at, sizeof meeting) || listen(channel, 1)))
      return HCCL_E_TCP_CONNECT;
    while (Clock::now() < deadline) {
      met = listens ? (other = accept(channel, nullptr, nullptr)) >= 0
                    : !connect(channel, at, sizeof meeting);
      if (met) break;
      usleep(1000);
    }
    close(other), close(channel);
    if (!met) return HCCL_E_TIMEOUT;
  }
  return HCCL_SUCCESS;
}

HcclResult link_for(const std::string& function, Comm& comm, const Items& buffers) {
  std::set<uint32_t> peers;
  for (uint32_t peer = 0; peer < comm.size(); ++peer) peers.insert(peer);
  if (function == "HcclAlltoAllV") return link(comm, function, peers);
  auto& first = buffers.front();
  if (function == "HcclSend" || function == "HcclRecv") {
    auto sender = first.sendRecvType == HCCL_SEND ? comm.rank : first.remoteRank;
    return link(comm, "from" + std::to_string(sender), {first.remoteRank});
  }
  bool is_small = first.count * itemsize(first.dataType) <= 512 << 10;
  return link(comm, function + (is_small ? "Small" : "Large"), peers);
}

// The first thing that is wrong with a call's buffers, or else the result of queueing its work.
HcclResult launch(const char* function, HcclComm handle, aclrtStream stream, const Items& buffers,
                  std::function<void(Comm&)> work) {
  auto* comm = static_cast<Comm*>(handle);
  if (!comm || !stream) return HCCL_E_PTR;
  if (!has_context() || std::getenv("STAND_IN_FAILS_LAUNCH")) return HCCL_E_RUNTIME;
  for (auto& item : buffers) {
    size_t size = itemsize(item.dataType);
    if (!size) return HCCL_E_NOT_SUPPORT;
    if (!item.buf) return HCCL_E_PTR;
    if (uintptr_t(item.buf) % size || item.remoteRank >= comm->size() || !item.count)
      return HCCL_E_PARA;
  }
  Serial serial;
  if (!serial.is_alone) return HCCL_E_AGAIN;
  if (auto problem = link_for(function, *comm, buffers)) return problem;
  int queued = !is_capturing(stream);
  std::unique_lock lock(mutex);
  ++counts[function], ++comm->calls, comm->queued += queued;
  lock.unlock();
  enqueue(stream, [=] {
    work(*comm);
    if (comm->error) note_failure(stream);
    comm->queued -= queued;
  });
  return HCCL_SUCCESS;
}

// From the last rank to the first, rounding at each step: not unicomm's order.
HcclResult reduce(const char* function, void* source, size_t step, void* target, size_t count,
                  HcclDataType type, HcclReduceOp op, HcclComm handle, aclrtStream stream) {
  if (!count) return HCCL_SUCCESS;
  Fold fold = fold_for(type, op);
  if (!fold) return HCCL_E_NOT_SUPPORT;
  Items buffers = {{HCCL_SEND, source, count, type, 0}, {HCCL_RECV, target, count, type, 0}};
  return launch(function, handle, stream, buffers, [=](Comm& comm) {
    size_t nbytes = count * itemsize(type), rank = comm.size() - 1;
    std::vector<char> parts(comm.size() * nbytes);
    swap(comm, source, step, parts.data(), count, type);
    std::memcpy(target, &parts[rank * nbytes], nbytes);
    while (rank--) fold(target, &parts[rank * nbytes], count, op);
  });
}

// The receiver answers, so a send blocks its stream until the receive has run.
HcclResult message(const char* function, HcclSendRecvItem item, HcclComm handle,
                   aclrtStream stream) {
  if (handle && item.remoteRank == static_cast<Comm*>(handle)->rank) return HCCL_E_PARA;
  return launch(function, handle, stream, {item}, [=](Comm& comm) {
    char answer = 0;
    auto back = item.sendRecvType == HCCL_SEND ? HCCL_RECV : HCCL_SEND;
    transfer(comm, {item});
    transfer(comm, {{back, &answer, 1, HCCL_DATA_TYPE_INT8, item.remoteRank}});
  });
}

}  // namespace

extern "C" {

HcclResult HcclGetRootInfo(HcclRootInfo* info) {
  std::random_device random;
  std::memset(info, 0, sizeof *info);
  ("hccl" + std::to_string(random()) + std::to_string(random()))
      .copy(info->internal + kTokenAt, 31);
  return has_context() ? HCCL_SUCCESS : HCCL_E_RUNTIME;
}

HcclResult HcclCommInitRootInfo(uint32_t size, const HcclRootInfo* info, uint32_t rank,
                                HcclComm* out) {
  std::string name = info->internal + kTokenAt;
  if (!name.starts_with("hccl") || rank >= size) return HCCL_E_PARA;
  if (!has_context()) return HCCL_E_RUNTIME;
  if (std::getenv("STAND_IN_FAILS_INIT")) {
    std::lock_guard lock(mutex);
    return ++counts["failed init"], HCCL_E_OOM;
  }
  Serial serial;
  if (!serial.is_alone) return HCCL_E_AGAIN;
  auto* comm = new Comm{name, rank, std::vector<int>(size, -1), HCCL_COMM_DEFAULT_BUFFSIZE};
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  auto own = address(name, rank);
  if (bind(listener, reinterpret_cast<sockaddr*>(&own), sizeof own) || listen(listener, size))
    return HCCL_E_TCP_CONNECT;
  for (uint32_t peer = 0; peer < rank; ++peer) {
    int channel = comm->sockets[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    auto other = address(name, peer);
    while (connect(channel, reinterpret_cast<sockaddr*>(&other), sizeof other)) usleep(1000);
    write_all(channel, &rank, sizeof rank);
  }
  for (uint32_t later = rank + 1, peer; later < size; ++later) {
    int channel = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (!read_all(channel, &peer, sizeof peer) || peer >= size) return HCCL_E_TCP_CONNECT;
    comm->sockets[peer] = channel;
  }
  close(listener);
  std::lock_guard lock(mutex);
  return *out = comms[name] = comm, HCCL_SUCCESS;
}

// Only the buffer's size may differ from what the vendor's initialiser gives.
HcclResult HcclCommInitRootInfoConfig(uint32_t size, const HcclRootInfo* info, uint32_t rank,
                                      const HcclCommConfig* config, HcclComm* out) {
  HcclCommConfig usual;
  std::memset(&usual, 0, sizeof usual);
  HcclCommConfigInit(&usual);
  usual.hcclBufferSize = config->hcclBufferSize;
  if (std::memcmp(&usual, config, sizeof usual) || !usual.hcclBufferSize) return HCCL_E_PARA;
  if (auto problem = HcclCommInitRootInfo(size, info, rank, out)) return problem;
  return static_cast<Comm*>(*out)->megabytes = config->hcclBufferSize, HCCL_SUCCESS;
}

HcclResult HcclCommDestroy(HcclComm handle) {
  auto* comm = static_cast<Comm*>(handle);
  if (!has_context()) return HCCL_E_RUNTIME;
  if (comm->queued) return HCCL_E_AGAIN;
  for (int socket : comm->sockets) close(socket);
  std::lock_guard lock(mutex);
  comms.erase(comm->name);
  return delete comm, HCCL_SUCCESS;
}

HcclResult HcclGetCommName(HcclComm comm, char* name) {
  return std::strcpy(name, static_cast<Comm*>(comm)->name.c_str()), HCCL_SUCCESS;
}

HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult* error) {
  if (is_chip("Ascend950")) return HCCL_E_NOT_SUPPORT;
  return *error = static_cast<Comm*>(comm)->error, HCCL_SUCCESS;
}

const char* HcclGetErrorString(HcclResult) { return "an error of the stand-in"; }

HcclResult HcclAllReduce(void* source, void* target, uint64_t count, HcclDataType type,
                         HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  return reduce(__func__, source, 0, target, count, type, op, comm, stream);
}

HcclResult HcclReduceScatter(void* source, void* target, uint64_t count, HcclDataType type,
                             HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  return reduce(__func__, source, count, target, count, type, op, comm, stream);
}

HcclResult HcclAllGather(void* source, void* target, uint64_t count, HcclDataType type,
                         HcclComm handle, aclrtStream stream) {
  Items buffers = {{HCCL_SEND, source, count, type, 0}, {HCCL_RECV, target, count, type, 0}};
  auto work = [=](Comm& comm) { swap(comm, source, 0, target, count, type); };
  return count ? launch(__func__, handle, stream, buffers, work) : HCCL_SUCCESS;
}

HcclResult HcclBroadcast(void* buffer, uint64_t count, HcclDataType type, uint32_t root,
                         HcclComm handle, aclrtStream stream) {
  HcclSendRecvItem from_root{HCCL_RECV, buffer, count, type, root};
  auto work = [=](Comm& comm) {
    Items to_all;
    for (uint32_t peer = 0; peer < comm.size(); ++peer)
      to_all.push_back({HCCL_SEND, buffer, count, type, peer});
    transfer(comm, comm.rank == root ? to_all : Items{from_root});
  };
  return count ? launch(__func__, handle, stream, {from_root}, work) : HCCL_SUCCESS;
}

HcclResult HcclSend(void* buffer, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream) {
  return message(__func__, {HCCL_SEND, buffer, count, type, peer}, comm, stream);
}

HcclResult HcclRecv(void* buffer, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream) {
  return message(__func__, {HCCL_RECV, buffer, count, type, peer}, comm, stream);
}

HcclResult HcclAlltoAllV(const void* source, const void* sent, const void* sent_at,
                         HcclDataType sent_type, const void* target, const void* received,
                         const void* received_at, HcclDataType received_type, HcclComm handle,
                         aclrtStream stream) {
  if (!handle || !source || !target) return HCCL_E_PTR;
  if (source == target) return HCCL_E_PARA;
  Items items;
  auto add = [&](HcclSendRecvType kind, const void* buffer, const void* counts, const void* starts,
                 HcclDataType type, uint32_t peer) {
    char* at = (char*)buffer + static_cast<const uint64_t*>(starts)[peer] * itemsize(type);
    if (auto count = static_cast<const uint64_t*>(counts)[peer])
      items.push_back({kind, at, count, type, peer});
  };
  for (uint32_t peer = 0; peer < static_cast<Comm*>(handle)->size(); ++peer) {
    add(HCCL_SEND, source, sent, sent_at, sent_type, peer);
    add(HCCL_RECV, target, received, received_at, received_type, peer);
  }
  // Ranks that have nothing for each other still meet, so one that skips the call is noticed.
  auto work = [=](Comm& comm) {
    Items all = items;
    char token = 0, answer;
    for (uint32_t peer = 0; peer < comm.size(); ++peer)
      if (peer != comm.rank)
        all.insert(all.end(), {{HCCL_SEND, &token, 1, HCCL_DATA_TYPE_INT8, peer},
                               {HCCL_RECV, &answer, 1, HCCL_DATA_TYPE_INT8, peer}});
    transfer(comm, all);
  };
  return launch(__func__, handle, stream, items, work);
}

// For the tests, and for the fused ops' stand-ins.

int StandInCount(const char* function) {
  std::lock_guard lock(mutex);
  return function ? counts[function] : comms.size();
}

// Each communicator takes twice its buffer's size.
int StandInMegabytes() {
  std::lock_guard lock(mutex);
  int total = 0;
  for (auto& [name, comm] : comms) total += 2 * comm->megabytes;
  return total;
}

int StandInCallsOn(const char* name) {
  std::lock_guard lock(mutex);
  return comms.at(name)->calls;
}

// As if HCCL's own timeout had ended the call that waits for a rank that will never come.
void StandInGiveUp() { caller = nullptr; }

void StandInBreakLinks() {
  std::lock_guard lock(mutex);
  for (auto& [name, comm] : comms) comm->error = HCCL_E_REMOTE;
}

// Also ends the work that waits on that communicator, as HCCL's own timeout would.
void StandInCut(const char* name) {
  std::lock_guard lock(mutex);
  for (int socket : comms.at(name)->sockets) shutdown(socket, SHUT_RDWR);
}

// A blocking all-gather on the communicator with that name. Returns its rank, or -1.
int StandInGather(const char* name, size_t size, void* source, void* target, size_t nbytes) {
  std::unique_lock lock(mutex);
  auto found = comms.find(name);
  if (found == comms.end() || found->second->size() != size) return -1;
  Comm& comm = *found->second;
  lock.unlock();
  swap(comm, source, 0, target, nbytes, HCCL_DATA_TYPE_UINT8);
  return comm.error ? -1 : comm.rank;
}

}  // extern "C"
