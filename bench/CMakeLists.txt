kvlane_require(benchmark libbenchmark-dev)

add_executable(kernels_bench kernels_bench.cc)
target_link_libraries(kernels_bench PRIVATE
  kvlane_kernels kvlane_memory kvlane_flags benchmark::benchmark_main)
