kvlane_require(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG REQUIRED)

kvlane_check_includes(python)
nanobind_add_module(_core NB_DOMAIN kvlane NB_SUPPRESS_WARNINGS arrays.cc module.cc tensor.cc weights.cc)
target_link_libraries(_core PRIVATE kvlane::kvlane kvlane_flags)

# With build/python on PYTHONPATH, the package can be imported without installing it.
set(package ${PROJECT_BINARY_DIR}/python/kvlane)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/vllm)
file(GLOB_RECURSE python_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kvlane
  kvlane/*.py)
foreach(file IN LISTS python_files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kvlane/${file} ${package}/${file} SYMBOLIC)
endforeach()
