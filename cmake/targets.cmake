# What every target of ours is compiled with.
add_library(torchd_options INTERFACE)
target_include_directories(torchd_options INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/torchd>)
target_compile_features(torchd_options INTERFACE cxx_std_20)

function(torchd_configure name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  target_sources(${name} PRIVATE ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC torchd_options ${ARG_DEPS})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  # Most of a build is the libraries' headers and templates, which files can share.
  if(TORCHD_UNITY_BUILD)
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
  endif()
endfunction()

# torchd_library(NAME SOURCES file... DEPS target...)
function(torchd_library name)
  add_library(${name} STATIC)
  torchd_configure(${name} ${ARGN})
endfunction()

# torchd_executable(NAME SOURCES file... DEPS target...)
function(torchd_executable name)
  add_executable(${name})
  torchd_configure(${name} ${ARGN})
  target_compile_definitions(${name} PRIVATE TORCHD_VERSION="${PROJECT_VERSION}")
endfunction()

# torchd_folder(FOLDER SOURCES file... DEPS target...) makes the library
# ${TORCHD_FOLDER_PREFIX}_FOLDER.
function(torchd_folder folder)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  list(TRANSFORM ARG_SOURCES PREPEND ${folder}/)
  torchd_library(${TORCHD_FOLDER_PREFIX}_${folder} SOURCES ${ARG_SOURCES} DEPS ${ARG_DEPS})
endfunction()
