# The kernels as a library, which the extension and the tests' driver both link.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(kernels STATIC ${CMAKE_CURRENT_LIST_DIR}/runner.cpp)
target_include_directories(kernels PUBLIC ${CMAKE_CURRENT_LIST_DIR})
target_link_libraries(kernels PUBLIC Threads::Threads)

# Only these objects get instruction-set flags, so the rest runs on any processor.
function(add_variant name lanes)
  add_library(${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/variant.cpp)
  target_compile_definitions(${name} PRIVATE VARIANT=${name} LANES=${lanes})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_variant(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 8 -mavx2 -mfma)
  if(EMULATE_AVX512)
    add_variant(avx512 16 -DEMULATE_AVX512 -Wno-psabi)
  else()
    # GCC 12 takes the undefined vectors in its own AVX-512 header for mistakes.
    add_variant(avx512 16 -mfma -mavx512bw -mavx512vnni -Wno-maybe-uninitialized)
  endif()
else()
  add_variant(dotprod 4 -march=armv8.2-a+dotprod)
endif()
