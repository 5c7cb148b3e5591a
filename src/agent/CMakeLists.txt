kvlane_part(agent
  SOURCES agent.cc agent_core.cc control_channel.cc data_path.cc fences.cc handles.cc lane.cc
          lane_plan.cc metrics.cc settings.cc system.cc trust.cc
          channel/channel.cc channel/chunk.cc channel/direct.cc channel/gpu_copier.cc
          channel/host_copier.cc channel/packed.cc channel/parcel_copier.cc
          channel/source.cc
  USES cache core device io kernels protocol transport
  LIBRARIES Boost::headers prometheus-cpp::core)
set_source_files_properties(system.cc PROPERTIES
  COMPILE_DEFINITIONS KVLANE_VERSION="${PROJECT_VERSION}")
