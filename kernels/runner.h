// Runs a network's calls on a batch of canvases.
#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "call.h"
#include "pool.h"

namespace covidnets {

// The variants that this processor can run, fastest first.
std::vector<const Variant*> supported_variants();

class Runner {
 public:
  Runner(const Variant& variant, std::span<const KernelCall> calls,
         std::span<const std::byte> parameters, size_t arena_floats, int threads);

  void run(const uint8_t* canvases, int count, float* features, float* maps);

 private:
  using Pages = std::unique_ptr<void, decltype(&std::free)>;
  static Pages allocate(size_t bytes);

  const Variant& variant_;
  const std::vector<KernelCall> calls_;
  const int threads_;
  std::vector<Split> alone_, shared_;
  Pages parameters_;
  std::vector<Pages> arenas_, scratches_;  // one for each thread, resident only once it is used
  std::mutex running_;
  Pool pool_;
};

}  // namespace covidnets
