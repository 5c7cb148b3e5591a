kvlane_part(core
  SOURCES device.cc dtype.cc error.cc fork.cc log.cc overlap.cc random.cc text.cc thread.cc
          thread_pool.cc view.cc
  LIBRARIES Boost::headers spdlog::spdlog)
target_link_libraries(kvlane_core PUBLIC fmt::fmt Threads::Threads)
