// Compiled once for each instruction set, with its name in VARIANT and its width in LANES.
#include "direct.h"
#include "head.h"
#include "stem.h"
#include "winograd.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace covidnets {
namespace {

// In the order of `Kind`.
constexpr struct {
  decltype(Variant::split) split;
  decltype(Variant::run) run;
} kKernels[] = {{stem::split, stem::run},
                {direct::split, direct::run},
                {winograd::split, winograd::run},
                {head::split, head::run}};

Split split(const KernelCall& call, int threads) {
  return kKernels[int(call.kind)].split(call, threads);
}

void run(const KernelCall& call, const Split& split, const Memory& memory, int first, int end) {
  kKernels[int(call.kind)].run(call, split, memory, first, end);
}

}  // namespace

const Variant VARIANT = {NAME_OF(VARIANT), split, run};

}  // namespace covidnets
