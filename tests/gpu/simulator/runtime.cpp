// A stand-in for libcudart and libcuda. Device memory is host memory, and kernel launches do nothing.
//
// Only collectives take time. One thread runs them strictly in the order of their launch, which is the least that a
// real GPU promises. A stream or an event is just the number of collectives that must have finished before it.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "device.h"

namespace {

constexpr size_t MEMORY = 80ull << 30;
constexpr int CUDA_13 = 13000;
constexpr int DRIVER_NOT_SUPPORTED = 801;

struct Block {
  size_t size;
  int owner;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<char*, Block> blocks;
  std::set<int> opened;
  std::deque<std::function<void()>> queue;
  std::map<const void*, long> needs;  // by stream or event
  long launched = 0;
  long finished = 0;
  bool stall_next = false;
  std::atomic<bool> failed{false};
  std::atomic<long> syncs{0};
  std::atomic<long> last_handle{0x1000};
};

// Never destroyed, since torch calls CUDA while the process exits.
State& state() {
  static State* made = new State;
  return *made;
}

using Lock = std::unique_lock<std::mutex>;
thread_local int current = 0;

int device_count() { return atoi(getenv("SIMULATED_GPUS")); }

cudaError_t health() { return state().failed ? cudaErrorECCUncorrectable : cudaSuccess; }

void open_device(int device) {
  Lock lock(state().mutex);
  if (state().opened.insert(device).second) simulator::record("open " + std::to_string(device));
}

template <class Handle>
cudaError_t new_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(state().last_handle += 16);
  return cudaSuccess;
}

cudaError_t allocate(void** address, size_t size, int owner) {
  open_device(current);  // pinned memory needs a context too
  size = std::max<size_t>(size, 1);
  *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  Lock lock(state().mutex);
  state().blocks[static_cast<char*>(*address)] = {size, owner};
  return cudaSuccess;
}

cudaError_t release(void* address) {
  Lock lock(state().mutex);
  auto found = state().blocks.find(static_cast<char*>(address));
  if (found != state().blocks.end()) {
    munmap(address, found->second.size);
    state().blocks.erase(found);
  }
  return cudaSuccess;
}

cudaError_t wait_until(Lock& lock, long needed) {
  state().changed.wait(lock, [&] { return state().finished >= needed; });
  return health();
}

cudaError_t wait_for(const void* stream_or_event) {
  Lock lock(state().mutex);
  return wait_until(lock, state().needs[stream_or_event]);
}

cudaError_t wait_for_device() {
  Lock lock(state().mutex);
  return wait_until(lock, state().launched);
}

cudaError_t query(const void* stream_or_event) {
  Lock lock(state().mutex);
  if (state().failed) return health();
  return state().finished >= state().needs[stream_or_event] ? cudaSuccess : cudaErrorNotReady;
}

void run_queue() {
  Lock lock(state().mutex);
  while (true) {
    state().changed.wait(lock, [] { return !state().queue.empty(); });
    auto collective = std::move(state().queue.front());
    state().queue.pop_front();
    lock.unlock();
    collective();
    lock.lock();
    state().finished++;
    state().changed.notify_all();
  }
}

void never_finish() {
  while (true) pause();
}

int unsupported() { return DRIVER_NOT_SUPPORTED; }

}  // namespace

namespace simulator {

int current_device() { return current; }

int owner_of(const void* address) {
  Lock lock(state().mutex);
  char* wanted = const_cast<char*>(static_cast<const char*>(address));
  auto after = state().blocks.upper_bound(wanted);
  if (after == state().blocks.begin()) return PAGEABLE;
  auto& [start, block] = *std::prev(after);
  return wanted < start + block.size ? block.owner : PAGEABLE;
}

void enqueue(cudaStream_t stream, std::function<void()> collective) {
  Lock lock(state().mutex);
  if (state().launched == 0) std::thread(run_queue).detach();
  state().queue.push_back(state().stall_next ? never_finish : collective);
  state().needs[stream] = ++state().launched;
  state().changed.notify_all();
}

std::string folder() { return getenv("SIMULATOR_FOLDER"); }

void record(const std::string& line) {
  std::ofstream(folder() + "/journal-" + std::to_string(getpid()), std::ios::app) << line + "\n";
}

}  // namespace simulator

extern "C" {

// ---- For Python ----

long simulator_syncs() { return state().syncs; }

void simulator_catch_up(cudaStream_t stream) { wait_for(stream); }

void simulator_stall_now() { simulator::enqueue(nullptr, never_finish); }

void simulator_stall_in_next_collective() { state().stall_next = true; }

void simulator_fail() { state().failed = true; }

// ---- Devices ----

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= device_count()) return cudaErrorInvalidDevice;
  current = device;
  open_device(device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  memset(&properties->uuid, device + 1, sizeof properties->uuid);
  properties->pciBusID = device;
  properties->major = 9;
  properties->totalGlobalMem = MEMORY;
  properties->multiProcessorCount = 4;
  // The rest is an H100's. Operators size their launches from it.
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsDim[0] = properties->maxThreadsDim[1] = 1024;
  properties->maxThreadsDim[2] = 64;
  properties->maxGridSize[0] = 2147483647;
  properties->maxGridSize[1] = properties->maxGridSize[2] = 65535;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->sharedMemPerBlock = 49152;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = 232448;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = properties.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = properties.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = properties.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = properties.warpSize; break;
    default: *value = 65535;  // the others that torch asks for are limits
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_13;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// ---- Memory ----

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, current); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size, simulator::PINNED); }
cudaError_t cudaFreeHost(void* address) { return release(address); }

cudaError_t cudaFree(void* address) {
  wait_for_device();  // as the real one does
  return release(address);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = MEMORY;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  int owner = simulator::owner_of(address);
  if (owner == simulator::PINNED) attributes->type = cudaMemoryTypeHost;
  if (owner >= 0) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = owner;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  cudaError_t status = wait_for(stream);
  memmove(to, from, size);
  return status;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  state().syncs++;
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  cudaError_t status = wait_for(stream);
  memset(to, value, size);
  return status;
}

cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

// ---- Streams and events ----

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return new_handle(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return new_handle(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return new_handle(event); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return new_handle(event); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Lock lock(state().mutex);
  state().needs.erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock(state().mutex);
  state().needs[event] = state().needs[stream];
  return health();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock(state().mutex);
  state().needs[stream] = std::max(state().needs[stream], state().needs[event]);
  return health();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  state().syncs++;
  return wait_for(stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  state().syncs++;
  return wait_for(event);
}

cudaError_t cudaDeviceSynchronize() {
  state().syncs++;
  return wait_for_device();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  cudaError_t status = wait_for(stream);
  function(argument);
  return status;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

// ---- CUDA graphs: nothing is ever being captured ----

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (id) *id = 0;
  return cudaStreamIsCapturing(stream, status);
}

// ---- Kernels: they are registered and launched, and do nothing ----

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaMemcpyToSymbol(const void*, const void*, size_t, size_t, cudaMemcpyKind) { return cudaSuccess; }

// The compiler generates calls of these. Their arguments are of no use here.
int __cudaGetKernel() { return 0; }
int __cudaLaunchKernel() { return 0; }
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }
void* __cudaRegisterFatBinary() { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// ---- The driver ----

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuCtxSetCurrent(void*) { return 0; }

int cuCtxGetCurrent(void** context) {
  *context = &state();
  return 0;
}

int cuDeviceGetAttribute(int* value, int, int) {
  *value = 0;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  Lock lock(state().mutex);
  *flags = 0;
  *active = state().opened.count(device);
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
