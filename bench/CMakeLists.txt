kvlane_require(benchmark libbenchmark-dev)

add_executable(kernels_bench kernels_bench.cc)
target_link_libraries(kernels_bench PRIVATE
  kvlane_kernels kvlane_memory kvlane_flags benchmark::benchmark_main)

add_executable(gpu_bench gpu/costs.cc gpu/hand_off.cc gpu/insert.cc gpu/main.cc gpu/pair.cc)
target_link_libraries(gpu_bench PRIVATE kvlane_agent kvlane_flags ${CMAKE_DL_LIBS})
