if(NOT KVLANE_HAS_CUDA)
  add_test(NAME device COMMAND ${CMAKE_COMMAND} -E echo "skipped: this build has no CUDA Toolkit")
  set_tests_properties(device PROPERTIES LABELS device SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

# It has a folder of its own, so that only those who ask for it load it.
add_library(stand_in SHARED stand_in/kernels.cc stand_in/machine.cc stand_in/memory.cc
                            stand_in/sharing.cc stand_in/streams.cc)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/stand_in)
target_compile_options(stand_in PRIVATE -O2 -ffp-contract=off)
target_include_directories(stand_in SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(stand_in PRIVATE kvlane_core kvlane_flags)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)  # Beside that folder.
kvlane_fatbin(hold_fatbin ${CMAKE_CURRENT_SOURCE_DIR}/hold.cu)
kvlane_test(device agent_test.cc blocks_test.cc driver_test.cc kernels_test.cc rig.cc
                   routes_test.cc weights_test.cc)
if(KVLANE_HAS_LIBFABRIC)
  target_link_libraries(device_test PRIVATE strict_provider)
endif()
target_sources(device_test PRIVATE hold_fatbin.cc)
target_include_directories(device_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(device_test PRIVATE kvlane_feed ${CMAKE_DL_LIBS})
add_dependencies(device_test stand_in)
