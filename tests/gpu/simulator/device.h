// What the stand-in for NCCL needs of the simulated device.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace simulator {

constexpr int PINNED = -1;
constexpr int PAGEABLE = -2;

// The calling thread's device.
int current_device();

// The device that owns this address, or PINNED or PAGEABLE.
int owner_of(const void* address);

// Hands a collective to the device. Whatever comes later on `stream` waits for it.
void enqueue(cudaStream_t stream, std::function<void()> collective);

// Adds a line to this process's journal.
void record(const std::string& line);

// The folder that the processes of one job share.
std::string folder();

}  // namespace simulator
