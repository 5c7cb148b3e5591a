kvlane_require(GTest "libgtest-dev and libgmock-dev" CONFIG)
include(GoogleTest)

# Tests spend their time in the library, so they are compiled for speed of compiling.
add_compile_options(-O1)

add_library(kvlane_test_support STATIC support/test_cache.cc)
target_link_libraries(kvlane_test_support PUBLIC kvlane_cache kvlane_flags GTest::gmock_main)

# kvlane_test(<folder> <files in it>): one program for each part, with the part as its label.
function(kvlane_test folder)
  cmake_path(GET folder FILENAME part)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/tests/${folder}/ OUTPUT_VARIABLE sources)
  add_executable(${part}_test ${sources})
  target_link_libraries(${part}_test PRIVATE
    $<IF:$<TARGET_EXISTS:kvlane_${part}>,kvlane_${part},kvlane_agent> kvlane_test_support)
  gtest_discover_tests(${part}_test NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
    PROPERTIES LABELS ${part})
endfunction()

kvlane_test(core core_test.cc overlap_test.cc)
kvlane_test(io address_test.cc json_test.cc)
kvlane_test(kernels convert_test.cc copy_test.cc marlin_test.cc product_test.cc targets.cc)
target_link_libraries(kernels_test PRIVATE PkgConfig::libhwy)
add_executable(convert_tables kernels/convert_tables.cc)
target_link_libraries(convert_tables PRIVATE kvlane_kernels kvlane_flags PkgConfig::libhwy)
kvlane_test(weights weights_test.cc)
kvlane_test(cache blocks_test.cc plan_test.cc)
kvlane_test(transport bypass_test.cc cards_test.cc chunks_test.cc conformance.cc reads_test.cc
                      slot_pool_test.cc window_test.cc)
if(KVLANE_HAS_UCX)
  target_sources(transport_test PRIVATE transport/ucx_test.cc)
  target_link_libraries(transport_test PRIVATE PkgConfig::ucx)
endif()
if(KVLANE_HAS_LIBFABRIC)
  add_library(strict_provider STATIC transport/strict_provider.cc)
  target_include_directories(strict_provider SYSTEM PUBLIC ${libfabric_INCLUDE_DIRS})
  target_compile_definitions(strict_provider INTERFACE KVLANE_HAS_LIBFABRIC)
  target_link_libraries(strict_provider PUBLIC kvlane_transport kvlane_test_support)
  target_sources(transport_test PRIVATE transport/fabric_test.cc transport/port_test.cc)
  target_link_libraries(transport_test PRIVATE kvlane_agent strict_provider)
endif()
kvlane_test(protocol channel_test.cc healing_test.cc node_test.cc room_test.cc streaming_test.cc
                     wire_test.cc)
kvlane_test(agent agent_test.cc control_channel_test.cc fork_test.cc lanes_test.cc
                  link_format_test.cc scenarios_test.cc)
kvlane_test(feed wire_test.cc)
add_subdirectory(device)
kvlane_test(faults link_test.cc peer.cc process_test.cc weights_test.cc)
# Without the rest of the harness, whose OpenBLAS would double the GPU check's bundle.
add_executable(fault_peer faults/peer_main.cc ../bench/harness/soak_network.cc)
target_link_libraries(fault_peer PRIVATE kvlane_feed kvlane_flags)
add_dependencies(faults_test fault_peer)
if(KVLANE_HAS_CUDA)
  set_property(SOURCE faults/peer.cc PROPERTY COMPILE_DEFINITIONS KVLANE_HAS_CUDA)
  add_dependencies(faults_test stand_in)
endif()
kvlane_test(reference/server hand_offs_test.cc)
kvlane_test(harness harness_test.cc)

kvlane_test(fuzz seeds_test.cc)
add_library(fuzz_targets STATIC fuzz/files.cc fuzz/messages.cc fuzz/serving.cc fuzz/weights.cc
                                fuzz/wire.cc)
target_link_libraries(fuzz_targets PUBLIC kvlane_feed kvlane_server kvlane_flags)
target_link_libraries(fuzz_test PRIVATE fuzz_targets)
# Every build compiles it, though only Clang has libFuzzer to link it with.
add_library(fuzz_main OBJECT fuzz/main.cc)
target_link_libraries(fuzz_main PUBLIC fuzz_targets)
if(KVLANE_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_main -fsanitize=fuzzer)
endif()

add_executable(simulate simulation/host.cc simulation/host_weights.cc simulation/main.cc
                        simulation/memory.cc simulation/network.cc
                        simulation/wire.cc simulation/world.cc)
target_link_libraries(simulate PRIVATE kvlane_agent kvlane_flags)
set(seeds 10000)
if(KVLANE_SANITIZE)
  set(seeds 500)
endif()
add_test(NAME simulation COMMAND simulate ${seeds})
set_tests_properties(simulation PROPERTIES LABELS simulation)

foreach(command demo doctor)
  add_test(NAME command.${command} COMMAND kvlane_command ${command})
endforeach()
add_test(NAME example.hand_off COMMAND hand_off_example)
set_tests_properties(command.demo command.doctor example.hand_off
  PROPERTIES LABELS cli)
