// The Python extension. It trusts its arguments: covidnets.engines.fused_cpu checks them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "runner.h"

namespace nb = nanobind;
using namespace covidnets;

template <class T, class... Constraints>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu, Constraints...>;
using CallTable = Array<const int32_t, nb::shape<-1, sizeof(KernelCall) / sizeof(int32_t)>>;

NB_MODULE(_kernels, module) {
  nb::class_<Variant>(module, "Variant").def_ro("name", &Variant::name);
  module.def("supported_variants", supported_variants, nb::rv_policy::reference);

  nb::class_<Runner>(module, "Runner")
      .def("__init__",
           [](Runner* self, const Variant& variant, CallTable calls,
              Array<const uint8_t> parameters, size_t arena_floats, int threads) {
             new (self) Runner(variant,
                               {reinterpret_cast<const KernelCall*>(calls.data()), calls.shape(0)},
                               std::as_bytes(std::span(parameters.data(), parameters.size())),
                               arena_floats, threads);
           })
      .def("run", [](Runner& self, Array<const uint8_t> canvases, Array<float> features,
                     Array<float> maps) {
        const nb::gil_scoped_release release;
        self.run(canvases.data(), canvases.shape(0), features.data(), maps.data());
      });
}
