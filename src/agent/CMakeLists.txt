kvlane_part(agent
  SOURCES agent.cc agent_core.cc chunk.cc control_channel.cc data_path.cc device_chunks.cc
          direct_path.cc fences.cc handles.cc metrics.cc settings.cc system.cc trust.cc
  USES cache core device io kernels protocol transport
  LIBRARIES Boost::headers prometheus-cpp::core)
set_source_files_properties(system.cc PROPERTIES
  COMPILE_DEFINITIONS KVLANE_VERSION="${PROJECT_VERSION}")
