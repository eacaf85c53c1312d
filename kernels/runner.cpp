#include "runner.h"

#include <sys/auxv.h>
#include <sys/mman.h>

#include <cstring>

namespace covidnets {

std::vector<const Variant*> supported_variants() {
  std::vector<const Variant*> variants;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
      variants.push_back(&avx512);
    }
    variants.push_back(&avx2);
  }
#else
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) variants.push_back(&dotprod);
#endif
  variants.push_back(&portable);
  return variants;
}

// Huge pages spare the TLB, and place the data evenly in the physically indexed caches.
Runner::Pages Runner::allocate(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 2 << 20, bytes) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, std::free};
}

Runner::Runner(const Variant& variant, std::span<const KernelCall> calls,
               std::span<const std::byte> parameters, size_t arena_floats, int threads)
    : variant_(variant),
      calls_(calls.begin(), calls.end()),
      threads_(threads),
      parameters_(allocate(parameters.size())),
      pool_(threads) {
  std::memcpy(parameters_.get(), parameters.data(), parameters.size());
  size_t scratch = 0;
  for (const KernelCall& call : calls) {
    alone_.push_back(variant.split(call, 1));
    shared_.push_back(variant.split(call, threads));
    scratch = std::max(scratch, alone_.back().scratch);
  }
  for (int thread = 0; thread < threads; ++thread) {
    arenas_.push_back(allocate(arena_floats * sizeof(float)));
    scratches_.push_back(allocate(scratch * sizeof(float)));
  }
}

void Runner::run(const uint8_t* canvases, int count, float* features, float* maps) {
  const std::lock_guard lock(running_);
  const Tensor &canvas = calls_.front().source, &trunk = calls_.back().source;
  const int classes = calls_.back().target.channels;
  auto memory = [&](size_t slice, int arena, int thread) {
    return Memory{static_cast<const std::byte*>(parameters_.get()),
                  canvases + slice * canvas.height * canvas.width,
                  static_cast<float*>(arenas_[arena].get()),
                  static_cast<float*>(scratches_[thread].get()),
                  features + slice * trunk.channels,
                  maps + slice * classes * trunk.height * trunk.width};
  };

  // While every thread can have a slice of its own, none of them waits for another.
  const int whole = count - count % threads_;
  pool_.run(whole, [&](int thread, int first, int end) {
    for (int slice = first; slice < end; ++slice) {
      for (size_t i = 0; i < calls_.size(); ++i) {
        const Split& split = alone_[i];
        variant_.run(calls_[i], split, memory(slice, thread, thread), 0,
                     split.blocks * split.parts);
      }
    }
  });
  for (int slice = whole; slice < count; ++slice) {
    for (size_t i = 0; i < calls_.size(); ++i) {
      pool_.run(shared_[i].blocks * shared_[i].parts, [&](int thread, int first, int end) {
        variant_.run(calls_[i], shared_[i], memory(slice, 0, thread), first, end);
      });
    }
  }
}

}  // namespace covidnets
