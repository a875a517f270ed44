cmake_minimum_required(VERSION 3.25)
project(digits_plugin LANGUAGES C CXX)

find_package(torchd REQUIRED)
add_library(digits MODULE digits.cc)
target_link_libraries(digits PRIVATE torchd::plugin)
