cmake_minimum_required(VERSION 3.20)
project(driver LANGUAGES CXX)

include(../../kernels/kernels.cmake)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE kernels)
