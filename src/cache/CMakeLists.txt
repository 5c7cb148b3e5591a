kvlane_part(cache HOT
  SOURCES allocation.cc block_copy.cc block_table.cc blocks.cc conversion.cc description.cc
          device_copy.cc direct_copy.cc local_cache.cc placement.cc plan.cc redeal.cc scales.cc
          selection.cc supply.cc
  USES core device kernels memory
  LIBRARIES Boost::headers)
