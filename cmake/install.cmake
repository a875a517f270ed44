# The programs, the protos, the example, and the CMake package.
include(CMakePackageConfigHelpers)

# Otherwise CMake pads the build's RPATH with an empty entry, which means the current folder.
set_target_properties(torchd torchctl PROPERTIES
  INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS torchd torchctl)

set(data_folder ${CMAKE_INSTALL_DATADIR}/torchd)
install(DIRECTORY proto DESTINATION ${data_folder} FILES_MATCHING PATTERN *.proto)
install(DIRECTORY deploy/example deploy/monitoring deploy/systemd DESTINATION ${data_folder}
  PATTERN __pycache__ EXCLUDE)

# The public headers, and those that they include.
foreach(header
    client/cpp/client.h core/checkpoint/checkpoint.h core/checkpoint/fit.h
    core/checkpoint/state_spec.h core/checkpoint/tree.h core/format/array.h
    core/format/byte_source.h core/format/contents.h core/format/derived_source.h
    core/format/dtype.h core/format/nested.h core/format/safetensors.h
    core/module/eager/architecture.h core/module/eager/binding.h core/module/eager/clone.h
    core/module/eager/options.h core/module/eager/register.h core/module/module_state.h
    core/module/script/script_module.h core/module/signature.h core/module/state_layout.h
    core/module/value.h core/tensor/clone.h core/tensor/cloner.h core/tensor/kind.h proto/values.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/torchd/${folder})
endforeach()
install(DIRECTORY ${PROJECT_BINARY_DIR}/proto/torchd DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/torchd
  FILES_MATCHING PATTERN *.h)

set_target_properties(torchd_module PROPERTIES EXPORT_NAME core)
set_target_properties(torchd_client PROPERTIES EXPORT_NAME client)
add_library(torchd::core ALIAS torchd_module)
add_library(torchd::client ALIAS torchd_client)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/torchd)
install(TARGETS torchd_options torchd_base torchd_format EXPORT common)
install(TARGETS torchd_tensor torchd_checkpoint torchd_kernels torchd_module
  EXPORT core)
install(TARGETS torchd_v1 torchd_proto torchd_client EXPORT client)
foreach(part common core client)
  install(EXPORT ${part} NAMESPACE torchd:: DESTINATION ${package_folder})
endforeach()
configure_package_config_file(cmake/torchdConfig.cmake.in torchdConfig.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(torchdConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/torchdConfig.cmake ${PROJECT_BINARY_DIR}/torchdConfigVersion.cmake
  DESTINATION ${package_folder})
