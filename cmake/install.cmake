# The programs, and what a library for --library is built with.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set_target_properties(torchd torchctl PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS torchd torchctl)

foreach(header
    format/array.h format/dtype.h module/eager/architecture.h module/eager/binding.h
    module/eager/clone.h module/eager/options.h module/eager/register.h module/signature.h
    module/value.h tensor/kind.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES core/${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/torchd/core/${folder})
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/torchd)
configure_package_config_file(cmake/torchdConfig.cmake.in torchdConfig.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(torchdConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/torchdConfig.cmake ${PROJECT_BINARY_DIR}/torchdConfigVersion.cmake
  DESTINATION ${package_folder})
