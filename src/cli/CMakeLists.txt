kvlane_require(CLI11 libcli11-dev)

# Of the agent it takes only the system report.
kvlane_part(cli COLD
  SOURCES demo.cc doctor.cc weights.cc
  USES agent core harness options server
  LIBRARIES kvlane::kvlane nlohmann_json::nlohmann_json)

add_executable(kvlane_command main.cc)
target_link_libraries(kvlane_command PRIVATE kvlane_cli kvlane_flags CLI11::CLI11)
target_compile_options(kvlane_command PRIVATE ${KVLANE_COLD})
set_target_properties(kvlane_command PROPERTIES
  OUTPUT_NAME kvlane RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
