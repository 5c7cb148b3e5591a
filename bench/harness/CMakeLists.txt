kvlane_require(tomlplusplus libtomlplusplus-dev)

# The geometries in configs/models are compiled in, so the command needs no file beside it.
file(GLOB model_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/configs/models/*.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${model_files})
set(entries "")
foreach(file IN LISTS model_files)
  cmake_path(GET file STEM LAST_ONLY name)
  file(READ ${file} text)
  string(APPEND entries "{\"${name}\", R\"toml(${text})toml\"},\n")
endforeach()
file(CONFIGURE OUTPUT builtin_models.inc CONTENT "@entries@" @ONLY)

# It moves KV through the public API alone; the other parts only lend it helpers.
kvlane_part(harness COLD
  SOURCES bench.cc bench_report.cc geometry.cc pool.cc prefill.cc process_pair.cc
          replay.cc side.cc soak.cc soak_network.cc soak_report.cc soak_worker.cc socket.cc
          trace.cc
  USES agent core io memory model weights
  LIBRARIES kvlane::kvlane Boost::headers nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
target_include_directories(kvlane_harness PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# It fills and verifies the pools.
set_source_files_properties(pool.cc PROPERTIES COMPILE_OPTIONS -O3)
