kvlane_require(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG REQUIRED)

kvlane_check_includes(feed options)
function(kvlane_module name)
  nanobind_add_module(${name} NB_DOMAIN kvlane NB_SUPPRESS_WARNINGS ${ARGN}
    arrays.cc feed.cc host_memory.cc module.cc tensor.cc weights.cc)
  target_link_libraries(${name} PRIVATE kvlane::kvlane kvlane_feed kvlane_options kvlane_flags)
endfunction()
kvlane_module(_core STABLE_ABI)  # Only a wheel's, and from Python 3.12 on.

if(KVLANE_HAS_UCX)
  add_executable(judge-ucx EXCLUDE_FROM_ALL judge_ucx.cc)
  target_link_libraries(judge-ucx PRIVATE kvlane_flags PkgConfig::ucx ${CMAKE_DL_LIBS})
endif()

# For the GPU check, which runs under another machine's Python. It loads in any from 3.11 on, beside
# that Python's build of the package nanobind-backend.
if(KVLANE_TESTS AND COMMAND nanobind_add_backend AND Python_VERSION VERSION_GREATER_EQUAL 3.11)
  kvlane_module(any_python_core BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11)
  set_target_properties(any_python_core PROPERTIES OUTPUT_NAME _core EXCLUDE_FROM_ALL ON
    EXPORT_COMPILE_COMMANDS OFF LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/any_python)
endif()

# With build/python on PYTHONPATH, the package can be imported without installing it.
set(package ${PROJECT_BINARY_DIR}/python/kvlane)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/_engine ${package}/_fleet ${package}/_sglang ${package}/vllm)
file(GLOB_RECURSE python_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kvlane
  kvlane/*.py)
foreach(file IN LISTS python_files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kvlane/${file} ${package}/${file} SYMBOLIC)
endforeach()
