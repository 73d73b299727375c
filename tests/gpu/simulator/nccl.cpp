// A stand-in for libnccl. Messages are files in the job's folder.
//
// Real NCCL hangs or corrupts memory where ranks disagree on an operation, size or type. This one ends the process.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <tuple>
#include <vector>

#include "device.h"

struct ncclComm {
  std::string name;
  int rank;
  int size;
  int device;
  std::vector<long> sent;  // messages so far, by peer
  std::vector<long> received;
  int splits = 0;
};

namespace {

using Bytes = std::vector<char>;

// All that both ends of a message must agree on.
struct Operation {
  std::string name;
  size_t count;
  ncclDataType_t type;

  size_t bytes() const {
    static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return count * widths[type];
  }

  std::string text() const { return name + "(" + std::to_string(count) + ",type" + std::to_string(type) + ")"; }
};

[[noreturn]] void die(const std::string& reason) {
  fprintf(stderr, "Simulated NCCL: %s\n", reason.c_str());
  _exit(70);
}

std::string path_of(ncclComm_t comm, int from, int to, long number) {
  return simulator::folder() + "/" + comm->name + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" +
         std::to_string(number);
}

void put(ncclComm_t comm, int to, const Operation& operation, const void* data) {
  std::string path = path_of(comm, comm->rank, to, comm->sent[to]++);
  std::ofstream file(path + ".partial", std::ios::binary);
  file << operation.text() << "\n";
  file.write(static_cast<const char*>(data), operation.bytes());
  file.close();
  rename((path + ".partial").c_str(), path.c_str());
}

void get(ncclComm_t comm, int from, const Operation& operation, void* data) {
  std::string path = path_of(comm, from, comm->rank, comm->received[from]++);
  for (int pause = 50; access(path.c_str(), F_OK) != 0; pause = std::min(2 * pause, 2000)) usleep(pause);
  std::ifstream file(path, std::ios::binary);
  std::string theirs;
  std::getline(file, theirs);
  if (theirs != operation.text()) die("this rank is in " + operation.text() + ", and its peer in " + theirs);
  file.read(static_cast<char*>(data), operation.bytes());
  unlink(path.c_str());
}

// Sends rank r the part at `data + r * stride`, and returns the parts that came, in rank order.
Bytes swap(ncclComm_t comm, const Operation& operation, const void* data, size_t stride) {
  for (int peer = 0; peer < comm->size; peer++) {
    put(comm, peer, operation, static_cast<const char*>(data) + peer * stride);
  }
  Bytes parts(comm->size * operation.bytes());
  for (int peer = 0; peer < comm->size; peer++) {
    get(comm, peer, operation, parts.data() + peer * operation.bytes());
  }
  return parts;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to the nearest, ties to even
  }

  operator float() const {
    uint32_t wide = uint32_t{bits} << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
};

template <class T>
T combine(T a, T b, ncclRedOp_t reduction) {
  switch (reduction) {
    case ncclSum:
    case ncclAvg: return a + b;
    case ncclProd: return a * b;
    case ncclMax: return a > b ? a : b;
    case ncclMin: return a < b ? a : b;
    default: die("this reduction isn't simulated");
  }
}

template <class T>
void reduce_as(const Bytes& parts, void* output, size_t count, int ranks, ncclRedOp_t reduction) {
  const T* values = reinterpret_cast<const T*>(parts.data());
  for (size_t i = 0; i < count; i++) {
    T total = values[i];
    for (int rank = 1; rank < ranks; rank++) total = combine(total, values[rank * count + i], reduction);
    static_cast<T*>(output)[i] = reduction == ncclAvg ? T(total / ranks) : total;
  }
}

void reduce(ncclComm_t comm, const Operation& operation, const Bytes& parts, void* output, ncclRedOp_t reduction) {
  // In the order of ncclDataType_t.
  static const std::vector<decltype(&reduce_as<float>)> by_type{
      reduce_as<int8_t>,   reduce_as<uint8_t>,  reduce_as<int32_t>, reduce_as<uint32_t>, reduce_as<int64_t>,
      reduce_as<uint64_t>, reduce_as<_Float16>, reduce_as<float>,   reduce_as<double>,   reduce_as<BFloat16>};
  by_type.at(operation.type)(parts, output, operation.count, comm->size, reduction);
}

void require_on_device(ncclComm_t comm, const Operation& operation, const void* data) {
  if (operation.count && simulator::owner_of(data) != comm->device) {
    die("a buffer of " + operation.text() + " isn't on the communicator's device");
  }
}

// The real one reads this once, as the process makes its first communicator.
bool read_variables() {
  const char* value = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  simulator::record(std::string("implicit_order ") + (value && atoi(value) ? "1" : "0"));
  return true;
}

// `peer` is "all", or the other end of a send or receive.
void record_launch(ncclComm_t comm, const std::string& peer, const std::string& what) {
  simulator::record("launch " + comm->name + " " + peer + " " + what);
}

ncclResult_t launch(ncclComm_t comm, const Operation& operation, const void* output, cudaStream_t stream,
                    std::function<void()> collective) {
  require_on_device(comm, operation, output);
  record_launch(comm, "all", operation.text());
  simulator::enqueue(stream, collective);
  return ncclSuccess;
}

// The sends and receives between ncclGroupStart and ncclGroupEnd, which run as one.
struct Transfer {
  ncclComm_t comm;
  int peer;
  Operation operation;
  void* data;
  bool is_send;
  cudaStream_t stream;
};

thread_local std::vector<Transfer> open_transfers;
thread_local int open_groups = 0;

void launch_transfers(std::vector<Transfer> transfers) {
  for (int peer = 0; peer < transfers[0].comm->size; peer++) {
    auto is_with_peer = [&](const Transfer& transfer) { return transfer.peer == peer; };
    if (std::any_of(transfers.begin(), transfers.end(), is_with_peer)) {
      record_launch(transfers[0].comm, std::to_string(peer), "transfer");
    }
  }
  simulator::enqueue(transfers[0].stream, [transfers] {
    for (auto& transfer : transfers) {
      if (transfer.is_send) put(transfer.comm, transfer.peer, transfer.operation, transfer.data);
    }
    for (auto& transfer : transfers) {
      if (!transfer.is_send) get(transfer.comm, transfer.peer, transfer.operation, transfer.data);
    }
  });
}

ncclResult_t add_transfer(const Transfer& transfer) {
  require_on_device(transfer.comm, transfer.operation, transfer.data);
  ncclGroupStart();
  open_transfers.push_back(transfer);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

// ---- Communicators ----

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "comm%d.%d", getpid(), made++);
  return ncclSuccess;
}

// It holds up the host until all ranks have called it, as the real one does.
ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  int device = simulator::current_device();
  ncclComm_t comm = *made = new ncclComm{id.internal, rank, size, device, std::vector<long>(size), std::vector<long>(size)};
  static bool has_read_the_variables = read_variables();
  simulator::record("join " + comm->name + " " + std::to_string(rank));
  Bytes parts = swap(comm, {"init", 1, ncclInt32}, &device, 0);
  const int* devices = reinterpret_cast<const int*>(parts.data());
  if (std::count(devices, devices + size, device) > 1) die("two ranks of a communicator are on one device");
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*) {
  return ncclCommInitRank(made, size, ids[0], rank);
}

// torch makes its groups this way once init_process_group has had a device_id. All of the parent's ranks call it.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  struct Wish {
    int color;
    int key;
    int rank;
  };
  cudaDeviceSynchronize();  // the parent's earlier messages come first
  Wish own{color, key, parent->rank};
  Bytes parts = swap(parent, {"split", 3, ncclInt32}, &own, 0);
  ncclUniqueId id{};
  snprintf(id.internal, sizeof id.internal, "%s.%d.%d", parent->name.c_str(), parent->splits++, color);
  *made = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;

  int size = 0;
  int rank = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    Wish other = reinterpret_cast<const Wish*>(parts.data())[peer];
    if (other.color != color) continue;
    size++;
    if (std::tie(other.key, other.rank) < std::tie(own.key, own.rank)) rank++;
  }
  return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  cudaDeviceSynchronize();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }

// Registering a buffer only makes the real one faster.
ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "an error of the simulated NCCL"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

// ---- Between two ranks ----

ncclResult_t ncclGroupStart() {
  open_groups++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--open_groups == 0 && !open_transfers.empty()) {
    launch_transfers(open_transfers);
    open_transfers.clear();
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_transfer({comm, peer, {"transfer", count, type}, const_cast<void*>(data), true, stream});
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add_transfer({comm, peer, {"transfer", count, type}, data, false, stream});
}

// ---- Collectives ----

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  Operation operation{"all_gather", count, type};
  return launch(comm, operation, output, stream, [=] {
    Bytes parts = swap(comm, operation, input, 0);
    std::copy(parts.begin(), parts.end(), static_cast<char*>(output));
  });
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
  Operation operation{"all_reduce", count, type};
  return launch(comm, operation, output, stream,
                [=] { reduce(comm, operation, swap(comm, operation, input, 0), output, reduction); });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  Operation operation{"reduce_scatter", count, type};
  return launch(comm, operation, output, stream,
                [=] { reduce(comm, operation, swap(comm, operation, input, operation.bytes()), output, reduction); });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  Operation operation{"broadcast", count, type};
  return launch(comm, operation, output, stream, [=] {
    if (comm->rank == root) {
      for (int peer = 0; peer < comm->size; peer++) put(comm, peer, operation, input);
    }
    get(comm, root, operation, output);
  });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  Operation operation{"all_to_all", count, type};
  return launch(comm, operation, output, stream, [=] {
    Bytes parts = swap(comm, operation, input, operation.bytes());
    std::copy(parts.begin(), parts.end(), static_cast<char*>(output));
  });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  Operation operation{"gather_to_" + std::to_string(root), count, type};
  return launch(comm, operation, input, stream, [=] {
    Bytes parts = swap(comm, operation, input, 0);
    if (comm->rank == root) std::copy(parts.begin(), parts.end(), static_cast<char*>(output));
  });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  Operation operation{"reduce_to_" + std::to_string(root), count, type};
  return launch(comm, operation, input, stream, [=] {
    Bytes parts = swap(comm, operation, input, 0);
    if (comm->rank == root) reduce(comm, operation, parts, output, reduction);
  });
}

// ---- The same with a config, from NCCL 2.32 on. It only tunes the real one ----

#ifdef NCCL_COLLCONFIG_INITIALIZER

ncclResult_t ncclAllGatherConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAllGather(input, output, count, type, comm, stream);
}

ncclResult_t ncclAllReduceConfig(const void* input, void* output, size_t count, ncclDataType_t type,
                                 ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAllReduce(input, output, count, type, reduction, comm, stream);
}

ncclResult_t ncclReduceScatterConfig(const void* input, void* output, size_t count, ncclDataType_t type,
                                     ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream,
                                     const ncclCollConfig_t*) {
  return ncclReduceScatter(input, output, count, type, reduction, comm, stream);
}

ncclResult_t ncclBroadcastConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclBroadcast(input, output, count, type, root, comm, stream);
}

ncclResult_t ncclAlltoAllConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAlltoAll(input, output, count, type, comm, stream);
}

ncclResult_t ncclGatherConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclGather(input, output, count, type, root, comm, stream);
}

ncclResult_t ncclReduceConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                              int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclReduce(input, output, count, type, reduction, root, comm, stream);
}

#endif

// build.py defines every other function of NCCL's as a call of this, so that none reaches the real library.
void simulator_refuse(const char* name) { die(std::string(name) + " isn't simulated"); }

}  // extern "C"
