cmake_minimum_required(VERSION 3.20)
project(covidnets LANGUAGES CXX)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include(kernels/kernels.cmake)

nanobind_add_module(_kernels kernels/module.cpp)
target_link_libraries(_kernels PRIVATE kernels)
install(TARGETS _kernels LIBRARY DESTINATION covidnets/engines)
