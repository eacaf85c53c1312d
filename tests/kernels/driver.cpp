// Runs a program without Python, for the sanitizers and the emulators.
//
//   driver FOLDER VARIANT THREADS ARENA_FLOATS
//
// reads `calls`, `parameters` and `canvases` in the folder, writes `features`
// and `maps`, and prints the variant that ran. The variant `best` is the one
// that the processor would be given.
#include <filesystem>
#include <fstream>
#include <iostream>

#include "runner.h"

using namespace covidnets;

template <class T> std::vector<T> read(const char *name) {
  std::vector<T> values(std::filesystem::file_size(name) / sizeof(T));
  std::ifstream(name).read(reinterpret_cast<char *>(values.data()),
                           values.size() * sizeof(T));
  return values;
}

void write(const char *name, const std::vector<float> &values) {
  std::ofstream(name).write(reinterpret_cast<const char *>(values.data()),
                            values.size() * 4);
}

int main(int, char **arguments) {
  std::filesystem::current_path(arguments[1]);
  const Variant *variant = supported_variants().front();
  for (const Variant *other : supported_variants()) {
    if (std::string(other->name) == arguments[2])
      variant = other;
  }
#ifdef __x86_64__
  if (std::string("avx512") == arguments[2])
    variant = &avx512; // which may be emulated
#endif
  const auto calls = read<KernelCall>("calls");
  const auto canvases = read<uint8_t>("canvases");
  const Tensor &canvas = calls.front().source, &trunk = calls.back().source;
  const int count = canvases.size() / (canvas.height * canvas.width);
  std::vector<float> features(count * trunk.channels);
  std::vector<float> maps(count * trunk.height * trunk.width *
                          calls.back().target.channels);
  Runner(*variant, calls, read<std::byte>("parameters"),
         std::stoul(arguments[4]), std::stoi(arguments[3]))
      .run(canvases.data(), count, features.data(), maps.data());
  write("features", features);
  write("maps", maps);
  std::cout << variant->name;
}
