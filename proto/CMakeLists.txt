# torchd_proto_library(NAME MESSAGES proto... SERVICES proto...), each named without ".proto"
function(torchd_proto_library name)
  cmake_parse_arguments(ARG "" "" "MESSAGES;SERVICES" ${ARGN})
  set(out ${CMAKE_CURRENT_BINARY_DIR})
  foreach(proto IN LISTS ARG_MESSAGES ARG_SERVICES)
    list(APPEND protos ${proto}.proto)
    list(APPEND generated ${out}/${proto}.pb.cc ${out}/${proto}.pb.h
         ${out}/${proto}.grpc.pb.cc ${out}/${proto}.grpc.pb.h)
    list(APPEND sources ${out}/${proto}.pb.cc)
  endforeach()
  foreach(proto IN LISTS ARG_SERVICES)
    list(APPEND sources ${out}/${proto}.grpc.pb.cc)
  endforeach()
  add_custom_command(
    OUTPUT ${generated}
    COMMAND protobuf::protoc -I . --cpp_out=${out} --grpc_out=${out}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${protos}
    DEPENDS ${protos}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  add_custom_target(${name}_sources DEPENDS ${generated})
  add_dependencies(torchd_generated ${name}_sources)

  add_library(${name} STATIC ${sources})
  add_dependencies(${name} ${name}_sources)
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
  target_link_libraries(${name} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
endfunction()

add_custom_target(torchd_generated)
torchd_proto_library(torchd_v1
  MESSAGES torchd/v1/value torchd/v1/model
  SERVICES torchd/v1/inference torchd/v1/admin)
torchd_proto_library(torchd_health SERVICES grpc/health/v1/health)
torchd_proto_library(torchd_inference MESSAGES inference/model_config SERVICES inference/service)

torchd_library(torchd_proto SOURCES values.cc DEPS torchd_v1 torchd_format)
torchd_library(torchd_datatypes SOURCES datatypes.cc DEPS torchd_inference torchd_format)
