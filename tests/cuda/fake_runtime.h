// A CUDA runtime and driver with no GPU behind it. It keeps each device's state apart, as a driver
// does, and notes every use of one device's stream, event, memory or kernel attribute on another.
// Copies are made; kernels compute nothing.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace quantd::test {

struct FakeGpu {
  int capability = 90;
  int shared_bytes = 227 << 10;
  bool memory_pools = true;
  // What waiting for a stream gives.
  cudaError_t failure = cudaSuccess;

  int launches = 0;
  // With more than the shared memory that a kernel has without asking.
  int large_launches = 0;
  int cluster_launches = 0;
  int pool_allocations = 0;
  // Allocations that are mapped by their IPC handles now, and how many ever were.
  int mapped = 0;
  int mappings = 0;
  // Copied between the host and the device.
  size_t bus_bytes = 0;
  std::map<const void*, int> dynamic_shared_limits = {};
};

struct FakeMachine {
  int driver_version = CUDART_VERSION;
  std::vector<FakeGpu> gpus = {};
  std::vector<std::string> misuses = {};
  // While it is set, the streams of the driver's interface, which clients use, have work queued.
  bool callers_busy = false;
};

// Change it only while no server runs, or under the mutex.
FakeMachine& TheMachine();
std::mutex& MachineMutex();

}  // namespace quantd::test
