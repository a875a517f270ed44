# A project of somebody else's.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES C CXX)

find_package(torchd 0.1 REQUIRED ${PARTS})
foreach(part client core)
  if(TARGET torchd::${part})
    add_executable(${part} ${part}.cc)
    target_link_libraries(${part} PRIVATE torchd::${part})
  endif()
endforeach()
